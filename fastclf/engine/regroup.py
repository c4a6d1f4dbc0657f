"""Split sorted rows into finer segments by new codes, without sorting them again.

A stable partition keeps each new segment in score order. It is done a block at a time, in cache,
whenever a question is asked, so a split costs no memory beyond the codes.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastclf.engine import partition, threads
from fastclf.engine.block import Block, Ledger, count_steps
from fastclf.engine.jit import kernel
from fastclf.engine.ranking import MemoryRanking, Ranking
from fastclf.engine.reduction import Collect, Columns, Fold, Partial, Reduction, merge_each
from fastclf.engine.rows import Codes, label_of, row_of
from fastclf.engine.table import Table
from fastclf.engine.types import Array, BoolArray, FloatArray, IntArray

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
        values, low = (
            np.empty(len(codes.values), _narrowest(span)),
            codes.values.dtype.type(codes.low),
        )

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


def _narrowest(count: int) -> type:
    return np.uint8 if count <= 256 else np.uint16


def can_split(ranking: MemoryRanking, count: int) -> bool:
    """Whether `count` codes are few enough. Each block keeps a tally for all in each piece."""
    pieces = sum(len(block.ends) for block in ranking.blocks)
    return count <= MAX_CODES and pieces * count <= ranking.rows // 4 + MAX_CODES


class _Share(NamedTuple):
    """One block's part in the new segments from `first` on."""

    first: int
    cells: IntArray  # where each of those segments is among the block's pieces x codes
    rows: IntArray
    sums: FloatArray

    @property
    def segments(self) -> slice:
        return slice(self.first, self.first + len(self.cells))


class SplitRanking(Ranking):
    """The segments of `whole`, each split by the cross of some columns.

    `cells` lists the new segments in order, each as (old segment x all codes + its code). Models
    of the same rows have the same cells, so one can be given another's.
    """

    def __init__(
        self, whole: MemoryRanking, columns: Sequence[SortedCodes], cells: IntArray | None = None
    ) -> None:
        self.parent = self._whole = whole
        self._columns, self._count = columns, math.prod(column.radix for column in columns)
        self.cells = self._occupied() if cells is None else cells
        super().__init__(whole.scale, whole.rows, len(self.cells), whole.input_rows)

    def partials(self, reductions: Sequence[Reduction]) -> list[Partial]:
        if any(reduction.in_order for reduction in reductions):
            return self.stored().partials(reductions)
        shares = self._shares()
        before, totals = _running(shares, self.segments)
        after = _running(shares[::-1], self.segments)[0][::-1]
        self.totals = totals

        def of_block(index: int) -> list[Partial]:
            block, first = self._split(index, shares[index]), shares[index].first
            table = Table(block, self.scale, first, before[index], after[index])
            return [reduction.partial(table) for reduction in reductions]

        return merge_each(reductions, threads.run(of_block, range(len(shares)), self.rows))

    def only(self, segments: IntArray) -> Ranking:
        return self.stored().only(segments)

    def merged(self, groups: IntArray) -> Ranking:
        return self.stored().merged(groups)

    @cached_property
    def totals(self) -> Columns:
        return _running(self._shares(), self.segments)[1]

    @property
    def counted(self) -> bool:
        return self._whole.counted

    def stored(self) -> MemoryRanking:
        """With the rows copied into their new order."""
        shares, filled, starts = self._shares(), np.zeros(self.segments, np.int64), []
        for share in shares:
            starts.append(filled[share.segments].copy())
            filled[share.segments] += share.rows
        ends = filled.cumsum()
        offsets, rows = ends - filled, _room(self._whole.blocks[0], self.rows)

        def move(index: int) -> None:
            share = shares[index]
            self._move(index, share, offsets[share.segments] + starts[index], rows)

        threads.run(move, range(len(shares)), self.rows)
        stored = MemoryRanking(_as_blocks(rows, ends), self.scale, input_rows=self.input_rows)
        stored.parent = self._whole
        return stored

    def _codes(self, index: int) -> Array:
        first, *others = self._columns
        codes = first.blocks[index].astype(np.uint16)
        for column in others:
            _cross(codes, column.blocks[index], column.radix)
        return codes

    def _tally(self, index: int) -> tuple[Array, BoolArray, FloatArray]:
        block = self._whole.blocks[index]
        return _count(block.ends, block.tags, block.weights, self._codes(index), self._count)

    def _occupied(self) -> IntArray:
        seen = np.zeros(self._whole.segments * self._count, bool)
        for index, place in enumerate(self._whole.places):
            rows, start = self._tally(index)[0], place.first * self._count
            seen[start : start + len(rows)] |= rows > 0
            if len(seen) == len(rows) and seen.all():  # with few codes, that is soon
                break
        return np.flatnonzero(seen)

    def _shares(self) -> list[_Share]:
        def share(index: int) -> _Share:
            (rows, sums), start = self._tally(index), self._whole.places[index].first * self._count
            first, stop = self.cells.searchsorted((start, start + len(rows))).tolist()
            cells = self.cells[first:stop] - start
            return _Share(first, cells, rows[cells], sums.take(cells, axis=1))

        return threads.run(share, range(len(self._whole.blocks)), self.rows)

    def _split(self, index: int, share: _Share) -> Block:
        old, ends = self._whole.blocks[index], share.rows.cumsum()
        new = _room(old, len(old.keys))
        self._move(index, share, ends - share.rows, new)
        ends = ends.astype(np.uint32)
        steps = old.steps if old.steps == len(old.keys) else count_steps(ends, new.keys)
        return new._replace(ends=ends, ledger=Ledger(share.cells, share.sums), steps=steps)

    def _move(self, index: int, share: _Share, starts: IntArray, out: Block) -> None:
        """Copy a block's rows to `out`, each segment's from its start on."""
        block = self._whole.blocks[index]
        cursors = np.empty(len(block.ends) * self._count, np.uint32)
        cursors[share.cells] = starts
        source = block.ends, self._codes(index), block.keys, block.tags, block.weights
        places = _move(*source, self._count, cursors, out.keys, out.tags, out.weights)
        for name, column in block.payloads.items():
            out.payloads[name][places] = column


def segment_of_each_row(ranking: Ranking) -> Array:
    """By input row, for a ranking that has all of them in this process."""
    numbers = np.empty(ranking.input_rows, np.min_scalar_type(ranking.segments))

    def write(table: Table) -> Columns:
        block = table.block
        numbers[block.input_rows] = table.segment_numbers(block.ends)
        return [block.ends]  # a fold must give something

    ranking.reduce(Fold(write))
    return numbers


def subset(ranking: Ranking, keep: BoolArray) -> MemoryRanking:
    """Of a ranking of one segment in this process: the rows whose input row is marked, if any."""

    def kept(table: Table) -> Columns:
        block = table.block
        rows = np.flatnonzero(keep.take(block.input_rows))
        return block.keys[rows], block.tags[rows], block.weights[rows[: len(block.weights)]]

    keys, tags, weights = ranking.reduce(Collect(kept))
    ends = np.array([len(keys)], np.uint32)
    rows = Block.of(
        keys, tags, weights, ends, codes=ends, frequencies=ranking.counted and len(weights) > 0
    )
    return MemoryRanking(
        _as_blocks(rows, ends.astype(np.int64)), ranking.scale, input_rows=ranking.input_rows
    )


def _running(shares: Sequence[_Share], segments: int) -> tuple[list[FloatArray], Columns]:
    """The weight that each share's segments have in earlier shares, and each segment's total."""
    totals, earlier = np.zeros((2, segments)), []
    for share in shares:
        so_far = totals[:, share.segments]
        earlier.append(so_far.copy())
        so_far += share.sums
    return earlier, list(totals)


def _room(like: Block, rows: int) -> Block:
    """Unfilled columns of `rows` rows."""
    return like._replace(
        keys=np.empty(rows, np.int64),
        tags=np.empty(rows, np.uint32),
        weights=np.empty(rows if len(like.weights) else 0),
        payloads={name: np.empty(rows, column.dtype) for name, column in like.payloads.items()},
    )


def _as_blocks(rows: Block, ends: IntArray) -> list[Block]:
    """Cut sorted rows, whose segments end at `ends`, into blocks. No tie is cut."""
    bounds, size = [0], len(rows.keys)
    while bounds[-1] < size:
        last = min(bounds[-1] + partition.BLOCK_ROWS, size) - 1
        rest = rows.keys[last : ends[ends.searchsorted(last, "right")]]
        bounds.append(last + int(rest.searchsorted(rest[0], "right")))

    def block(index: int) -> Block:
        start, stop = bounds[index : index + 2]
        first, last = ends.searchsorted((start, stop - 1), "right")
        pieces = (np.minimum(ends[first : last + 1], stop) - start).astype(np.uint32)
        codes, at = np.arange(first, last + 1, dtype=np.uint32), slice(start, stop)
        payloads = {name: column[at] for name, column in rows.payloads.items()}
        columns = rows.keys[at], rows.tags[at], rows.weights[at]
        return Block.of(*columns, pieces, codes, payloads, rows.frequencies)

    return threads.run(block, range(len(bounds) - 1), size)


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
        found[i] = ranks[codes[np.uint32(row_of(tags[i]))]]


@kernel
def _cross(codes: Array, minor: Array, radix: int) -> None:
    for i in range(len(codes)):
        codes[i] = codes[i] * np.uint16(radix) + minor[i]


@kernel
def _count(
    ends: Array, tags: Array, weights: FloatArray, codes: Array, count: int
) -> tuple[IntArray, BoolArray, FloatArray]:
    """The rows, and the positive and negative weight, of each code in each piece."""
    cells = len(ends) * count
    tally, weight = np.zeros(2 * cells, np.uint32), np.zeros(2 * cells if len(weights) else 0)
    start = np.uint32(0)
    for s in range(len(ends)):
        for i in range(start, ends[s]):
            at = np.uint64(2 * (s * count + codes[i]) + label_of(tags[i]))
            tally[at] += 1
            if len(weights):
                weight[at] += weights[i]
        start = ends[s]
    rows, sums = np.empty(cells, np.int64), np.empty((2, cells))
    for cell in range(cells):
        neg, pos = 2 * cell, 2 * cell + 1
        rows[cell] = tally[neg] + tally[pos]
        sums[0, cell] = weight[pos] if len(weights) else tally[pos]
        sums[1, cell] = weight[neg] if len(weights) else tally[neg]
    return rows, sums


@kernel
def _move(
    ends: Array,
    codes: Array,
    keys: IntArray,
    tags: Array,
    weights: FloatArray,
    count: int,
    cursors: Array,
    out_keys: IntArray,
    out_tags: Array,
    out_weights: FloatArray,
) -> Array:
    """Write each row at the cursor of its piece and code. Returns where each row went."""
    places, start = np.empty(len(keys), np.uint32), np.uint32(0)
    for s in range(len(ends)):
        own = cursors[s * count :]
        for i in range(start, ends[s]):
            place = places[i] = own[codes[i]]
            own[codes[i]] = place + 1
        start = ends[s]
    for i in range(len(keys)):
        out_keys[places[i]], out_tags[places[i]] = keys[i], tags[i]
    for i in range(len(weights)):
        out_weights[places[i]] = weights[i]
    return places
