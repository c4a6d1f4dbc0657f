"""Predicted against observed positives: in bins, and as tests.

Weights are sampling weights. Each variance is the textbook's, times the design effect (Rao and
Scott): the squared residuals summed with squared weights, over the same with plain weights. That
holds when the weights depend on the label too, as they do once negatives are sampled down.
"""

import numpy as np

from fastclf.engine.jit import kernel
from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Fold
from fastclf.engine.table import Table, lengths
from fastclf.engine.types import Array, FloatArray
from fastclf.errors import InputError
from fastclf.measures.bins import DECILES, Bins, ByScore, ByWeight, quantiles
from fastclf.measures.cuts import Cutoff
from fastclf.measures.lines import Lines, as_counts
from fastclf.measures.logistic import calibration_line
from fastclf.measures.probability import expected, expit, logit, probabilities
from fastclf.measures.registry import reduce_each

MAX_WIDTH_BINS = 10_000


def _squares(table: Table) -> tuple[FloatArray, FloatArray]:
    """Each step's squared weights by class, over the segment's weight so that none overflows."""
    block, total = table.block, table.totals.sum(axis=0)
    if block.frequencies or not len(block.weights):
        return table.steps.pos / table.spread(total), table.steps.neg / table.spread(total)
    squares = block.weights / total.repeat(lengths(block.ends)) * block.weights
    steps = table.tally(squares / block.copies if len(block.copies) else squares)
    return steps.pos, steps.neg


def _extras(table: Table) -> FloatArray:
    return np.vstack([expected(table), *_squares(table)])


def effective_rows(bins: Bins, rate: FloatArray) -> FloatArray:
    """How many equal rows would tell as well whether each bin's response rate is `rate`."""
    _, _, pos, neg, (_, pos_squares, neg_squares) = bins
    weight = pos + neg
    # Where one class is alone its residual cancels, and might be zero.
    rate = np.where((pos > 0) & (neg > 0), rate, 0.5)
    if_pos, if_neg = np.square(1 - rate), np.square(rate)
    with np.errstate(all="ignore"):
        rows = (if_pos * pos + if_neg * neg) / (if_pos * pos_squares + if_neg * neg_squares)
        return rows * (weight / weight.sum(axis=1, keepdims=True))


def calibration_bins(ranking: Ranking, count: int | None, equal_width: bool) -> Bins:
    """The first extra is the expected positives. Equal-width bins include their lower edge."""
    if not equal_width:
        return quantiles(ranking, count, _extras)
    count = count or DECILES
    if count > MAX_WIDTH_BINS:
        raise InputError(f"At most {MAX_WIDTH_BINS:,} equal-width bins are allowed, not {count:,}.")
    edges = np.arange(count - 1, 0, -1) / count
    cutoff = Cutoff.at(ranking.scale, (logit(edges) if ranking.scale.logits else edges).tolist())
    return ByScore(cutoff.keys[np.newaxis], _extras).run(ranking)


def tests(ranking: Ranking, count: int, whole: bool) -> Lines:
    from scipy import special

    binning = ByWeight.equal(count, split=False, extras=_extras)
    binned, sums = reduce_each([binning, Fold(_residuals)], ranking)
    plain, plain_squares, tilted, tilted_squares, excess, variance, squares = sums
    bins, (observed, negatives) = binning.bins(binned), ranking.totals
    weight, predicted = observed + negatives, bins.extras[0].sum(axis=1)
    with np.errstate(all="ignore"):
        rows = np.where(plain > 0, plain / plain_squares, weight / squares)
        events = rows * (observed / weight)
        z = excess / weight / np.sqrt(variance / weight * (tilted_squares / tilted))
        z[variance == 0] = np.nan
        statistic, freedom = _hosmer_lemeshow(bins)
    slope, intercept = calibration_line(ranking, bins)
    mean_score = np.minimum(predicted / weight, 1)
    columns = {
        "n": as_counts(weight, whole),
        "observed": as_counts(observed, whole),
        "expected": predicted,
        "jeffreys_p": special.betainc(events + 0.5, rows - events + 0.5, mean_score),
        "spiegelhalter_z": z,
        "spiegelhalter_p": 2 * special.ndtr(-np.abs(z)),
        "hosmer_lemeshow": statistic,
        "hosmer_lemeshow_p": special.chdtrc(freedom, statistic),
        "slope": slope,
        "intercept": intercept,
    }
    return Lines(columns, np.arange(ranking.segments))


def _hosmer_lemeshow(bins: Bins) -> tuple[FloatArray, Array]:
    """The statistic and its degrees of freedom. A bin that is certain and right adds nothing."""
    weight = bins.pos + bins.neg
    mean = np.minimum(bins.extras[0] / weight, 1)
    gap = bins.pos / weight - mean
    terms = effective_rows(bins, mean) * np.square(gap) / (mean * (1 - mean))
    return terms.sum(axis=1, where=np.abs(gap) > 0), np.count_nonzero(weight, axis=1)


def _residuals(table: Table) -> FloatArray:
    ends, keys, pos, neg = table.steps
    p = probabilities(table)
    q = expit(-table.scale.numbers(keys)) if table.scale.logits else 1 - p
    return _sum_residuals(ends, p, q, pos, neg, *_squares(table))


@kernel
def _sum_residuals(
    ends: Array,
    p: FloatArray,
    q: FloatArray,
    pos: FloatArray,
    neg: FloatArray,
    pos_squares: FloatArray,
    neg_squares: FloatArray,
) -> FloatArray:
    """Both sides of the design effect, for plain residuals and for ones tilted by 1 - 2p.

    Then Spiegelhalter's sum of tilted residuals with its variance, and the squared weights.
    """
    out, start = np.empty((7, len(ends))), np.uint32(0)
    for s in range(len(ends)):
        plain = plain_squares = tilted = tilted_squares = excess = variance = squares = 0.0
        for i in range(start, ends[s]):
            tilt, if_pos, if_neg = q[i] - p[i], q[i] * q[i], p[i] * p[i]
            once = pos[i] * if_pos + neg[i] * if_neg
            twice = pos_squares[i] * if_pos + neg_squares[i] * if_neg
            plain, plain_squares = plain + once, plain_squares + twice
            tilted += once * tilt * tilt
            tilted_squares += twice * tilt * tilt
            excess += (pos[i] * q[i] - neg[i] * p[i]) * tilt
            variance += (pos[i] + neg[i]) * p[i] * q[i] * tilt * tilt
            squares += pos_squares[i] + neg_squares[i]
        out[0, s], out[1, s], out[2, s], out[3, s] = plain, plain_squares, tilted, tilted_squares
        out[4, s], out[5, s], out[6, s], start = excess, variance, squares, ends[s]
    return out
