"""What an operating point is, and the one that cuts each segment at a known score."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from fastclf.engine.block import class_sums
from fastclf.engine.jit import int64, kernel
from fastclf.engine.keys import BEST_KEY, Scale
from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Columns, Partial, Reduction, merge_cells
from fastclf.engine.rows import AMOUNTS
from fastclf.engine.table import Confusion, Table
from fastclf.engine.types import Array, BoolArray, FloatArray, IntArray
from fastclf.measures.bins import SLACK
from fastclf.measures.computing import divide, reduce_each


class Selection(NamedTuple):
    """One confusion matrix a segment, and the last key selected, which is there only if `real`."""

    real: BoolArray
    key: IntArray
    confusion: Confusion


class Point(Reduction):
    """A reduction to one confusion matrix a segment."""

    @property
    def whole_rows(self) -> bool:
        """False where a cut can share a row out, so that counts are fractional."""
        return True

    @abstractmethod
    def select(self, columns: Columns, ranking: Ranking) -> Selection: ...

    def cutoff(self, chosen: Selection, ranking: Ranking) -> "Cutoff":
        """The cutoff that selects what this point did."""
        selected = chosen.confusion.tp + chosen.confusion.fp
        cutoff = Cutoff.through(chosen.key, chosen.real)
        shares = np.where(np.isnan(selected), np.nan, cutoff.shares)
        if not self.whole_rows:
            without_tie = Cutoff(cutoff.keys, np.zeros_like(shares))
            least, most = (tp + fp for tp, fp, *_ in reduce_each([without_tie, cutoff], ranking))
            split = selected < most * (1 - SLACK)
            shares = np.where(split, divide(selected - least, most - least), shares)
        return Cutoff(cutoff.keys, shares)


class Cut(Point):
    """A point whose partial results are those of a `Cutoff`."""

    def merge(self, parts: Sequence[Partial]) -> Partial:
        return merge_cells(parts, [np.add, np.add, np.add, np.add, np.maximum])

    def select(self, columns: Columns, ranking: Ranking) -> Selection:
        tp, fp, fn, tn, last_key = columns
        return Selection(tp + fp > 0, last_key, Confusion(tp, fp, fn, tn))


@dataclass(frozen=True, eq=False)
class Cutoff(Cut):
    """Selects the rows that rank above a key, and a share of those tied at it.

    There is one key and share for all segments, or one for each. A share of NaN leaves the matrix
    undefined. The cells sum `values`, which gives one for each row: by default its weight.
    """

    keys: IntArray
    shares: FloatArray
    values: Callable[[Table], FloatArray] = field(default=attrgetter("block.weights"))

    @classmethod
    def through(cls, keys: IntArray, real: BoolArray) -> "Cutoff":
        """Down to and including each key, or nobody where it is not `real`."""
        return cls(np.where(real, keys, BEST_KEY), real.astype(np.float64))

    @classmethod
    def at(cls, scale: Scale, thresholds: Sequence[Any]) -> "Cutoff":
        """What passes each of some thresholds, given as a user would. Nobody passes None."""
        keys = [None if t is None else scale.last_key(scale.parse(t)) for t in thresholds]
        real = np.array([key is not None for key in keys], np.bool_)
        return cls.through(np.array([key or 0 for key in keys], np.int64), real)

    def partial(self, table: Table) -> Partial:
        block, own = table.block, table.segments if len(self.keys) > 1 else slice(None)
        shares = self.shares[own]
        ends, last_keys = _split(block.ends, block.keys, self.keys[own], shares)
        sums = class_sums(ends, block.tags, self.values(table))
        above, tied, below = sums[:, 0::3], sums[:, 1::3], sums[:, 2::3]
        selected, rest = above + shares * tied, below + (1 - shares) * tied
        return Partial(table.first, (*selected, *rest, last_keys))

    def amounts(self, ranking: Ranking) -> Confusion:
        """The amount in each cell of the matrix."""
        return self.sums(_amounts, ranking)

    def sums(self, values: Callable[[Table], FloatArray], ranking: Ranking) -> Confusion:
        return Confusion(*ranking.reduce(replace(self, values=values))[:4])


def _amounts(table: Table) -> FloatArray:
    return table.block.payloads[AMOUNTS]


@kernel
def _split(ends: Array, keys: IntArray, cuts: IntArray, shares: FloatArray) -> tuple[Array, Array]:
    """Each piece as three: above its cut, at it and below. Also the last key that it selects."""
    thirds, last_keys = np.empty(3 * len(ends), np.uint32), np.empty(len(ends), np.int64)
    start = np.uint32(0)
    for s in range(len(ends)):
        own = min(s, len(cuts) - 1)
        cut, above, through = cuts[own], 0, 0
        if start < ends[s] and keys[ends[s] - 1] < cut:  # most long pieces lie to one side
            above = through = int64(ends[s] - start)
        elif start < ends[s] and keys[start] <= cut:
            for i in range(start, ends[s]):
                above += keys[i] < cut
                through += keys[i] <= cut
        thirds[3 * s], thirds[3 * s + 1] = start + above, start + through
        selected = through if shares[own] > 0 else above
        last_keys[s] = keys[start + selected - 1] if selected else BEST_KEY
        thirds[3 * s + 2] = start = ends[s]
    return thirds, last_keys
