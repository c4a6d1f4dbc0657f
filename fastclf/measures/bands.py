"""The same score bands in many segments, and how far the shares in them have drifted."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from fastclf.engine.keys import BEST_KEY, WORST_KEY, Scale
from fastclf.engine.ranking import Ranking
from fastclf.engine.types import Array, BoolArray, FloatArray, IntArray
from fastclf.errors import InputError
from fastclf.measures.bins import (
    DECILES,
    FEW_SCORES,
    Bins,
    ByScore,
    Extras,
    no_extras,
    quantiles,
    refine,
)
from fastclf.measures.lines import Entries, Lines, Scores, as_counts
from fastclf.measures.steps import effective_sizes

EMPTY_SHARE = 1e-4  # what PSI takes for the share of an empty bin


def at_edges(ranking: Ranking, edges: Iterable[Any], extras: Extras) -> tuple[Bins, IntArray]:
    """Bands that each start at an edge and run upward, and the key at which each one starts.

    The lowest band has no start, and repeats its neighbour's.
    """
    scale = ranking.scale
    upward = scale if scale.higher_is_positive else _reversed(scale)
    keys = np.sort(np.array([_edge_key(upward, edge) for edge in edges], np.int64))
    if scale.higher_is_positive:
        ends, starts = keys, np.append(keys, keys[-1])
    else:
        keys = ~keys[::-1]
        ends, starts = _just_above(keys), np.append(keys[0], keys)
    return ByScore(ends[np.newaxis], extras).run(ranking), starts


def _reversed(scale: Scale) -> Scale:
    """The same scores in the other direction: each key is the complement of the given scale's."""
    return replace(scale, higher_is_positive=not scale.higher_is_positive, flip=~scale.flip)


def _edge_key(scale: Scale, edge: Any) -> int:
    key = scale.last_key(scale.parse(edge))
    if key is None:
        raise InputError(f"The edge {edge!r} is above any value of the score column. Leave it out.")
    return key


def _just_above(keys: IntArray) -> IntArray:
    return np.maximum(keys, BEST_KEY + 1) - 1


def at_grades(ranking: Ranking, extras: Extras) -> Bins:
    """A bin for each of the grades that the scores are declared to have."""
    keys = np.sort(ranking.scale.encode(np.arange(ranking.scale.grades)))
    return ByScore(keys[np.newaxis, :-1], extras).run(ranking)


def at_quantiles(
    ranking: Ranking,
    references: Ranking,
    which: IntArray,
    count: int | None,
    extras: Extras,
) -> Bins:
    """Each segment in the quantile bins of the segment `which[segment]` of `references`."""
    wanted = np.unique(which[which >= 0])
    edges, first = np.full((len(wanted), 2 * (count or FEW_SCORES)), WORST_KEY), 0
    graded = np.zeros(references.segments, np.bool_) if count else _has_grades(references)
    for batch in references.batches():
        start, stop = wanted.searchsorted([first, first + batch.segments])
        if start < stop:
            bins, among = quantiles(batch, count or DECILES), graded[first : first + batch.segments]
            best, worst, *_ = refine(bins, batch, no_extras, among) if among.any() else bins
            own = wanted[start:stop] - first
            edges[start:stop, : 2 * best.shape[1]] = _edges(best[own], worst[own])
        first += batch.segments
    edges = edges[:, (edges < WORST_KEY).any(axis=0)]
    by_segment = edges if len(wanted) == 1 else edges[wanted.searchsorted(which)]
    return ByScore(np.ascontiguousarray(by_segment), extras).run(ranking)


def _has_grades(ranking: Ranking) -> BoolArray:
    """Few scores are no grades if that is only for having so few rows, of equal weight."""
    graded = ranking.steps <= FEW_SCORES
    if not graded.any():
        return graded
    rows = np.add(*ranking.sizes)
    is_even = np.isclose(effective_sizes(ranking).sum(axis=0), rows)
    return graded & ~((rows < 2 * ranking.steps) & is_even)


def _edges(best: IntArray, worst: IntArray) -> IntArray:
    """The distinct keys at which bins end, padded with the worst key.

    A score that fills a whole quantile gets a bin of its own, by an edge on either side of it.
    Otherwise the last bin is open-ended.
    """
    alone = best == worst
    inner = (best <= worst) & (worst < worst.max(axis=1, keepdims=True))
    above, below = np.where(alone, _just_above(best), WORST_KEY), worst
    edges = np.sort(np.hstack([above, np.where(alone | inner, below, WORST_KEY)]), axis=1)
    edges[:, 1:][edges[:, 1:] == edges[:, :-1]] = WORST_KEY
    return np.sort(edges, axis=1)


def psi_parts(bins: Bins, part_of: IntArray, against: IntArray) -> FloatArray:
    """Each bin's term of the PSI. The arguments are those of `References`."""
    weights = bins.pos + bins.neg
    if against.max() < 0:
        return np.full(weights.shape, np.nan)
    actual, usual = _shares(weights), _shares(_join(np.add, weights, part_of))[against]
    parts: FloatArray = (actual - usual) * np.log(actual / usual)
    parts[against < 0] = np.nan
    return parts


def _shares(weights: FloatArray) -> FloatArray:
    return np.where(weights > 0, weights / weights.sum(axis=1, keepdims=True), EMPTY_SHARE)


def _join(join: np.ufunc, values: Array, references: IntArray) -> Array:
    """One row for each reference, from the rows that have its number."""
    order = references.argsort(kind="stable")
    starts = references[order].searchsorted(np.arange(references.max() + 1))
    return join.reduceat(values[order], starts)


def occupied(bins: Bins, against: IntArray, scale: Scale) -> tuple[BoolArray, IntArray]:
    """The bins that any segment with the same reference has rows in, and their lowest scores.

    The others are no bands: they lie between two grades, or pad the row.
    """
    filled = _join(np.logical_or, bins.pos + bins.neg > 0, against)
    if scale.higher_is_positive:
        starts = _join(np.maximum, bins.worst_key, against)
    else:
        starts = _join(np.minimum, bins.best_key, against)
    return filled[against] & (against >= 0)[:, np.newaxis], starts[against]


def table(
    bins: Bins, shown: BoolArray, starts: IntArray, scale: Scale, whole: bool, labelled: bool
) -> Lines:
    """A line for each bin `shown`. `starts` has the key of each one's lowest score."""
    segments, band = np.nonzero(shown)[0], shown.cumsum(axis=1)[shown]
    start = scale.decode(np.broadcast_to(starts, shown.shape)[shown])
    first = band == 1
    last = np.roll(first, -1)
    lowest, highest, shift = (last, first, 1) if scale.higher_is_positive else (first, last, -1)
    weights = bins.pos + bins.neg
    weight, positives = weights[shown], bins.pos[shown]
    columns: dict[str, Entries] = {
        "band": band,
        "from_score": Scores(start, ~lowest),
        "to_score": Scores(np.roll(start, shift), ~highest),
        "n": as_counts(weight, whole),
        "share": weight / weights.sum(axis=1)[segments],
    }
    with np.errstate(invalid="ignore"):
        if labelled:
            columns["positives"] = as_counts(positives, whole)
            columns["response_rate"] = positives / weight
        columns["mean_score"] = bins.extras[0][shown] / weight
    return Lines(columns, segments)
