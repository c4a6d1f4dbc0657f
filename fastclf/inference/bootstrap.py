"""The Poisson bootstrap. Resamples reweight the sorted rows, and run as so many more segments."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastclf.engine import threads
from fastclf.engine.block import Block
from fastclf.engine.collapse import Flat, collapse, flatten
from fastclf.engine.ranking import MemoryRanking, Ranking
from fastclf.engine.reduction import Collect
from fastclf.engine.rows import AMOUNTS, label_of, row_of
from fastclf.engine.types import Array, FloatArray
from fastclf.inference.draws import POISSON, resample
from fastclf.inference.joins import Clustering, MemoryClustering
from fastclf.inference.settings import Settings
from fastclf.measures import Measure
from fastclf.measures.registry import compute
from fastclf.output.progress import progress

TASK_ROWS = 100_000  # rows x resamples that one thread takes at a time
_WAVE = 64  # tasks whose results are held at once


class Moments(NamedTuple):
    """Of each resampled value less its estimate."""

    defined: FloatArray
    mean: FloatArray
    variance: FloatArray


class _Source(NamedTuple):
    """One model's rows. Rows with equal `units` are drawn together, in whichever model."""

    ranking: Ranking
    rows: Flat
    units: Array
    bounds: Array
    amounts: FloatArray | None  # for each unit of weight, by input row

    def values(
        self, measures: Sequence[Measure], group: slice, seed: int, draws: range
    ) -> FloatArray:
        """Of some resamples of some segments, as measures x resamples x segments."""
        start, stop = self.bounds[group.start], self.bounds[group.stop]
        ends = (self.bounds[group.start + 1 : group.stop + 1] - start).astype(np.uint32)
        rows, units = self.rows.cut(start, stop), self.units[start:stop]
        columns = rows.keys, rows.tags, rows.weights, rows.copies
        ends, keys, tags, weights = resample(
            ends, *columns, units, np.uint64(seed), draws.start, len(draws), POISSON
        )
        payloads = {} if self.amounts is None else {AMOUNTS: self.amounts[row_of(tags)] * weights}
        ranking = MemoryRanking(
            [Block.of(keys, tags, weights, ends, ends, payloads)], self.ranking.scale
        )
        ranking.parent = self.ranking  # a cut that is set on all rows stays where it is
        values = compute([measure.recipe for measure in measures], ranking)
        return values.reshape(len(measures), len(draws), -1)


def _join_negatives(rows: Flat) -> Flat:
    """Each run of negatives with no positive among them as one row, which is drawn at once."""
    untied = np.append(rows.keys[:-1] != rows.keys[1:], True)  # a tie's negatives come first
    lone = untied & (label_of(rows.tags) == 0)
    joined = lone[:-1] & lone[1:] & (rows.segments[:-1] == rows.segments[1:])
    starts = np.flatnonzero(np.append(True, ~joined))
    copies = np.add.reduceat(rows.copies if len(rows.copies) else np.ones(len(lone)), starts)
    return Flat(rows.segments[starts], rows.keys[starts], rows.tags[starts], copies, copies)


def _amounts(ranking: Ranking) -> FloatArray:
    rows, amounts, weights = ranking.reduce(
        Collect(lambda t: (t.block.input_rows, t.block.payloads[AMOUNTS], t.block.weights))
    )
    by_row = np.empty(ranking.input_rows)
    by_row[rows] = amounts / weights if len(weights) else amounts
    return by_row


def _sources(
    measures: Sequence[Measure], rankings: Sequence[Ranking], clustering: Clustering | None
) -> list[_Source]:
    """A unit is a cluster, or a place in the first model's order, which only ties can shuffle."""
    assert clustering is None or isinstance(clustering, MemoryClustering)
    first, by_amount = rankings[0], any(m.metric.family == "amount" for m in measures)
    alike = first.counted and len(rankings) == 1 and clustering is None and not by_amount
    flats = [collapse(r) if alike else flatten(r) for r in rankings]
    if alike and all(map(_own_order_only, measures)):
        flats = [_join_negatives(flats[0])]
    bounds = flats[0].segments.searchsorted(np.arange(first.segments + 1, dtype=np.uint32))
    places = np.arange(bounds[-1], dtype=np.uint32)
    by_row = None if clustering is None else clustering.codes
    if by_row is None and len(rankings) > 1:
        by_row = np.empty(first.input_rows, np.uint32)
        by_row[row_of(flats[0].tags)] = places
    sources = []
    for ranking, rows in zip(rankings, flats, strict=True):
        if clustering is not None:  # a cluster is drawn whole, however many observations it has
            rows = rows._replace(copies=rows.copies[:0])
        elif first.counted:  # a draw for many observations is already their total weight
            rows = rows._replace(weights=rows.weights[:0])
        units = places if by_row is None else by_row[row_of(rows.tags)]
        sources.append(
            _Source(ranking, rows, units, bounds, _amounts(ranking) if by_amount else None)
        )
    return sources


def _own_order_only(measure: Measure) -> bool:
    """Whether only the order within each segment counts, and no score or outside cut."""
    return measure.order_only and "overall." not in measure.name


def _tasks(bounds: Array, resamples: int) -> Iterator[tuple[slice, range]]:
    start = 0
    while start < len(bounds) - 1:
        stop = max(int(bounds.searchsorted(bounds[start] + TASK_ROWS, "right")) - 1, start + 1)
        batch = max(TASK_ROWS // int(bounds[stop] - bounds[start]), 1)
        for first in range(0, resamples, batch):
            yield slice(start, stop), range(first, min(first + batch, resamples))
        start = stop


def _moments(
    values: Callable[[slice, range], FloatArray], centres: FloatArray, bounds: Array, resamples: int
) -> Moments:
    """Only running sums are kept, so memory does not grow with `resamples`."""

    def run(task: tuple[slice, range]) -> FloatArray:
        with np.errstate(invalid="ignore"):
            gaps = values(*task) - centres[..., None, task[0]]
        defined = np.isfinite(gaps)
        gaps[~defined] = 0
        return np.array([defined, gaps, gaps * gaps]).sum(axis=-2)

    sums, tasks = np.zeros((3, *centres.shape)), _tasks(bounds, resamples)
    with progress("Resampling", int(bounds[-1]) * resamples, "rows") as advance:
        while wave := list(itertools.islice(tasks, _WAVE)):
            rows = sum(int(bounds[g.stop] - bounds[g.start]) * len(draws) for g, draws in wave)
            for (group, _), found in zip(wave, threads.run(run, wave, rows), strict=True):
                sums[..., group] += found
            advance(rows)
    count, total, squares = sums
    mean = total / count
    return Moments(count, mean, np.maximum(squares - total * mean, 0) / (count - 1))


def bootstrap(
    measures: Sequence[Measure],
    rankings: Sequence[Ranking],
    estimates: FloatArray,
    settings: Settings,
    clustering: Clustering | None,
) -> Moments:
    """Resample one model; or, given several, each later one's difference from the first.

    `estimates` and the moments are arrays of models x measures x segments.
    """
    sources = _sources(measures, rankings, clustering)

    def relative(found: FloatArray) -> FloatArray:
        return found[1:] - found[0] if len(sources) > 1 else found

    def values(group: slice, draws: range) -> FloatArray:
        return relative(
            np.array([s.values(measures, group, settings.seed, draws) for s in sources])
        )

    return _moments(values, relative(estimates), sources[0].bounds, settings.resamples)


def resampling_kind(measure: Measure) -> tuple[bool, bool]:
    """Measures of one kind are resampled together, so that a seed's answer ignores the others."""
    return _own_order_only(measure), measure.metric.family == "amount"
