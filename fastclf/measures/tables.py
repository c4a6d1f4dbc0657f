"""The lift table."""

from collections.abc import Iterable
from numbers import Integral

import numpy as np

from fastclf.engine.ranking import Ranking
from fastclf.engine.table import Confusion
from fastclf.engine.types import Array, FloatArray
from fastclf.errors import InputError
from fastclf.measures import confusion
from fastclf.measures.best import apply
from fastclf.measures.bins import ByWeight
from fastclf.measures.lines import Lines, Scores, as_counts
from fastclf.measures.points import parse_number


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
    """The binning's extra, if it has one, is the positives' amount."""
    best, worst, pos, neg, extras = binning.run(ranking)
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
    for amounts in extras:
        with np.errstate(invalid="ignore"):
            shares = amounts / amounts.sum(axis=1, keepdims=True)
        columns["amount_capture_rate"] = shares.ravel()[rows]
    return Lines(columns, np.arange(len(filled)).repeat(binning.count)[rows])


def _running(cells: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The sums up to and including each bin, and after it."""
    after = np.zeros_like(cells)
    np.cumsum(cells[:, :0:-1], axis=1, out=after[:, -2::-1])
    return cells.cumsum(axis=1), after
