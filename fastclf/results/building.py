"""From a source to the sorted state: have a back end sort it, and give each level its role."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import polars as pl

from fastclf.backends import driver
from fastclf.backends.levels import Level, parents
from fastclf.engine.groups import Groups
from fastclf.engine.types import Array
from fastclf.inputs import segments, slicing
from fastclf.inputs.request import GROUP, Request
from fastclf.inputs.sources import Source
from fastclf.results.state import State


def build(source: Source, request: Request, placement: driver.Placement) -> State:
    request = source.prepare(request)
    findings, found, abilities, joins = driver.sort(source, request, placement)

    # Levels come as `request.groupings` lists them. With classes, verdicts follow the models.
    shown, models = (len(request.slices) or 1) + request.has_pool, len(request.score_names)
    verdicts = [level.rankings[models] for level in found[:shown] if request.classes]
    levels = [Level(keys, rankings[:models]) for keys, rankings in found]
    levels, by_group = levels[:shown], levels[shown:]
    for level, finer in zip(levels, by_group, strict=False):
        _give_groups(level, finer, request.untyped)
    pool = levels.pop() if request.has_pool else None
    if pool:
        _give_pool(levels, pool)
    return State(
        request,
        findings,
        _named(levels, request),
        pool,
        abilities,
        joins,
        origin=source.name,
        files=source.files,
        memory_limit=placement.memory_limit,
        verdicts=verdicts,
        slice_values=[level.keys for level in levels],
    )


def _named(levels: Sequence[Level], request: Request) -> Sequence[Level]:
    if not request.slices:
        return levels
    pairs = zip(levels, request.slices, strict=True)
    return [Level(slicing.named(keys, request, own), rankings) for (keys, rankings), own in pairs]


def _give_pool(levels: Sequence[Level], pool: Level) -> None:
    for level in levels:
        for ranking, pooled in zip(level.rankings, pool.rankings, strict=True):
            ranking.parent = pooled


def _give_groups(level: Level, finer: Level, untyped: bool) -> None:
    into = parents(finer.keys, level.keys.columns, untyped)[0]
    ids = partial(_group_ids, finer.keys[GROUP])
    for ranking, groups in zip(level.rankings, finer.rankings, strict=True):
        ranking.groups = Groups(groups, into, level.segments, ids)


def _group_ids(names: pl.Series) -> Array:
    codes = segments.encode(names.to_frame(), ordered=False)
    return codes.values.astype(np.int64) - codes.low
