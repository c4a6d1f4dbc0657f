"""The same steps as Dask tasks. Scheduling, shuffling, retrying and spilling are Dask's."""

import pickle
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import polars as pl

from fastclf.backends import parts, runs
from fastclf.backends.abilities import Abilities
from fastclf.backends.levels import Level
from fastclf.engine import threads
from fastclf.engine.keys import Scale
from fastclf.engine.reduction import Partial
from fastclf.errors import InputError, needs_extra
from fastclf.inputs.intake import Findings
from fastclf.inputs.request import Request, check_columns

with needs_extra("dask", "Evaluating on Dask"):
    import dask
    import dask.dataframe as dd
    import distributed
    import pandas as pd

ABILITIES = Abilities("on Dask", frozenset())
_FAN_IN = 8  # censuses merged by one task


class Scheduler:
    """The default scheduler, a given client, or an address, connected to for as long as needed."""

    def __init__(self, scheduler: Any) -> None:
        self._client = scheduler
        if isinstance(scheduler, str):
            try:
                self._client = distributed.Client(scheduler, set_as_default=False, timeout=10)
            except (OSError, ValueError) as error:
                raise InputError(f"Cannot reach Dask at {scheduler!r}: {error}") from error
            weakref.finalize(self, self._client.close)

    def compute(self, tasks: Iterable[Any]) -> list[Any]:
        return list(dask.compute(*tasks, scheduler=self._client))

    def persist(self, tasks: Iterable[Any]) -> list[Any]:
        client = getattr(dask.base.get_scheduler(scheduler=self._client), "__self__", None)
        if isinstance(client, distributed.Client):  # `dask.persist` may fetch the results from it
            return list(client.persist(list(tasks)))
        return list(dask.persist(*tasks, scheduler=self._client))

    def run_each(self, tasks: Sequence[parts.Task], handles: Sequence[Any]) -> list[list[Partial]]:
        return self.compute(map(_task, tasks, handles))


def partitions_of(frame: Any, request: Request) -> list[Any]:
    check_columns(request.columns, list(frame.columns))
    return list(frame[request.columns].to_delayed())


def slices_of(frame: pl.LazyFrame, rows: int, cluster: Scheduler) -> list[Any]:
    """A file's rows as tasks that read them on the workers."""
    try:
        plan = dask.delayed(frame.serialize())
    except pl.exceptions.PolarsError as error:
        raise InputError("Workers can only read plain UTF-8 or columnar files by path.") from error
    (total,) = cluster.compute([_task(_height, plan)])
    return [_task(_slice, plan, start, rows) for start in range(0, max(total, 1), rows)]


def _height(plan: bytes) -> int:
    return int(pl.LazyFrame.deserialize(plan).select(pl.len()).collect().item())


def _slice(plan: bytes, start: int, rows: int) -> pl.DataFrame:
    return pl.LazyFrame.deserialize(plan).slice(start, rows).collect()


def _task(function: Callable[..., Any], *arguments: Any) -> Any:
    name = getattr(function, "func", function).__name__.strip("_")
    return dask.delayed(partial(_alone, function))(
        *arguments, dask_key_name=f"{name}-{uuid.uuid4()}"
    )


def _alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with threads.alone():  # Dask already runs a task on every core
        return function(*arguments)


def _census(run: runs.Run) -> runs.Census:
    return run.census


def _route(plan: runs.Plan, run: runs.Run) -> Any:
    """Each slice is one row of a frame, so that the shuffle moves a few large values."""
    rows = [(part, pickle.dumps(flat, protocol=5)) for part, flat in plan.route(run)]
    return pd.DataFrame(rows, columns=["part", "slice"]).astype({"part": "int64", "slice": object})


def _settle(scale: Scale, sampled: bool, slices: Any) -> runs.Part | None:
    return runs.settle([pickle.loads(blob) for blob in slices["slice"]], scale, sampled)


def on_dask(
    batches: Sequence[Any], request: Request, part_rows: int, cluster: Scheduler
) -> tuple[Findings, list[Level]]:
    """`batches` are delayed frames. Only censuses, ledgers and results come to this process."""
    make = partial(runs.make_run, request=request, part_rows=part_rows)
    sorted_runs = cluster.persist(_task(partial(make, number=i), b) for i, b in enumerate(batches))
    tree = [_task(_census, run) for run in sorted_runs]
    while len(tree) > 1:
        groups = (tree[i : i + _FAN_IN] for i in range(0, len(tree), _FAN_IN))
        tree = [_task(partial(runs.merge, request), *group) for group in groups]
    (census,) = cluster.compute(tree)
    census.findings.verdict(request)

    plan = runs.Plan.of(census, request, part_rows)
    shared, count = dask.delayed(plan, name=f"plan-{uuid.uuid4()}", traverse=False), len(plan.lanes)
    with dask.config.set({"dataframe.convert-string": False}):  # the slices are bytes
        routed = [_task(_route, shared, run) for run in sorted_runs]
        frame = dd.from_delayed(routed, meta=_route(plan, runs.Run(census)))
        shuffled = frame.set_index("part", divisions=[*range(count + 1)]).to_delayed()
    sampled = request.weight is not None
    handles = cluster.persist(
        _task(partial(_settle, plan.scales[lane], sampled), slices)
        for lane, slices in zip(plan.lanes, shuffled, strict=True)
    )
    summaries = cluster.compute(_task(parts.summary, part) for part in handles)
    return census.findings, parts.levels(census, plan, handles, summaries, cluster.run_each)
