"""Where an evaluation runs: in memory, through the disk, or on Dask."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import polars as pl

from fastclf import memory
from fastclf.engine.rows import MAX_ROWS
from fastclf.errors import InputError
from fastclf.evaluation import Evaluation
from fastclf.files import Dataset
from fastclf.inputs import frames, labels, segments
from fastclf.inputs.clusters import Clusters
from fastclf.inputs.columns import as_series
from fastclf.inputs.intake import intake
from fastclf.inputs.request import Request, check_columns
from fastclf.inputs.sorting import sort_batch
from fastclf.layout import Layout
from fastclf.scale import spill

Fetch = Callable[[str], Any]

NEEDS_ALL_ROWS: ContextVar[str | None] = ContextVar("needs_all_rows", default=None)
"""What a caller is going to ask that cannot run in parts, so that it is refused before the work."""


class Options(NamedTuple):
    memory_limit: str | int | None
    scheduler: Any
    encoding: str | None
    sheet: str | None

    @property
    def limit(self) -> int | None:
        return None if self.memory_limit is None else memory.parse_size(self.memory_limit)


def load(data: Any, request: Request, options: Options) -> Evaluation:
    if isinstance(data, str | os.PathLike):
        return _from_files(
            Dataset(os.fspath(data), options.encoding, options.sheet), request, options
        )
    origin = f"{type(data).__module__.partition('.')[0]} {type(data).__name__}"
    if frames.is_dask(data):
        return _on_dask(data, request, options, origin)
    if not isinstance(data, pl.LazyFrame):
        table = frames.as_table(data)
        check_columns(request.columns, list(table.columns))
        _check_counts(table, list(table.columns), request)
        if options.limit is None and options.scheduler is None:
            return in_memory(table, request, origin, lambda _: table)
        frame = pl.LazyFrame([as_series(table[name], name) for name in request.columns])
        return _from_lazy(frame, request, options, origin, lambda _: table)
    _check_counts(data, data.collect_schema().names(), request)

    def fetch(name: str) -> pl.DataFrame:
        return frames.select(data, [*dict.fromkeys([*request.columns, name])]).collect()

    return _from_lazy(frames.select(data, request.columns), request, options, origin, fetch)


def in_memory(
    table: Any, request: Request, origin: str, fetch: Fetch | None = None, rereads: bool = False
) -> Evaluation:
    batch = intake(table, request)
    batch.findings.verdict(request)
    keys, levels = sort_batch(batch, request)
    keys = segments.as_typed(keys) if request.typed else keys
    clusters = Clusters(fetch, request, batch.findings.rows, batch.origin, levels[0] * rereads)
    return Evaluation(Layout(request, batch.findings, keys, levels), origin, clusters)


def _from_files(dataset: Dataset, request: Request, options: Options) -> Evaluation:
    request = replace(request, typed=dataset.typed)
    markers = [name for name in _unlisted_markers(request) if dataset.has(name, request.columns)]
    if markers:
        dataset.read([*request.columns, *markers], [], lambda f: _check_counts(f, markers, request))

    def evaluate(frame: pl.LazyFrame) -> Evaluation:
        matched = labels.match_dtype(request, frame.collect_schema())

        def fetch(name: str) -> pl.DataFrame:
            texts = list(dict.fromkeys([*request.columns, name]))
            return dataset.read(texts, request.numbers, pl.LazyFrame.collect)

        evaluation = _from_lazy(frame, matched, options, dataset.name, fetch)
        evaluation._files = dataset.files
        return evaluation

    label = None if request.label in (*request.by, *request.numbers) else request.label
    return dataset.read(request.columns, request.numbers, evaluate, label)


def _from_lazy(
    frame: pl.LazyFrame, request: Request, options: Options, origin: str, fetch: Fetch
) -> Evaluation:
    if options.scheduler is not None:
        return _on_dask(frame, request, options, origin)
    limit = options.limit or memory.available()
    batches = iter(frame.collect_batches())
    held, is_all = spill.buffer(batches, min(limit // spill.row_bytes(request), MAX_ROWS // 2))
    if is_all:
        table = pl.concat(held) if held else frame.clear().collect()
        return in_memory(table, request, origin, fetch, rereads=True)
    _check_can_split()
    return Evaluation(spill.spill(held, batches, request, limit), origin, None, options.limit)


def _on_dask(data: Any, request: Request, options: Options, origin: str) -> Evaluation:
    from fastclf.scale import cluster

    _check_can_split()
    client = cluster.Cluster(options.scheduler)
    rows = spill.part_rows(request, options.limit or 10**9)
    if frames.is_dask(data):
        _check_counts(data, list(data.columns), request)
        batches = cluster.partitions_of(data, request)
    else:
        batches = cluster.slices_of(data, rows, client)
    return Evaluation(cluster.on_dask(batches, request, rows, client), origin, None, options.limit)


def _check_can_split() -> None:
    if use := NEEDS_ALL_ROWS.get():
        raise InputError(
            f"This job would run in parts (on disk or on Dask), but {use} needs all rows in "
            "memory. Raise memory_limit, or use a sample that fits."
        )


def _unlisted_markers(request: Request) -> list[str]:
    """The columns by which `counts()` tells apart rows that must never be added together."""
    markers = ("model", "class", "overall") if request.counts else ()
    return [name for name in markers if name not in request.by]


def _check_counts(data: Any, columns: list[str], request: Request) -> None:
    for name in _unlisted_markers(request):
        if name not in columns:
            continue
        if isinstance(data, pl.LazyFrame):
            values = data.select(pl.col(name).unique()).collect()[name]
        else:
            values = data[name].unique()
        if len(values) > 1:
            raise InputError(
                f"The counts have {len(values):,} values of {name!r}, which would be added "
                f"together. Add {name!r} to by, filter to one value, or drop the column."
            )
