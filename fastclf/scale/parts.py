"""A model whose sorted rows are in parts that are kept somewhere else."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastclf.engine.block import Ledger, Place
from fastclf.engine.keys import Scale
from fastclf.engine.ranking import Ranked, Ranking
from fastclf.engine.reduction import Partial, Reduction, merge_each
from fastclf.inputs import segments
from fastclf.layout import Layout
from fastclf.scale.runs import Census, Part, Plan

Task = Callable[[Part], list[Partial]]
Runner = Callable[[Sequence[Task], Sequence[Any]], list[list[Partial]]]
"""Runs each task on the part behind each handle, wherever that is."""

Summary = tuple[Ledger, int] | None  # of a part: its ledger and its rows


def summary(part: Part | None) -> Summary:
    return part and (part.ledger, sum(len(block.keys) for block in part.blocks))


class Parted(Ranked):
    """Parts are stitched as a ranking's blocks are, so every reduction runs on them unchanged."""

    def __init__(
        self, parts: Sequence[tuple[Any, Ledger, int]], scale: Scale, runner: Runner
    ) -> None:
        self._handles, ledgers, rows = zip(*parts, strict=True)
        super().__init__(ledgers, scale, sum(rows), Place())
        self._runner = runner

    def partials(self, reductions: Sequence[Reduction]) -> list[Partial]:
        tasks = [partial(_reduce, reductions, self.scale, place) for place in self.places]
        return merge_each(reductions, self._runner(tasks, self._handles))


def _reduce(
    reductions: Sequence[Reduction], scale: Scale, place: Place, part: Part
) -> list[Partial]:
    return Ranking(part.blocks, scale, place).partials(reductions)


def layout(
    census: Census, plan: Plan, handles: Sequence[Any], summaries: Sequence[Summary], runner: Runner
) -> Layout:
    lanes = []
    for lane, scale in enumerate(plan.scales):
        found = zip(plan.lanes, handles, summaries, strict=True)
        ranked = Parted([(h, *s) for i, h, s in found if i == lane and s], scale, runner)
        ranked.sizes = list(census.sizes[lane])  # merged ties no longer say how many rows they were
        lanes.append(ranked)
    models = len(plan.request.scores)
    levels = [lanes[first : first + models] for first in range(0, len(lanes), models)]
    keys = segments.as_typed(census.keys) if plan.request.typed else census.keys
    return Layout(plan.request, census.findings, keys, levels)
