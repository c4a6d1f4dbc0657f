"""From a source to sorted levels, on whichever back end suits the job."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import polars as pl

from fastclf.backends import disk, memory
from fastclf.backends.abilities import NO_NEEDS, Abilities, Needs
from fastclf.backends.levels import Level
from fastclf.engine import memory as room
from fastclf.engine.rows import MAX_ROWS
from fastclf.inference.joins import Joins
from fastclf.inputs import frames, key_values
from fastclf.inputs.clusters import Clusters
from fastclf.inputs.intake import Findings, intake
from fastclf.inputs.request import Request
from fastclf.inputs.sources import Source


class Placement(NamedTuple):
    """The user's say in where a job runs, and what will be asked of it."""

    memory_limit: int | None = None
    scheduler: Any = None
    needs: Needs = NO_NEEDS


class Sorted(NamedTuple):
    """A level for each of the request's groupings."""

    findings: Findings
    levels: Sequence[Level]
    abilities: Abilities
    joins: Joins = Joins()


def sort(source: Source, request: Request, placement: Placement) -> Sorted:
    found = _sort(source, request, placement)
    if not request.untyped:
        return found
    levels = [level._replace(keys=key_values.as_typed(level.keys)) for level in found.levels]
    return found._replace(levels=levels)


def _sort(source: Source, request: Request, placement: Placement) -> Sorted:
    if placement.scheduler is not None or frames.is_dask(source.data):
        return _on_dask(source, request, placement)
    if placement.memory_limit is None and not source.rereads:
        return _in_memory(source.data, source, request)
    limit = placement.memory_limit or room.available()
    held, rest = source.read(request, min(limit // disk.row_bytes(request), MAX_ROWS // 2))
    if rest is None:
        return _in_memory(pl.concat(held), source, request)
    disk.ABILITIES.require(placement.needs)
    return Sorted(*disk.spill(held, rest, request, limit), disk.ABILITIES)


def _in_memory(table: Any, source: Source, request: Request) -> Sorted:
    batch = intake(table, request)
    batch.findings.verdict(request)
    levels = memory.sort_batch(batch, request)
    reread: Any = levels[0].rankings if source.rereads else ()
    clusters = Clusters(source, request, batch.findings.rows, batch.origin, reread)
    return Sorted(batch.findings, levels, memory.ABILITIES, Joins(clusters))


def _on_dask(source: Source, request: Request, placement: Placement) -> Sorted:
    from fastclf.backends import dask

    dask.ABILITIES.require(placement.needs)
    client = dask.Scheduler(placement.scheduler)
    rows = disk.part_rows(request, placement.memory_limit or 10**9)
    if frames.is_dask(source.data):
        batches = dask.partitions_of(source.data, request)
    else:
        batches = dask.slices_of(source.plan(request), rows, client)
    return Sorted(*dask.on_dask(batches, request, rows, client), dask.ABILITIES)
