"""Means of a metric over segments, or over classes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from fastclf.backends.levels import Level, parents
from fastclf.engine.ranking import Ranking
from fastclf.engine.types import Array, FloatArray, IntArray
from fastclf.errors import check_choice
from fastclf.inputs.request import MARKERS
from fastclf.measures import Measure, compute
from fastclf.measures.lines import Lines, Whole
from fastclf.measures.means import mean
from fastclf.results import frames
from fastclf.results.frames import Placed
from fastclf.results.state import State

_WEIGHTS: dict[str, Callable[[FloatArray, FloatArray], FloatArray]] = {
    "rows": np.add,
    "equal": lambda positives, _: np.ones(len(positives)),
    "positives": lambda positives, _: positives,
}


def average(state: State, measures: Sequence[Measure], weighted_by: str) -> pl.DataFrame:
    """Classes are averaged within each segment; otherwise segments are, within each slicing.

    Keys that `counts` writes to tell models and pooled rows apart are never averaged over.
    """
    check_choice("weighted_by", weighted_by, list(_WEIGHTS))
    request = state.request
    by_class = bool(request.classes) or ("class" in request.by and bool(request.counts))
    if by_class:
        kept = [name for name in state.key_names if name != "class"]
    else:
        kept = [name for name in request.by if name in MARKERS and name != "class"]
        kept += ["slice"] * bool(request.slices)
    levels, sections = [], []
    for number, level in enumerate(state.shown_levels if by_class else state.levels):
        targets, keys = parents(level.keys, kept, untyped=False)
        levels.append(Level(keys, level.rankings))
        sets = [level.rankings] if request.classes else [[ranking] for ranking in level.rankings]
        for model, rankings in enumerate(sets):
            found = _means(measures, rankings, weighted_by, targets)
            sections += [Placed(number, None if by_class else model, lines) for lines in found]
    pool = levels.pop() if by_class and state.pool else None
    narrowed = replace(
        request,
        by_keys=tuple(key for key in request.by_keys if key.name in kept),
        slices=request.slices if by_class else (),
        overall=request.overall and by_class,
    )
    return frames.assemble(replace(state, request=narrowed, levels=levels, pool=pool), sections)


def _means(
    measures: Sequence[Measure], rankings: Sequence[Ranking], weighted_by: str, targets: IntArray
) -> Iterator[Lines]:
    values = _joined([compute([measure.recipe for measure in measures], r) for r in rankings])
    weights = _joined([_WEIGHTS[weighted_by](*ranking.totals) for ranking in rankings])
    targets = _joined([targets] * len(rankings))
    for measure, column in zip(measures, values, strict=True):
        value, _, used, skipped = mean(column, weights, targets, int(targets.max()) + 1)
        counts = {"segments_used": Whole(used), "segments_skipped": Whole(skipped)}
        yield Lines({"metric": measure.name, "value": value, **counts})


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.hstack(arrays)
