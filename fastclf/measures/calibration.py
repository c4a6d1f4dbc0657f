"""Predicted against observed positives: in bins, and as tests.

Weights are sampling weights: each variance is the textbook's, times a design effect.
"""

import numpy as np

from fastclf.engine.ranking import Ranking
from fastclf.engine.table import Table, lengths
from fastclf.engine.types import Array, FloatArray
from fastclf.errors import InputError
from fastclf.measures.bins import DECILES, Bins, ByScore, ByWeight, quantiles
from fastclf.measures.cuts import Cutoff
from fastclf.measures.lines import Lines, as_counts
from fastclf.measures.logistic import calibration_line
from fastclf.measures.probability import expected, expit, logit, probabilities

MAX_WIDTH_BINS = 10_000


def _squares(table: Table) -> tuple[FloatArray, FloatArray]:
    """Each step's squared weights by class, over the segment's weight so that none overflows."""
    block, total = table.block, table.totals.sum(axis=0)
    if block.counted:
        return table.steps.pos / table.spread(total), table.steps.neg / table.spread(total)
    squares = block.weights / total.repeat(lengths(block.ends)) * block.weights
    steps = table.tally(block.per_copy(squares))
    return steps.pos, steps.neg


def _extras(table: Table) -> FloatArray:
    return np.vstack([expected(table), *_squares(table)])


def _extras_for_tests(table: Table) -> FloatArray:
    """With Spiegelhalter's sum of residuals, each times 1 - 2p, and its variance."""
    (_, keys, pos, neg), p = table.steps, probabilities(table)
    q = expit(-table.scale.numbers(keys)) if table.scale.logits else 1 - p
    predicted, tilt = (pos + neg) * p, q - p
    excess, variance = (pos * q - neg * p) * tilt, predicted * q * tilt * tilt
    return np.array([predicted, *_squares(table), excess, variance])


def effective_rows(bins: Bins, rate: FloatArray, ranking: Ranking) -> FloatArray:
    """How many equal rows would tell as well whether each bin's response rate is `rate`.

    A class's *unit* is its squared weights over its weight (Kish). Each class has its own, since
    weights may depend on the label, as they do once negatives are sampled down. But a few rows
    often lack the heaviest weights, so no unit is less than the other class's implies.
    """
    _, _, pos, neg, (_, pos_squares, neg_squares, *_) = bins
    with np.errstate(all="ignore"):
        mean_pos, mean_neg = np.divide(ranking.totals, ranking.sizes)[..., np.newaxis]
        ratio = np.nan_to_num(mean_pos / mean_neg, nan=1)
        seen_pos, seen_neg = pos_squares / pos, neg_squares / neg
        pos_unit = np.where(
            pos > 0, np.fmax(seen_pos, seen_neg * ratio.clip(0, 1)), seen_neg * ratio
        )
        neg_unit = np.where(neg > 0, np.fmax(seen_neg, seen_pos / ratio.clip(1)), seen_pos / ratio)
        return _shares(bins) / ((1 - rate) * pos_unit + rate * neg_unit)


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

    bins = ByWeight.equal(count, split=False, extras=_extras_for_tests).run(ranking)
    (observed, negatives), predicted = ranking.totals, bins.extras[0].sum(axis=1)
    weight = observed + negatives
    with np.errstate(all="ignore"):  # empty bins are NaN throughout, and take no part
        mean = np.minimum(bins.extras[0] / (bins.pos + bins.neg), 1)
        rows = effective_rows(bins, mean, ranking)
        z, all_rows = _spiegelhalter(bins, rows), _segment_rows(bins, mean, rows)
        chi_squared, freedom = _hosmer_lemeshow(bins, mean, rows)
    events, mean_score = all_rows * (observed / weight), np.minimum(predicted / weight, 1)
    slope, intercept = calibration_line(ranking, bins)
    columns = {
        "n": as_counts(weight, whole),
        "observed": as_counts(observed, whole),
        "expected": predicted,
        "jeffreys_p": special.betainc(events + 0.5, all_rows - events + 0.5, mean_score),
        "spiegelhalter_z": z,
        "spiegelhalter_p": 2 * special.ndtr(-np.abs(z)),
        "hosmer_lemeshow": chi_squared,
        "hosmer_lemeshow_p": special.chdtrc(freedom, chi_squared),
        "slope": slope,
        "intercept": intercept,
    }
    return Lines(columns, np.arange(ranking.segments))


def _shares(bins: Bins) -> FloatArray:
    weights = bins.pos + bins.neg
    return weights / weights.sum(axis=1, keepdims=True)


def _segment_rows(bins: Bins, mean: FloatArray, rows: FloatArray) -> FloatArray:
    """A segment's effective rows. Bins count by their variance, or by weight if none has any."""
    shares, spread = _shares(bins), mean * (1 - mean)
    stakes = shares * np.where((spread > 0).any(axis=1, keepdims=True), spread, 1)
    return np.nansum(stakes, axis=1) / np.nansum(stakes * shares / rows, axis=1)


def _spiegelhalter(bins: Bins, rows: FloatArray) -> FloatArray:
    (*_, excess, variance), weights, shares = bins.extras, bins.pos + bins.neg, _shares(bins)
    noise = np.nansum(variance / weights * np.square(shares) / rows, axis=1)
    return np.where(noise > 0, excess.sum(axis=1) / weights.sum(axis=1) / np.sqrt(noise), np.nan)


def _hosmer_lemeshow(bins: Bins, mean: FloatArray, rows: FloatArray) -> tuple[FloatArray, Array]:
    """The statistic and its degrees of freedom. A bin that is certain and right adds nothing."""
    weights = bins.pos + bins.neg
    terms = rows * np.square(bins.pos / weights - mean) / (mean * (1 - mean))
    return np.nansum(terms, axis=1), np.count_nonzero(weights, axis=1)
