"""From an estimate and its standard error to an interval, and from p-values to adjusted ones."""

import math

import numpy as np
from scipy import special

from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Columns
from fastclf.engine.table import Confusion
from fastclf.engine.types import FloatArray
from fastclf.measures import Measure
from fastclf.measures.best import apply
from fastclf.measures.points import Point

Bounds = tuple[FloatArray, FloatArray]


def critical(level: float, freedom: FloatArray | float = math.inf) -> FloatArray:
    """Student's two-sided quantile, which is slow enough to take once for each distinct value."""
    distinct, index = np.unique(freedom, return_inverse=True)
    quantiles: FloatArray = special.stdtrit(distinct, (1 + level) / 2)
    return quantiles[index]


def p_value(statistic: FloatArray, freedom: FloatArray | float) -> FloatArray:
    tail: FloatArray = special.stdtr(freedom, -np.abs(statistic))
    return 2 * tail


def symmetric(centre: FloatArray, margin: FloatArray) -> Bounds:
    return centre - margin, centre + margin


def shaped(value: FloatArray, margin: FloatArray, low: float, high: float, logit: bool) -> Bounds:
    """An interval that leans away from the ends of the range, as the estimate's spread does."""
    if math.isinf(low):
        return symmetric(value, margin)
    if math.isinf(high):
        factor = np.exp(margin / (value - low))
        return low + (value - low) / factor, low + (value - low) * factor
    share, margin = (value - low) / (high - low), margin / (high - low)
    if logit:
        odds = symmetric(special.logit(share), margin / (share * (1 - share)))
        lower, upper = special.expit(odds)
    else:
        lower, upper = _wilson(share, margin**2 / (share * (1 - share)))
    return low + (high - low) * lower, low + (high - low) * upper


def steadied(
    value: FloatArray, error: FloatArray, low: float, high: float, sizes: FloatArray
) -> FloatArray:
    """An AUC's standard error, drawn toward Hanley and McNeil's by three rows' worth of evidence.

    A small sample that happens to lack the rare, badly ranked rows has both too high an AUC and
    too low a DeLong variance. With hundreds of each class this changes next to nothing.
    """
    auc, smaller = (value - low) / (high - low), sizes.min(axis=0)
    shape = (1 - auc) / (2 - auc) + auc / (1 + auc)
    typical = auc * (1 - auc) * (1 + (sizes.mean(axis=0) - 1) * shape) / sizes.prod(axis=0)
    return np.sqrt((smaller * error**2 + 3 * typical * (high - low) ** 2) / (smaller + 3))


def _wilson(share: FloatArray, pull: FloatArray) -> Bounds:
    """Wilson's interval, where `pull` is the squared quantile over the effective sample size."""
    centre = (share + pull / 2) / (1 + pull)
    return symmetric(centre, np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull))


def unseen(
    measure: Measure, columns: Columns, ranking: Ranking, sizes: FloatArray, level: float
) -> Bounds:
    """Bounds for a sample that shows no spread, from the rows that it may by chance have missed.

    A confusion metric gets z^2 more rows in each cell in turn, which for a plain rate is Wilson's
    interval. Other metrics get Wilson's on the smaller class, the worst case for an AUC.
    """
    z2, point = critical(level) ** 2, measure.recipe.reduction
    if not isinstance(point, Point):
        low, high = measure.range
        if math.isinf(high - low):
            return np.full(ranking.segments, np.nan), np.full(ranking.segments, np.nan)
        share = (measure.recipe.finish(columns, ranking) - low) / (high - low)
        lower, upper = _wilson(share, z2 / sizes.min(axis=0))
        return low + (high - low) * lower, low + (high - low) * upper
    c = point.select(columns, ranking).confusion
    positive, negative = z2 * np.array(ranking.totals) / sizes
    values = [
        apply(measure.metric.define, c._replace(**{field: getattr(c, field) + extra}))
        for field, extra in zip(Confusion._fields, [positive, negative] * 2, strict=True)
    ]
    return np.fmin.reduce(values), np.fmax.reduce(values)


def adjust(p_values: FloatArray, method: str) -> FloatArray:
    """Holm's or Benjamini and Hochberg's correction, over the values that are not NaN."""
    count = int(np.count_nonzero(~np.isnan(p_values)))
    order, ranks = p_values.argsort()[:count], np.arange(1, count + 1)
    if method == "holm":
        scaled = np.maximum.accumulate(p_values[order] * (count + 1 - ranks))
    else:
        scaled = np.minimum.accumulate((p_values[order] * count / ranks)[::-1])[::-1]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum(scaled, 1)
    return adjusted
