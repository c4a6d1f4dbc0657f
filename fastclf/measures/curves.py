"""Tables with a row for each threshold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fastclf.engine.jit import helper, int64, kernel
from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Collect, Columns
from fastclf.engine.table import Confusion, Table, lengths
from fastclf.engine.types import Array, BoolArray, FloatArray
from fastclf.measures.lines import Lines, Scores, as_counts


@dataclass(frozen=True)
class Curve:
    """One column for each formula, at every threshold or at `max_points` of them a segment."""

    formulas: Mapping[str, Callable[[Confusion], Array]]
    max_points: int | None = None
    origin: bool = False  # whether each segment starts with "select nobody"

    def lines(self, ranking: Ranking) -> Lines:
        if self.max_points is None:
            found = ranking.tabulate(self._of_block, extra=self.origin)
        else:
            found = ranking.reduce(Collect(partial(self._of_block, steps=ranking.steps)))
        segments, scores, real, *values = found
        threshold = Scores(scores, real if self.origin else None)
        return Lines(
            {"threshold": threshold, **dict(zip(self.formulas, values, strict=True))}, segments
        )

    def _of_block(self, table: Table, steps: Array | None = None) -> Columns:
        ends, keys, _, _ = table.steps
        columns = [table.segment_numbers(ends), keys, *table.confusion]
        if steps is not None:
            kept = np.flatnonzero(self._thin(table, steps[table.segments]))
            columns, ends = [column[kept] for column in columns], kept.searchsorted(ends)
        real = np.ones(len(columns[0]) if self.origin else 0, bool)
        if self.origin and (opening := table.opening).any():
            starts = (ends - lengths(ends))[opening]
            numbers = np.arange(table.first, table.first + len(ends))[opening]
            nobody: tuple[Any, ...] = numbers, 0, 0, 0, *table.totals[:, opening]
            columns = [np.insert(c, starts, v) for c, v in zip(columns, nobody, strict=True)]
            real = np.insert(real, starts, False)
        segments, keys, *counts = columns
        values = [formula(Confusion(*counts)) for formula in self.formulas.values()]
        return segments, table.scale.decode(keys), real, *values

    def _thin(self, table: Table, steps: Array) -> BoolArray:
        assert self.max_points is not None
        room, c = self.max_points - self.origin, table.confusion
        kept = _landmarks(
            table.steps.ends, c.tp, c.fp, table.before, table.after, table.totals, room
        )
        return kept | table.spread(steps <= room)


@helper
def _stretch(tp: float, fp: float, positives: float, negatives: float, room: int) -> int:
    """How far along a curve a point is. The root favours the top, where precision moves fast."""
    up, across = tp / positives if positives else 0.0, fp / negatives if negatives else 0.0
    along = (up + across + np.sqrt((tp + fp) / (positives + negatives))) / 3
    return min(int(along * (room - 1)), room - 2) if tp + fp else -1


@kernel
def _landmarks(
    ends: Array,
    tp: FloatArray,
    fp: FloatArray,
    before: FloatArray,
    after: FloatArray,
    totals: FloatArray,
    room: int,
) -> BoolArray:
    """Both ends of each curve, and the first point in each of its equal stretches.

    Every point left out is then within one stretch of a point kept, along both ROC axes.
    """
    kept, low = np.zeros(len(tp), np.bool_), 0
    for s in range(len(ends)):
        positives, negatives, stop = totals[0, s], totals[1, s], int64(ends[s])
        reached = _stretch(before[0, s], before[1, s], positives, negatives, room)
        closing = low < stop and not after[0, s] + after[1, s]
        while low < stop:
            high = stop
            while low < high:  # bisect for the next stretch
                middle = (low + high) >> 1
                further = _stretch(tp[middle], fp[middle], positives, negatives, room) > reached
                low, high = (low, middle) if further else (middle + 1, high)
            if low < stop:
                kept[low], reached = True, _stretch(tp[low], fp[low], positives, negatives, room)
        if closing:
            kept[stop - 1] = True
    return kept


def counts(ranking: Ranking, whole: bool) -> Lines:
    """The weight of each class at each distinct score."""

    def of_block(table: Table) -> Columns:
        ends, keys, pos, neg = table.steps
        sums = (as_counts(column, whole) for column in (pos, neg))
        return table.segment_numbers(ends), table.scale.decode(keys), *sums

    segments, scores, pos, neg = ranking.tabulate(of_block)
    return Lines({"score": Scores(scores), "positives": pos, "negatives": neg}, segments)
