"""A model whose sorted rows are in parts that are kept somewhere else."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from fastclf.backends.levels import Level
from fastclf.backends.runs import Census, Part, Plan
from fastclf.engine.block import Block, Ledger, Place
from fastclf.engine.keys import Scale
from fastclf.engine.ranking import MemoryRanking, Ranking
from fastclf.engine.reduction import Columns, Partial, Reduction, merge_each
from fastclf.engine.types import IntArray
from fastclf.errors import InputError

Task = Callable[[Part], list[Partial]]
Runner = Callable[[Sequence[Task], Sequence[Any]], list[list[Partial]]]
"""Runs each task on the part behind each handle, wherever that is."""

Summary = tuple[Ledger, int] | None  # of a part: its ledger and its rows


def summary(part: Part | None) -> Summary:
    return None if part is None else (part.ledger, sum(len(block.keys) for block in part.blocks))


class Stored(NamedTuple):
    """A part: its handle, its ledger and rows, and how to make a ranking of it at a given place."""

    handle: Any
    ledger: Ledger
    rows: int
    opened: Callable[[list[Block], Scale, Place], MemoryRanking] = MemoryRanking


class PartedRanking(Ranking):
    """Parts are stitched as a ranking's blocks are, so every reduction runs on them unchanged."""

    def __init__(
        self, parts: Sequence[Stored], scale: Scale, sizes: Columns, runner: Runner
    ) -> None:
        super().__init__([p.ledger for p in parts], scale, sum(p.rows for p in parts), Place())
        self._parts, self._runner = parts, runner
        self.sizes = sizes  # merged ties no longer say how many rows they were

    def partials(self, reductions: Sequence[Reduction]) -> list[Partial]:
        placed = zip(self._parts, self.places, strict=True)
        tasks = [partial(_reduce, reductions, p.opened, self.scale, place) for p, place in placed]
        return merge_each(reductions, self._runner(tasks, [p.handle for p in self._parts]))

    def merged(self, groups: IntArray) -> Ranking:
        raise InputError("Pooling segments that are kept in parts needs overall=True.")

    def only(self, segments: IntArray) -> "PartedRanking":
        parts = []
        for index, pieces in self._pieces(segments):
            handle, ledger, rows, opened = self._parts[index]
            parts.append(Stored(handle, ledger.take(pieces), rows, partial(_some, opened, pieces)))
        return PartedRanking(
            parts, self.scale, [sizes[segments] for sizes in self.sizes], self._runner
        )


def _reduce(
    reductions: Sequence[Reduction],
    opened: Callable[..., MemoryRanking],
    scale: Scale,
    place: Place,
    part: Part,
) -> list[Partial]:
    return opened(part.blocks, scale, place).partials(reductions)


def _some(
    opened: Callable[..., MemoryRanking],
    pieces: IntArray,
    blocks: list[Block],
    scale: Scale,
    place: Place,
) -> MemoryRanking:
    return opened(blocks, scale, Place()).only(pieces, place)


def levels(
    census: Census, plan: Plan, handles: Sequence[Any], summaries: Sequence[Summary], runner: Runner
) -> list[Level]:
    lanes = []
    for lane, scale in enumerate(plan.scales):
        found = zip(plan.lanes, handles, summaries, strict=True)
        stored = [Stored(handle, *known) for i, handle, known in found if i == lane and known]
        lanes.append(PartedRanking(stored, scale, list(census.sizes[lane]), runner))
    models = len(plan.request.scores)
    by_level = [lanes[first : first + models] for first in range(0, len(lanes), models)]
    return [Level(*pair) for pair in zip([census.keys, pl.DataFrame()], by_level, strict=False)]
