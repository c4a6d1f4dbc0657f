"""The same steps as Dask tasks. Scheduling, shuffling, retrying and spilling are Dask's."""

import pickle
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import polars as pl

from fastclf.engine import threads
from fastclf.engine.keys import Scale
from fastclf.engine.reduction import Partial
from fastclf.errors import InputError, needs_extra
from fastclf.inputs.request import Request, check_columns
from fastclf.layout import Layout
from fastclf.scale import parts, runs

with needs_extra("dask", "Evaluating on Dask"):
    import dask
    import dask.dataframe as dd
    import distributed
    import pandas as pd

_FAN_IN = 8  # censuses merged by one task


def connect(scheduler: Any) -> Any:
    """A client for an address. Anything else is taken to be a client already."""
    if not isinstance(scheduler, str):
        return scheduler
    try:
        return distributed.Client(scheduler, set_as_default=False, timeout=10)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {scheduler!r}: {error}") from error


def partitions_of(frame: Any, request: Request) -> list[Any]:
    check_columns(request.columns, list(frame.columns))
    return list(frame[request.columns].to_delayed())


def slices_of(frame: pl.LazyFrame, rows: int, client: Any) -> list[Any]:
    """A file's rows as tasks that read them on the workers."""
    try:
        plan = dask.delayed(frame.serialize())
    except pl.exceptions.PolarsError as error:
        raise InputError("Workers can only read plain UTF-8 or columnar files by path.") from error
    (total,) = dask.compute(_task(_height, plan), scheduler=client)
    return [_task(_slice, plan, start, rows) for start in range(0, max(total, 1), rows)]


def _height(plan: bytes) -> int:
    return int(pl.LazyFrame.deserialize(plan).select(pl.len()).collect().item())


def _slice(plan: bytes, start: int, rows: int) -> pl.DataFrame:
    return pl.LazyFrame.deserialize(plan).slice(start, rows).collect()


def _task(function: Callable[..., Any], *arguments: Any) -> Any:
    name = getattr(function, "func", function).__name__.strip("_")
    call = dask.delayed(partial(_alone, function), name=f"fastclf-{name}-{uuid.uuid4().hex}")
    return call(*arguments)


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


def on_dask(batches: Sequence[Any], request: Request, part_rows: int, client: Any) -> Layout:
    """`batches` are delayed frames. Only censuses, ledgers and results come to this process."""
    make = partial(runs.make_run, request=request, part_rows=part_rows)
    sorted_runs = dask.persist(
        *(_task(partial(make, number=i), batch) for i, batch in enumerate(batches)),
        scheduler=client,
    )
    tree = [_task(_census, run) for run in sorted_runs]
    while len(tree) > 1:
        groups = (tree[i : i + _FAN_IN] for i in range(0, len(tree), _FAN_IN))
        tree = [_task(partial(runs.merge, request), *group) for group in groups]
    (census,) = dask.compute(*tree, scheduler=client)
    census.findings.verdict(request)

    plan = runs.Plan.of(census, request, part_rows)
    shared, count = dask.delayed(plan, traverse=False), len(plan.lanes)
    with dask.config.set({"dataframe.convert-string": False}):  # the slices are bytes
        routed = [_task(_route, shared, run) for run in sorted_runs]
        frame = dd.from_delayed(routed, meta=_route(plan, runs.Run(census)))
        shuffled = frame.set_index("part", divisions=[*range(count), count]).to_delayed()
    sampled = request.weight is not None
    tasks = (
        _task(partial(_settle, plan.scales[lane], sampled), slices)
        for lane, slices in zip(plan.lanes, shuffled, strict=True)
    )
    handles = dask.persist(*tasks, scheduler=client)
    summaries = dask.compute(*(_task(parts.summary, part) for part in handles), scheduler=client)

    def run_each(tasks: Sequence[parts.Task], handles: Sequence[Any]) -> list[list[Partial]]:
        return list(dask.compute(*map(_task, tasks, handles), scheduler=client))

    return parts.layout(census, plan, handles, summaries, run_each)
