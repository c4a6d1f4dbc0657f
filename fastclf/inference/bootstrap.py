"""The Poisson bootstrap. Resamples reweight the sorted rows, and run as so many more segments."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastclf.engine import threads
from fastclf.engine.block import Block
from fastclf.engine.collapse import Flat, collapse, flatten
from fastclf.engine.keys import Scale
from fastclf.engine.ranking import MemoryRanking
from fastclf.engine.types import Array, FloatArray
from fastclf.inference.draws import POISSON, resample
from fastclf.measures.registry import Recipe, compute
from fastclf.output.progress import progress

TASK_ROWS = 100_000  # rows x resamples that one thread takes at a time
_WAVE = 64  # tasks whose results are held at once


class Moments(NamedTuple):
    """Of each resampled value less its estimate, as arrays of outputs x recipes x segments."""

    defined: FloatArray
    mean: FloatArray
    std: FloatArray


class _Source(NamedTuple):
    """One model's rows. Rows with equal `units` are drawn together, in whichever model."""

    rows: Flat
    units: Array
    bounds: Array
    scale: Scale

    def values(
        self, recipes: Sequence[Recipe], group: slice, seed: int, draws: range
    ) -> FloatArray:
        """Each recipe in each of some resamples of some segments."""
        start, stop = self.bounds[group.start], self.bounds[group.stop]
        ends = (self.bounds[group.start + 1 : group.stop + 1] - start).astype(np.uint32)
        rows, units = self.rows.cut(start, stop), self.units[start:stop]
        ends, keys, tags, weights = resample(
            ends, *rows[1:], units, np.uint64(seed), draws.start, len(draws), POISSON
        )
        ranking = MemoryRanking([Block.of(keys, tags, weights, ends, codes=ends)], self.scale)
        return compute(recipes, ranking).reshape(len(recipes), len(draws), -1)


def _join_negatives(rows: Flat) -> Flat:
    """Each run of negatives with no positive among them as one row, which is drawn at once."""
    untied = np.append(rows.keys[:-1] != rows.keys[1:], True)  # a tie's negatives come first
    lone = untied & (rows.tags & 1 == 0)
    joined = lone[:-1] & lone[1:] & (rows.segments[:-1] == rows.segments[1:])
    starts = np.flatnonzero(np.append(True, ~joined))
    copies = np.add.reduceat(rows.copies if len(rows.copies) else np.ones(len(lone)), starts)
    return Flat(rows.segments[starts], rows.keys[starts], rows.tags[starts], copies, copies)


def _sources(
    rankings: Sequence[MemoryRanking], clusters: Array | None, order_only: bool
) -> list[_Source]:
    """A unit is a cluster, or a place in the first model's order, which only ties can shuffle."""
    counted, alone = rankings[0].counted, len(rankings) == 1 and clusters is None
    flats = [collapse(r) if alone and counted else flatten(r) for r in rankings]
    if alone and counted and order_only:
        flats = [_join_negatives(flats[0])]
    bounds = flats[0].segments.searchsorted(np.arange(rankings[0].segments + 1, dtype=np.uint32))
    by_row = clusters
    if by_row is None:
        places = (np.arange(bounds[-1]) - bounds[flats[0].segments]).astype(np.uint32)
        if not alone:
            by_row = np.empty_like(places)
            by_row[flats[0].tags >> 1] = places
    sources = []
    for ranking, rows in zip(rankings, flats, strict=True):
        if clusters is not None:  # a cluster is drawn whole, however many observations it has
            rows = rows._replace(copies=rows.copies[:0])
        elif counted:  # a draw for many observations is already their total weight
            rows = rows._replace(weights=rows.weights[:0])
        units = places if by_row is None else by_row[rows.tags >> 1]
        sources.append(_Source(rows, units, bounds, ranking.scale))
    return sources


def _tasks(bounds: Array, resamples: int) -> Iterator[tuple[slice, range]]:
    start = 0
    while start < len(bounds) - 1:
        stop = max(int(bounds.searchsorted(bounds[start] + TASK_ROWS, "right")) - 1, start + 1)
        batch = max(TASK_ROWS // int(bounds[stop] - bounds[start]), 1)
        for first in range(0, resamples, batch):
            yield slice(start, stop), range(first, min(first + batch, resamples))
        start = stop


def bootstrap(
    recipes: Sequence[Recipe],
    rankings: Sequence[MemoryRanking],
    estimates: FloatArray,
    resamples: int,
    seed: int,
    clusters: Array | None,
    order_only: bool,
) -> Moments:
    """Resample one model; or, given several, each later one's difference from the first.

    `order_only` says that no recipe reads the scores themselves. Only running sums are kept, so
    memory does not grow with `resamples`.
    """
    sources = _sources(rankings, clusters, order_only)
    bounds = sources[0].bounds

    def run(task: tuple[slice, range]) -> FloatArray:
        group, draws = task
        values = np.array([source.values(recipes, group, seed, draws) for source in sources])
        with np.errstate(invalid="ignore"):
            gaps = (values[1:] - values[0] if len(sources) > 1 else values) - estimates[
                ..., None, group
            ]
        defined = np.isfinite(gaps)
        gaps[~defined] = 0
        return np.array([defined, gaps, gaps * gaps]).sum(axis=3)

    sums, tasks = np.zeros((3, *estimates.shape)), _tasks(bounds, resamples)
    with progress("Resampling", int(bounds[-1]) * resamples, "rows") as advance:
        while wave := list(itertools.islice(tasks, _WAVE)):
            rows = sum(int(bounds[g.stop] - bounds[g.start]) * len(draws) for g, draws in wave)
            for (group, _), found in zip(wave, threads.run(run, wave, rows), strict=True):
                sums[..., group] += found
            advance(rows)
    count, total, squares = sums
    mean = total / count
    return Moments(count, mean, np.sqrt(np.maximum(squares - total * mean, 0) / (count - 1)))
