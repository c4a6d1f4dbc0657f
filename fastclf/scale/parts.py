"""A model whose sorted rows are in parts that are kept somewhere else."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from fastclf.engine.block import Block, Ledger, Place
from fastclf.engine.keys import Scale
from fastclf.engine.ranking import Ranked, Ranking
from fastclf.engine.reduction import Columns, Partial, Reduction, merge_each
from fastclf.engine.types import IntArray
from fastclf.inputs import segments
from fastclf.layout import Layout
from fastclf.scale.runs import Census, Part, Plan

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
    opened: Callable[[list[Block], Scale, Place], Ranking] = Ranking


class Parted(Ranked):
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

    def only(self, segments: IntArray) -> "Parted":
        parts = []
        for index, pieces in self._pieces(segments):
            handle, ledger, rows, opened = self._parts[index]
            parts.append(Stored(handle, ledger.take(pieces), rows, partial(_some, opened, pieces)))
        return Parted(parts, self.scale, [sizes[segments] for sizes in self.sizes], self._runner)


def _reduce(
    reductions: Sequence[Reduction],
    opened: Callable[..., Ranking],
    scale: Scale,
    place: Place,
    part: Part,
) -> list[Partial]:
    return opened(part.blocks, scale, place).partials(reductions)


def _some(
    opened: Callable[..., Ranking],
    pieces: IntArray,
    blocks: list[Block],
    scale: Scale,
    place: Place,
) -> Ranking:
    return opened(blocks, scale, Place()).only(pieces, place)


def layout(
    census: Census, plan: Plan, handles: Sequence[Any], summaries: Sequence[Summary], runner: Runner
) -> Layout:
    lanes = []
    for lane, scale in enumerate(plan.scales):
        found = zip(plan.lanes, handles, summaries, strict=True)
        stored = [Stored(handle, *known) for i, handle, known in found if i == lane and known]
        lanes.append(Parted(stored, scale, list(census.sizes[lane]), runner))
    models = len(plan.request.scores)
    levels = [lanes[first : first + models] for first in range(0, len(lanes), models)]
    keys = segments.as_typed(census.keys) if plan.request.typed else census.keys
    return Layout(plan.request, census.findings, keys, levels)
