"""Tables made from bins: lift, calibration and stability."""

from collections.abc import Iterable
from numbers import Integral

import numpy as np

from fastclf.engine.keys import BEST_KEY, WORST_KEY
from fastclf.engine.ranking import Ranking
from fastclf.engine.table import Confusion
from fastclf.engine.types import Array, FloatArray, IntArray
from fastclf.errors import InputError
from fastclf.measures import confusion
from fastclf.measures.best import apply
from fastclf.measures.bins import ByScore, ByWeight
from fastclf.measures.lines import Lines, Scores, as_counts
from fastclf.measures.points import parse_number

MAX_WIDTH_BINS = 10_000
EMPTY_SHARE = 1e-4  # what PSI takes for the share of an empty bin


def bin_count(bins: object) -> int:
    if not isinstance(bins, Integral) or isinstance(bins, bool) or int(bins) < 1:
        raise InputError(f"bins must be a whole number of 1 or more, not {bins!r}.")
    return int(bins)


def cumulative_fractions(bins: Iterable[float]) -> FloatArray:
    """The inner edges. The last bin always runs to the end, whether or not 1 is listed."""
    listed = list(bins)
    edges = np.array([float(parse_number(str(edge), "bins")) for edge in listed])
    if not len(edges) or (np.diff(edges, prepend=0) <= 0).any() or edges[-1] > 1:
        raise InputError(f"A list of bins must be rising fractions in (0, 1], not {listed}.")
    return edges[edges < 1]


def lift(ranking: Ranking, binning: ByWeight, whole: bool) -> Lines:
    pos, neg, _, best, worst = binning.bins(ranking.reduce(binning))
    filled = pos + neg > 0
    rows = slice(None) if filled.all() else filled.ravel()
    (tp, fn), (fp, tn) = _running(pos), _running(neg)
    so_far = Confusion(*(cells.ravel()[rows] for cells in (tp, fp, fn, tn)))
    pos, neg = pos.ravel()[rows], neg.ravel()[rows]
    best, worst = best.ravel()[rows], worst.ravel()[rows]
    alone = Confusion(pos, neg, (so_far.tp - pos) + so_far.fn, (so_far.fp - neg) + so_far.tn)
    low, high = (worst, best) if ranking.scale.higher_is_positive else (best, worst)
    columns: dict[str, Array | Scores] = {
        "bin": filled.cumsum(axis=1).ravel()[rows],
        "n": as_counts(pos + neg, whole),
        "positives": as_counts(pos, whole),
        "min_score": Scores(ranking.scale.decode(low)),
        "max_score": Scores(ranking.scale.decode(high)),
        "response_rate": apply(confusion.precision, alone),
        "lift": apply(confusion.lift, alone),
        "capture_rate": apply(confusion.recall, alone),
        "cumulative_fraction": apply(confusion.selection_rate, so_far),
        "cumulative_response_rate": apply(confusion.precision, so_far),
        "cumulative_lift": apply(confusion.lift, so_far),
        "cumulative_capture_rate": apply(confusion.recall, so_far),
        "ks": np.abs(apply(confusion.youden, so_far)),
    }
    return Lines(columns, np.arange(len(filled)).repeat(binning.count)[rows])


def _running(cells: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The sums up to and including each bin, and after it."""
    after = np.zeros_like(cells)
    np.cumsum(cells[:, :0:-1], axis=1, out=after[:, -2::-1])
    return cells.cumsum(axis=1), after


def calibration(ranking: Ranking, count: int, equal_width: bool, whole: bool) -> Lines:
    """Bin 1 has the highest scores. Equal-width bins include their lower edge."""
    binning: ByWeight | ByScore
    if not equal_width:
        binning = ByWeight.equal(count, scores=True)
    elif count > MAX_WIDTH_BINS:
        raise InputError(f"At most {MAX_WIDTH_BINS:,} equal-width bins are allowed, not {count:,}.")
    else:
        edges = (parse_number(str(edge / count), "bins") for edge in range(count - 1, 0, -1))
        keys = np.array([[ranking.scale.last_key(edge) for edge in edges]], np.int64)
        binning = ByScore(keys, scores=True)
    pos, neg, score_sum, _, _ = binning.bins(ranking.reduce(binning))
    filled = np.nonzero(pos + neg)
    weight = pos[filled] + neg[filled]
    columns = {
        "bin": filled[1] + 1,
        "n": as_counts(weight, whole),
        "mean_score": score_sum[filled] / weight,
        "response_rate": pos[filled] / weight,
    }
    return Lines(columns, filled[0])


def stability(ranking: Ranking, references: IntArray, count: int) -> Lines:
    """Each segment's PSI against the segment numbered `references[segment]`, if that is not -1."""
    quantiles = ByWeight.equal(count)
    *_, best, worst = quantiles.bins(ranking.reduce(quantiles))
    # A score that fills a whole quantile gets a bin of its own, by an edge just above it.
    alone = best == worst
    above = np.where(alone, np.maximum(best, BEST_KEY + 1) - 1, BEST_KEY)
    edges = np.sort(np.hstack([above, worst]), axis=1)
    edges[(edges == edges[:, -1:]) & ~alone[:, -1:]] = WORST_KEY  # else the last is open-ended
    binning = ByScore(edges[references])
    pos, neg, *_ = binning.bins(ranking.reduce(binning))
    shares = (pos + neg) / (pos + neg).sum(axis=1, keepdims=True)
    shares[shares == 0] = EMPTY_SHARE
    expected = shares[references]
    psi = ((shares - expected) * np.log(shares / expected)).sum(axis=1)
    return Lines({"psi": np.where(references < 0, np.nan, psi)})
