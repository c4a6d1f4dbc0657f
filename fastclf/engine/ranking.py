"""One model's rows, sorted once and kept for every later question."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from fastclf.engine import threads
from fastclf.engine.block import Block, Ledger, Place, class_sums, count_steps, find_pieces, stitch
from fastclf.engine.keys import Scale
from fastclf.engine.partition import partition
from fastclf.engine.radix import sort_rows
from fastclf.engine.reduction import (
    Collect,
    Columns,
    Fold,
    Partial,
    Reduction,
    merge_cells,
    merge_each,
)
from fastclf.engine.rows import Rows, Sample
from fastclf.engine.table import Table, lengths
from fastclf.engine.types import Array, FloatArray, IntArray

BATCH_SEGMENTS = 50_000


class Ranked(ABC):
    """Sorted rows, wherever they are kept. Their segments are numbered from 0, in code order."""

    def __init__(self, ledgers: Sequence[Ledger], scale: Scale, rows: int, place: Place) -> None:
        self.ledgers, self.scale, self.rows = ledgers, scale, rows
        self.places = stitch(ledgers, place)
        self.segments = self.places[-1].first + len(ledgers[-1].codes) - place.first

    @abstractmethod
    def partials(self, reductions: Sequence[Reduction]) -> list[Partial]:
        """Run the reductions, all in one pass."""

    @abstractmethod
    def only(self, segments: IntArray) -> "Ranked":
        """Some segments, given by rising number, without sorting again. Models no longer pair."""

    def _pieces(self, segments: IntArray) -> Iterator[tuple[int, IntArray]]:
        """Each run that has some of `segments`, and which of its pieces they are."""
        for run, (ledger, place) in enumerate(zip(self.ledgers, self.places, strict=True)):
            start, stop = segments.searchsorted([place.first, place.first + len(ledger.codes)])
            if start < stop:
                yield run, segments[start:stop] - place.first

    def batches(self) -> Sequence["Ranked"]:
        """The same segments in groups, few enough that their partial results stay small."""
        return [self]

    def reduce(self, reduction: Reduction) -> Columns:
        return self.partials([reduction])[0].columns

    def tabulate(self, function: Callable[[Table], Columns], extra: int = 0) -> Columns:
        """Join columns that have an entry for each step, and `extra` more as a segment starts."""
        return self.reduce(Collect(function))

    @cached_property
    def codes(self) -> Array:
        """Each segment's code, less the sample's lowest."""
        return self._join([[ledger.codes] for ledger in self.ledgers], np.maximum)[0]

    @cached_property
    def totals(self) -> Columns:
        """Each segment's positive and negative weight."""
        return self._join([[sums[0], sums[1]] for _, sums in self.ledgers], np.add)

    @cached_property
    def sizes(self) -> Columns:
        """Each segment's positive and negative observations."""
        return self.totals if self.counted else self.reduce(Fold(_observations))

    @cached_property
    def steps(self) -> Array:
        """How many distinct scores each segment has."""
        return self.reduce(Fold(lambda table: [lengths(table.steps.ends)]))[0]

    @property
    def counted(self) -> bool:
        """Whether each unit of weight is known to be one observation."""
        return False

    def _join(self, found: Sequence[Columns], join: np.ufunc) -> Columns:
        parts = [Partial(at.first, columns) for at, columns in zip(self.places, found, strict=True)]
        return merge_cells(parts, [join] * len(found[0])).columns if len(parts) > 1 else found[0]


class Ranking(Ranked):
    """Sorted rows in this process's memory."""

    def __init__(self, blocks: list[Block], scale: Scale, place: Place = Place()) -> None:
        rows = sum([len(block.keys) for block in blocks])
        super().__init__([block.ledger for block in blocks], scale, rows, place)
        self.blocks = blocks

    def partials(self, reductions: Sequence[Reduction]) -> list[Partial]:
        def of_block(index: int) -> list[Partial]:
            table = self._table(index)
            return [reduction.partial(table) for reduction in reductions]

        return merge_each(reductions, threads.run(of_block, range(len(self.blocks)), self.rows))

    def tabulate(self, function: Callable[[Table], Columns], extra: int = 0) -> Columns:
        """Here the sizes are known, so each block writes straight to its place, while in cache."""
        if len(self.blocks) == 1:
            return function(self._table(0))
        sizes = [
            block.steps + extra * (len(block.ends) - any(place.before))
            for block, place in zip(self.blocks, self.places, strict=True)
        ]
        bounds, lock = np.cumsum([0, *sizes]), threading.Lock()
        whole: list[Array] = []

        def write(index: int) -> None:
            parts = function(self._table(index))
            with lock:  # the first block to finish tells the dtypes
                whole[:] = whole or [np.empty(bounds[-1] * bool(len(p)), p.dtype) for p in parts]
            for column, part in zip(whole, parts, strict=True):
                column[bounds[index] : bounds[index + 1]] = part

        threads.run(write, range(len(sizes)), self.rows)
        return whole

    def only(self, segments: IntArray, place: Place = Place()) -> "Ranking":
        pieces = self._pieces(segments)
        return Ranking(
            [self.blocks[b].piece(i) for b, some in pieces for i in some], self.scale, place
        )

    def batches(self) -> Sequence[Ranked]:
        if self.segments <= BATCH_SEGMENTS:
            return [self]
        starts = [0]
        for index, place in enumerate(self.places):
            if place.first - self.places[starts[-1]].first >= BATCH_SEGMENTS and not any(
                place.before
            ):
                starts.append(index)
        return [
            Ranking(self.blocks[a:b], self.scale) for a, b in itertools.pairwise([*starts, None])
        ]

    def pooled(self) -> "Ranking":
        """All segments as one: a second sort, of the rows in their input order."""
        keys, labels = np.empty(self.rows, np.int64), np.empty(self.rows, np.uint8)
        weights, copies = (np.empty(self.rows * bool(len(c))) for c in self.blocks[0][2:4])

        def restore(block: Block) -> None:
            rows = (block.tags >> 1).astype(np.intp)
            keys[rows], labels[rows] = block.keys, block.tags & 1
            for column, values in ((weights, block.weights), (copies, block.copies)):
                column[rows[: len(values)]] = values

        threads.run(restore, self.blocks, self.rows)
        copies = weights if self.counted else copies
        sample = Sample(labels, keys, self.scale.of_keys, weights, copies=copies)
        return Ranking(rank(sample).blocks, self.scale)

    def _table(self, index: int) -> Table:
        return Table(self.blocks[index], self.places[index], self.scale)

    @property
    def counted(self) -> bool:
        block = self.blocks[0]
        return block.copies is block.weights or not len(block.weights)


def rank(sample: Sample) -> Ranking:
    """Sort `sample`. The result shares no memory with it."""

    def settle(rows: Rows) -> Block:
        keys, tags, weights, codes = rows
        sort_rows(keys, tags, weights, codes, sample.scale.octave)
        ends, piece_codes = find_pieces(codes, len(keys))
        ledger = Ledger(piece_codes, class_sums(ends, tags, weights))
        if sample.copies is sample.weights:
            copies = weights
        else:
            copies = sample.copies[tags >> 1] if len(sample.copies) else weights[:0]
        return Block(keys, tags, weights, copies, ends, ledger, count_steps(ends, keys))

    return Ranking(threads.run(settle, partition(sample), len(sample.scores)), sample.scale)


def _observations(table: Table) -> FloatArray:
    return class_sums(table.block.ends, table.block.tags, table.block.copies)
