"""Columns of few values as codes of one or two bytes, in the order of a ranking's rows.

Fetching a row's code is a cache miss, so columns share a word, and one miss serves them all:

    word   [ ... | second column's bits | first column's bits ]
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastclf.engine import threads
from fastclf.engine.block import Block
from fastclf.engine.jit import kernel
from fastclf.engine.ranking import MemoryRanking
from fastclf.engine.rows import Codes, follow
from fastclf.engine.types import Array, IntArray, frozen

MAX_CODES = 1 << 16
_CHUNK = 1 << 16


class SortedCodes(NamedTuple):
    """A column of codes below `radix`, in the order of a ranking's rows: an array a block."""

    blocks: Sequence[Array]
    radix: int


class NarrowCodes(NamedTuple):
    """Codes from 0 without a gap, in input order, and a row that has each."""

    values: Array
    examples: IntArray

    @classmethod
    def of(cls, codes: Codes) -> "NarrowCodes":
        span, low = codes.high - codes.low + 1, codes.values.dtype.type(codes.low)
        values = np.empty(len(codes.values), np.min_scalar_type(span - 1))

        def shift(rows: slice) -> None:
            np.subtract(codes.values[rows], low, out=values[rows], casting="unsafe")

        threads.striped(shift, len(values))
        firsts = np.full(span, -1)
        _first_rows(values, firsts)
        examples = firsts[firsts >= 0]
        if len(examples) < span:
            ranks = np.cumsum(firsts >= 0) - 1
            values = ranks.astype(np.min_scalar_type(len(examples) - 1))[values]
        return cls(values, examples)

    @property
    def bits(self) -> int:
        return (len(self.examples) - 1).bit_length()


class Words:
    """Some columns of at most 64 bits in all, packed."""

    def __init__(self, columns: Sequence[NarrowCodes]) -> None:
        *shifts, bits = itertools.accumulate((column.bits for column in columns), initial=0)
        self._fields = [(s, len(c.examples)) for s, c in zip(shifts, columns, strict=True)]
        rows = len(columns[0].values)
        self._words = np.zeros(rows, np.min_scalar_type((1 << bits) - 1))

        def pack(start: int) -> None:
            at = slice(start, start + _CHUNK)
            for shift, column in zip(shifts, columns, strict=True):
                _pack(column.values[at], shift, self._words[at])

        threads.run(pack, range(0, rows, _CHUNK), rows)

    @classmethod
    def each(cls, columns: Sequence[NarrowCodes]) -> Iterator["Words"]:
        """As few as hold all the columns, in order."""
        start = bits = 0
        for index, column in enumerate(columns):
            if (bits := bits + column.bits) >= 64:
                yield cls(columns[start:index])
                start, bits = index, column.bits
        if columns:
            yield cls(columns[start:])

    def in_order_of(self, ranking: MemoryRanking, rows: IntArray | None) -> list[SortedCodes]:
        """`rows` gives each of the ranking's input rows its place among these, if that differs."""
        words = frozen(self._words if rows is None else self._words[rows])

        def unpack(block: Block) -> list[Array]:
            own, columns = follow(words, block.tags), []
            for shift, radix in self._fields:
                columns.append(np.empty(len(own), np.min_scalar_type(radix - 1)))
                _unpack(own, shift, (1 << (radix - 1).bit_length()) - 1, columns[-1])
            return columns

        by_column = zip(*threads.run(unpack, ranking.blocks, ranking.rows), strict=True)
        return [
            SortedCodes(c, radix) for c, (_, radix) in zip(by_column, self._fields, strict=True)
        ]


@kernel
def _first_rows(codes: Array, firsts: IntArray) -> None:
    unseen = len(firsts)
    for i in range(len(codes)):
        if firsts[codes[i]] < 0:
            firsts[codes[i]], unseen = i, unseen - 1
            if not unseen:
                break


@kernel
def _pack(codes: Array, shift: int, words: Array) -> None:
    for i in range(len(codes)):
        words[i] |= np.uint64(codes[i]) << np.uint64(shift)


@kernel
def _unpack(words: Array, shift: int, mask: int, codes: Array) -> None:
    for i in range(len(words)):
        codes[i] = np.uint64(words[i]) >> np.uint64(shift) & np.uint64(mask)
