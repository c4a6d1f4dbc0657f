"""Cut each segment into bins, best scores first: by weight, or at given scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastclf.engine.jit import helper, int64, kernel
from fastclf.engine.keys import BEST_KEY, WORST_KEY
from fastclf.engine.reduction import Columns, Partial, Reduction, merge_cells
from fastclf.engine.table import Table
from fastclf.engine.types import Array, FloatArray, IntArray

SLACK = 1e-12
"""A cut this close to a step, relatively, is on it: 7% of 100 rows is not 7.000000000000001."""


class Bins(NamedTuple):
    """Arrays of segments x bins. `score_sum` weighs each score; keys mean nothing in empty bins."""

    pos: FloatArray
    neg: FloatArray
    score_sum: FloatArray
    best_key: IntArray
    worst_key: IntArray


class Binning(Reduction):
    """A reduction to `count` bins a segment. A block reports only the cells that it spans."""

    blank = (0.0, 0.0, 0.0, WORST_KEY, BEST_KEY)
    count: int

    def merge(self, parts: Sequence[Partial]) -> Partial:
        return merge_cells(parts, [np.add, np.add, np.add, np.minimum, np.maximum], self.blank)

    def bins(self, columns: Columns) -> Bins:
        return Bins(*(column.reshape(-1, self.count) for column in columns))

    def _span(self, table: Table, start: int, stop: int) -> tuple[Partial, FloatArray, IntArray]:
        """Blank cells, from bin `start` of the block's first piece to bin `stop` of its last."""
        start = start if table.before[:, 0].any() else 0
        stop = stop if table.after[:, -1].any() else self.count - 1
        size = (len(table.block.ends) - 1) * self.count + stop + 1 - start
        sums, keys = np.zeros((3, size)), np.empty((2, size), np.int64)
        keys[0], keys[1] = self.blank[3:]
        return Partial(table.first * self.count + start, (*sums, *keys)), sums, keys


def _scores(table: Table, wanted: bool) -> FloatArray:
    return table.scale.numbers(table.steps.keys) if wanted else np.empty(0)


class ByWeight(Binning):
    """Bins that end where the weight so far is `edges / per` of the segment's.

    With `per=0` the edges are weights themselves. A step that a cut falls in is shared pro rata
    if `split`, and otherwise goes whole to the bin where it starts.
    """

    def __init__(self, edges: FloatArray, per: float, split: bool = True, scores: bool = False):
        self.edges, self.per, self.split, self.scores = edges, float(per), split, scores
        self.count = len(edges) + 1

    @classmethod
    def equal(cls, count: int, split: bool = True, scores: bool = False) -> "ByWeight":
        return cls(np.arange(1.0, count), count, split, scores)

    def partial(self, table: Table) -> Partial:
        totals = table.totals
        start = self._bin_at(table.before[:, 0].sum() * (1 - 4 * SLACK), totals[:, 0].sum())
        last = totals[:, -1].sum()
        stop = self._bin_at(last * (1 + 4 * SLACK) - table.after[:, -1].sum(), last)
        found, sums, keys = self._span(table, start, stop)
        skipped = found.first - table.first * self.count
        if len(sums[0]) == 1 and not self.scores:  # no cut in this block: its ledger is enough
            sums[:2] = table.block.ledger.sums
            keys[:, 0] = table.block.keys[0], table.block.keys[-1]
            return found
        source = *table.steps, _scores(table, self.scores), table.before, totals
        _fill_by_weight(*source, self.edges, self.per, self.split, skipped, sums, keys)
        return found

    def _bin_at(self, weight: float, total: float) -> int:
        return int(self.edges.searchsorted(weight / total * self.per if self.per else weight))


class ByScore(Binning):
    """Bins that end at given keys: one row of `edges` for all segments, or one for each."""

    def __init__(self, edges: IntArray, scores: bool = False) -> None:
        self.edges, self.scores = edges, scores
        self.count = edges.shape[1] + 1

    def partial(self, table: Table) -> Partial:
        edges = self.edges if len(self.edges) == 1 else self.edges[table.segments]
        rows, ends = table.block.keys, table.block.ends
        start = int(edges[0].searchsorted(rows[0])) if ends[0] else 0
        last_has_rows = len(rows) > (ends[-2] if len(ends) > 1 else 0)
        stop = int(edges[-1].searchsorted(rows[-1])) if last_has_rows else 0
        found, sums, keys = self._span(table, start, stop)
        skipped = found.first - table.first * self.count
        _fill_by_score(*table.steps, _scores(table, self.scores), edges, skipped, sums, keys)
        return found


@helper
def _add(
    steps: tuple[IntArray, FloatArray, FloatArray, FloatArray],
    start: int,
    stop: int,
    share: float,
    cell: int,
    sums: FloatArray,
    bounds: IntArray,
) -> None:
    """Add `share` of the steps `start:stop` to a cell."""
    if start < stop:
        keys, pos, neg, scores = steps
        p = n = score_sum = 0.0
        for i in range(np.uint64(start), np.uint64(stop)):
            p, n = p + pos[i], n + neg[i]
            if len(scores):
                score_sum += scores[i] * (pos[i] + neg[i])
        sums[0, cell] += p * share
        sums[1, cell] += n * share
        sums[2, cell] += score_sum * share
        bounds[0, cell], bounds[1, cell] = min(bounds[0, cell], keys[start]), keys[stop - 1]


@kernel
def _fill_by_weight(
    ends: Array,
    keys: IntArray,
    pos: FloatArray,
    neg: FloatArray,
    scores: FloatArray,
    before: FloatArray,
    totals: FloatArray,
    edges: FloatArray,
    per: float,
    split: bool,
    skipped: int,
    sums: FloatArray,
    bounds: IntArray,
) -> None:
    steps, count, i = (keys, pos, neg, scores), len(edges) + 1, 0
    for s in range(len(ends)):
        total, stop = totals[0, s] + totals[1, s], int64(ends[s])
        seen = before[0, s] + before[1, s]  # the weight before step i
        dealt = 0.0  # the share of step i that earlier bins took
        for b in range(skipped if s == 0 else 0, count):
            cell = s * count + b - skipped
            cut = np.inf
            if b < count - 1 and cell < sums.shape[1] - 1:
                cut = total * edges[b] / per if per else edges[b]
            under, over, first = cut * (1 - SLACK), cut * (1 + SLACK), i
            while i < stop and (seen + (pos[i] + neg[i]) <= over if split else seen < under):
                seen += pos[i] + neg[i]
                i += 1
            if i > first and dealt:
                _add(steps, first, first + 1, 1 - dealt, cell, sums, bounds)
                first, dealt = first + 1, 0.0
            _add(steps, first, i, 1.0, cell, sums, bounds)
            if i == stop:
                break
            if split and seen < under:
                reach = (cut - seen) / (pos[i] + neg[i])
                _add(steps, i, i + 1, reach - dealt, cell, sums, bounds)
                dealt = reach


@kernel
def _fill_by_score(
    ends: Array,
    keys: IntArray,
    pos: FloatArray,
    neg: FloatArray,
    scores: FloatArray,
    edges: IntArray,
    skipped: int,
    sums: FloatArray,
    bounds: IntArray,
) -> None:
    steps, count, i = (keys, pos, neg, scores), edges.shape[1] + 1, 0
    for s in range(len(ends)):
        b = skipped if s == 0 else 0
        while i < ends[s]:
            edge, first = edges[min(s, len(edges) - 1), b] if b < count - 1 else WORST_KEY, i
            while i < ends[s] and keys[i] <= edge:
                i += 1
            _add(steps, first, i, 1.0, s * count + b - skipped, sums, bounds)
            b += 1
