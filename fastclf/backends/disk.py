"""Evaluate a stream of batches through the disk, one run and then one part at a time."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from fastclf.backends import parts, runs
from fastclf.backends.abilities import Abilities
from fastclf.backends.levels import Level
from fastclf.backends.scratch import Scratch
from fastclf.engine.reduction import Partial
from fastclf.inputs.intake import Findings
from fastclf.inputs.request import Request
from fastclf.output.progress import progress

ABILITIES = Abilities("on disk", frozenset())
PART_ROWS = range(100_000, 4_000_001)  # fewer would cost runs x parts slices; more gains nothing


def row_bytes(request: Request) -> int:
    """Peak memory for each row that is evaluated in memory, with room to spare."""
    lanes = len(request.scores) * (2 if request.overall else 1) * (2 if request.counts else 1)
    weighted = request.weight is not None or bool(request.counts)
    return 24 * len(request.columns) + 16 * bool(request.by) + lanes * (20 if weighted else 12)


def part_rows(request: Request, limit: int) -> int:
    """Making a run takes about four times the memory that evaluating its rows would."""
    return min(max(limit // (4 * row_bytes(request)), PART_ROWS[0]), PART_ROWS[-1])


def _rebatch(
    held: deque[pl.DataFrame], rest: Iterator[pl.DataFrame], rows: int
) -> Iterator[pl.DataFrame]:
    pending: list[pl.DataFrame] = []
    room = rows
    while (batch := held.popleft() if held else next(rest, None)) is not None:
        pending.append(batch.head(room))
        if batch.height > room:
            held.appendleft(batch.slice(room))
        if not (room := room - pending[-1].height):
            yield pl.concat(pending)
            pending, room = [], rows
    if pending:
        yield pl.concat(pending)


def spill(
    held: deque[pl.DataFrame], rest: Iterator[pl.DataFrame], request: Request, limit: int
) -> tuple[Findings, list[Level]]:
    size = part_rows(request, limit)
    with contextlib.ExitStack() as cleanup:
        sorted_runs, routed, settled = (
            cleanup.enter_context(contextlib.closing(Scratch())) for _ in range(3)
        )
        census, run_handles = runs.Census(Findings()), []
        with progress("Reading", None, "rows") as advance:
            for number, batch in enumerate(_rebatch(held, rest, size)):
                run = runs.make_run(batch, request, size, number)
                census = runs.merge(request, census, run.census)
                if not census.findings.faults:  # after a fault, reading on only counts its rows
                    run_handles.append(sorted_runs.put(run))
                advance(batch.height)
                del run, batch
        census.findings.verdict(request)

        plan, slices = runs.Plan.of(census, request, size), defaultdict(list)
        with progress("Partitioning", len(run_handles), "runs") as advance:
            for handle in run_handles:
                for number, flat in plan.route(sorted_runs.get(handle)):
                    slices[number].append(routed.put(flat))
                advance(1)
        sorted_runs.close()

        handles, summaries, sampled = [], [], request.weight is not None
        with progress("Sorting", len(plan.lanes), "parts") as advance:
            for number, lane in enumerate(plan.lanes):
                part = runs.settle([*map(routed.get, slices[number])], plan.scales[lane], sampled)
                handles.append(settled.put(part))
                summaries.append(parts.summary(part))
                advance(1)
        routed.close()
        cleanup.pop_all()  # the sorted parts stay for as long as the evaluation does

    def run_each(tasks: Sequence[parts.Task], handles: Sequence[Any]) -> list[list[Partial]]:
        found = []
        with progress("Counting", len(tasks), "parts") as advance:
            for task, handle in zip(tasks, handles, strict=True):
                found.append(task(settled.get(handle)))
                advance(1)
        return found

    return census.findings, parts.levels(census, plan, handles, summaries, run_each)
