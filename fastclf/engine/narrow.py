"""A column of few values as codes of one or two bytes, in the order of a ranking's rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastclf.engine import threads
from fastclf.engine.block import Block
from fastclf.engine.jit import kernel, prefetch
from fastclf.engine.ranking import MemoryRanking
from fastclf.engine.rows import Codes, row_of
from fastclf.engine.types import Array, IntArray

MAX_CODES = 1 << 16


class SortedCodes(NamedTuple):
    """A column of codes below `radix`, in the order of a ranking's rows: an array a block."""

    blocks: Sequence[Array]
    radix: int


class NarrowCodes(NamedTuple):
    """Codes of at most two bytes, in input order. `ranks` numbers those that occur, from 0."""

    values: Array
    ranks: Array
    examples: IntArray  # a row that has each of them

    @classmethod
    def of(cls, codes: Codes) -> "NarrowCodes":
        span = codes.high - codes.low + 1
        values = np.empty(len(codes.values), _narrowest(span))
        low = codes.values.dtype.type(codes.low)

        def shift(rows: slice) -> None:
            np.subtract(codes.values[rows], low, out=values[rows], casting="unsafe")

        threads.striped(shift, len(values))
        firsts = np.full(span, -1)
        _first_rows(values, firsts)
        examples = firsts[firsts >= 0]
        return cls(values, (np.cumsum(firsts >= 0) - 1).astype(_narrowest(len(examples))), examples)

    def in_order_of(self, ranking: MemoryRanking, rows: IntArray | None = None) -> SortedCodes:
        """`rows` gives each of the ranking's input rows its place among these, if that differs."""
        values = self.values if rows is None else self.values[rows]

        def gather(block: Block) -> Array:
            found = np.empty(len(block.tags), self.ranks.dtype)
            _gather(values, self.ranks, block.tags, found)
            return found

        return SortedCodes(threads.run(gather, ranking.blocks, ranking.rows), len(self.examples))


def _narrowest(count: int) -> type[np.unsignedinteger]:
    return np.uint8 if count <= 256 else np.uint16


@kernel
def _first_rows(codes: Array, firsts: IntArray) -> None:
    unseen = len(firsts)
    for i in range(len(codes)):
        if firsts[codes[i]] < 0:
            firsts[codes[i]], unseen = i, unseen - 1
            if not unseen:
                break


@kernel
def _gather(codes: Array, ranks: Array, tags: Array, found: Array) -> None:
    for i in range(len(tags)):
        prefetch(codes, row_of(tags[min(i + 64, len(tags) - 1)]))
        found[i] = ranks[codes[np.uint32(row_of(tags[i]))]]
