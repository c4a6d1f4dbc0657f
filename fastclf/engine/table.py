"""The cumulative-count kernel: a block's confusion matrix at every threshold."""

from typing import NamedTuple

import numpy as np

from fastclf.engine.block import NOTHING, Block, Place
from fastclf.engine.jit import kernel
from fastclf.engine.keys import Scale
from fastclf.engine.types import Array, BoolArray, FloatArray, IntArray


class Confusion(NamedTuple):
    """Many confusion matrices: four float64 arrays of equal length."""

    tp: FloatArray
    fp: FloatArray
    fn: FloatArray
    tn: FloatArray


class Steps(NamedTuple):
    """One entry for each distinct score of each piece: the weight of each class at that score."""

    ends: Array
    keys: IntArray
    pos: FloatArray
    neg: FloatArray


class Table:
    """What a metric sees of one block. It is worked out on demand and lives while in cache.

    The pieces belong to consecutive segments from `first` on, and may be empty. `before` and
    `after` are the positive and the negative weight that each has in other blocks: 2 x pieces.
    """

    __slots__ = ("_confusion", "_steps", "_totals", "after", "before", "block", "first", "scale")

    def __init__(
        self, block: Block, scale: Scale, first: int, before: FloatArray, after: FloatArray
    ) -> None:
        self.block, self.scale = block, scale
        self.first, self.before, self.after = first, before, after
        self._steps: Steps | None = None
        self._confusion: Confusion | None = None
        self._totals: FloatArray | None = None

    @classmethod
    def at(cls, block: Block, place: Place, scale: Scale) -> "Table":
        before, after = np.zeros((2, 2, len(block.ends)))
        if place.before != NOTHING or place.after != NOTHING:
            before[:, 0], after[:, -1] = place.before, place.after
        return cls(block, scale, place.first, before, after)

    @property
    def steps(self) -> Steps:
        if self._steps is None:
            self._steps = self.tally(self.block.weights)
        return self._steps

    def tally(self, values: FloatArray) -> Steps:
        """Sum one value a row (1 if there are none) by step and class."""
        block = self.block
        ends, keys, sums = tally(block.ends, block.keys, block.tags, values, block.steps)
        return Steps(ends, keys, sums[0], sums[1])

    def by_row(self, if_pos: FloatArray, if_neg: FloatArray) -> FloatArray:
        """Give each row the value of its step and class."""
        return _by_row(self.block.ends, self.block.keys, self.block.tags, if_pos, if_neg)

    @property
    def confusion(self) -> Confusion:
        """The matrix that each step's score gives as a threshold."""
        if self._confusion is None:
            ends, _, pos, neg = self.steps
            self._confusion = Confusion(*cumulate(ends, pos, neg, self.before, self.after))
        return self._confusion

    @property
    def totals(self) -> FloatArray:
        """The positive and the negative weight of each piece's whole segment."""
        if self._totals is None:
            self._totals = self.block.ledger.sums + self.before
            self._totals += self.after
        return self._totals

    @property
    def opening(self) -> BoolArray:
        """Which pieces hold the first rows of their segment."""
        return (self.before[0] + self.before[1] == 0) & (lengths(self.block.ends) > 0)

    @property
    def segments(self) -> slice:
        return slice(self.first, self.first + len(self.block.ends))

    def shares(self, values: FloatArray) -> FloatArray:
        """One value a row over its segment's weight, so that its square cannot overflow."""
        shares: FloatArray = values / self.totals.sum(axis=0).repeat(lengths(self.block.ends))
        return shares

    def segment_numbers(self, ends: Array) -> Array:
        """The segment of each row or step, given where the pieces end among them."""
        return run_numbers(ends, self.first)

    def spread(self, per_piece: Array) -> Array:
        """One value a piece, as something that broadcasts against one value a step."""
        return per_piece if len(per_piece) == 1 else np.repeat(per_piece, lengths(self.steps.ends))


def lengths(ends: Array) -> IntArray:
    """The lengths of runs that end at `ends`."""
    sizes = ends.astype(np.int64)
    sizes[1:] -= ends[:-1]
    return sizes


@kernel
def run_numbers(ends: Array, first: int) -> Array:
    """For each entry of runs that end at `ends`, its run's number, counting from `first`."""
    numbers, start = np.empty(ends[-1], np.uint32), np.uint32(0)
    for run in range(len(ends)):
        for i in range(start, ends[run]):
            numbers[i] = first + run
        start = ends[run]
    return numbers


@kernel
def tally(
    ends: Array, keys: IntArray, tags: Array, weights: FloatArray, steps: int
) -> tuple[Array, IntArray, FloatArray]:
    sums = np.empty((2, steps))
    pos, neg = sums[0], sums[1]
    if steps == len(keys):  # every row is a step, and the loop runs as SIMD
        for i in range(len(keys)):
            weight = weights[i] if len(weights) else 1.0
            pos[i], neg[i] = (weight, 0.0) if tags[i] & 1 else (0.0, weight)
        return ends, keys, sums

    step_ends, step_keys = np.empty(len(ends), np.uint32), np.empty(steps, np.int64)
    step, start = np.uint64(0), np.uint32(0)
    for s in range(len(ends)):
        p = n = 0.0
        for i in range(start, ends[s]):
            if i > start and keys[i] != step_keys[step]:
                step, p, n = step + np.uint64(1), 0.0, 0.0
            weight = weights[i] if len(weights) else 1.0
            positive = weight * (tags[i] & 1)
            p, n = p + positive, n + (weight - positive)
            step_keys[step], pos[step], neg[step] = keys[i], p, n
        step += np.uint64(ends[s] > start)
        step_ends[s], start = step, ends[s]
    return step_ends, step_keys, sums


@kernel
def cumulate(
    ends: Array, pos: FloatArray, neg: FloatArray, before: FloatArray, after: FloatArray
) -> FloatArray:
    counts = np.empty((4, len(pos)))
    start = np.uint64(0)
    for s in range(len(ends)):
        stop = np.uint64(ends[s])
        tp, fp, fn, tn = before[0, s], before[1, s], after[0, s], after[1, s]
        for i in range(start, stop):  # both ways at once: nothing is subtracted, so nothing cancels
            tp, fp = tp + pos[i], fp + neg[i]
            counts[0, i], counts[1, i] = tp, fp
            j = start + stop - np.uint64(1) - i
            counts[2, j], counts[3, j] = fn, tn
            fn, tn = fn + pos[j], tn + neg[j]
        start = stop
    return counts


@kernel
def _by_row(
    ends: Array, keys: IntArray, tags: Array, if_pos: FloatArray, if_neg: FloatArray
) -> FloatArray:
    values, step, start = np.empty(len(keys)), np.uint64(0), np.uint32(0)
    for s in range(len(ends)):
        for i in range(start, ends[s]):
            values[i] = if_pos[step] if tags[i] & 1 else if_neg[step]
            step += np.uint64(i + 1 == ends[s] or keys[i] != keys[i + 1])
        start = ends[s]
    return values
