"""One model's rows, sorted once and kept for every later question."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fastclf.engine import threads
from fastclf.engine.block import Block, Ledger, Place, class_sums, find_pieces, stitch
from fastclf.engine.keys import Scale
from fastclf.engine.partition import partition
from fastclf.engine.radix import sort_rows
from fastclf.engine.reduction import Columns, Fold, Partial, Reduction, merge_cells, merge_each
from fastclf.engine.rows import Rows, Sample
from fastclf.engine.table import Table, lengths
from fastclf.engine.types import Array, FloatArray


class Ranked(ABC):
    """Sorted rows, wherever they are kept. Their segments are numbered from 0, in code order."""

    def __init__(self, ledgers: Sequence[Ledger], scale: Scale, rows: int, place: Place) -> None:
        self.ledgers, self.scale, self.rows = ledgers, scale, rows
        self.places = stitch(ledgers, place)
        self.segments = self.places[-1].first + len(ledgers[-1].codes) - place.first

    @abstractmethod
    def partials(self, reductions: Sequence[Reduction]) -> list[Partial]:
        """Run the reductions, all in one pass."""

    def reduce(self, reduction: Reduction) -> Columns:
        return self.partials([reduction])[0].columns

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
        return (
            merge_cells(parts, lambda *both: list(map(join, *both))).columns
            if len(parts) > 1
            else found[0]
        )


class Ranking(Ranked):
    """Sorted rows in this process's memory."""

    def __init__(self, blocks: list[Block], scale: Scale, place: Place = Place()) -> None:
        rows = sum([len(block.keys) for block in blocks])
        super().__init__([block.ledger for block in blocks], scale, rows, place)
        self.blocks = blocks

    def partials(self, reductions: Sequence[Reduction]) -> list[Partial]:
        def of_block(index: int) -> list[Partial]:
            table = Table(self.blocks[index], self.places[index], self.scale)
            return [reduction.partial(table) for reduction in reductions]

        return merge_each(reductions, threads.run(of_block, range(len(self.blocks)), self.rows))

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
        return Block(keys, tags, weights, copies, ends, ledger)

    return Ranking(threads.run(settle, partition(sample), len(sample.scores)), sample.scale)


def _observations(table: Table) -> FloatArray:
    return class_sums(table.block.ends, table.block.tags, table.block.copies)
