"""Means of a metric over segments, or over classes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from fastclf.backends.levels import Level
from fastclf.engine.jit import kernel
from fastclf.engine.ranking import Ranking
from fastclf.engine.types import FloatArray, IntArray
from fastclf.errors import check_choice
from fastclf.inputs import segments
from fastclf.inputs.request import MARKERS
from fastclf.measures import Measure, compute
from fastclf.measures.lines import Lines, Whole
from fastclf.measures.registry import divide
from fastclf.results import frames
from fastclf.results.frames import Section
from fastclf.results.state import State

# What a positive, a negative and the segment itself add to the segment's weight in a mean.
_SHARES = {"rows": (1.0, 1.0, 0.0), "equal": (0.0, 0.0, 1.0), "positives": (1.0, 0.0, 0.0)}


def average(state: State, measures: Sequence[Measure], weighted_by: str) -> pl.DataFrame:
    check_choice("weighted_by", weighted_by, list(_SHARES))
    request = state.request

    def means(models: Sequence[Ranking], groups: IntArray, count: int) -> list[Lines]:
        """Over all the models' segments, in `count` groups."""
        sums = np.zeros((len(measures), 4, count))
        for ranking in models:
            values = compute([measure.recipe for measure in measures], ranking)
            for of_measure, column in zip(sums, values, strict=True):
                pos, neg = ranking.totals
                _add_up(column, pos, neg, *_SHARES[weighted_by], groups, of_measure)
        return [
            Lines(
                {
                    "metric": m.name,
                    "value": divide(total, weight),
                    "segments_used": Whole(used),
                    "segments_skipped": Whole(skipped),
                }
            )
            for m, (total, weight, used, skipped) in zip(measures, sums, strict=True)
        ]

    # Classes are averaged within each segment; otherwise segments are, within any marker keys.
    by_class = bool(request.classes) or ("class" in request.by and bool(request.counts))
    if by_class:
        kept = [name for name in state.key_names if name != "class"]
    else:
        kept = [name for name in request.by if name in MARKERS] + ["slice"] * bool(request.slices)
    levels, sections = [], []
    for number, (keys, rankings) in enumerate(state.shown_levels if by_class else state.levels):
        groups = np.empty(0, np.int64)
        if kept and keys.width:
            groups, keys = _distinct(keys, kept)
        levels.append(Level(keys if kept else pl.DataFrame(), rankings))
        for model, some in enumerate([rankings] if request.classes else ([r] for r in rankings)):
            found = means(some, groups, max(levels[-1].keys.height, 1))
            sections += [Section(number, model, lines) for lines in found]
    pool = levels.pop() if by_class and state.pool else None
    narrowed = replace(
        request,
        by_keys=tuple(key for key in request.by_keys if key.name in kept),
        slices=request.slices if "value" in kept else (),
        overall=request.overall and by_class,
    )
    frame = frames.assemble(replace(state, request=narrowed, levels=levels, pool=pool), sections)
    if by_class and narrowed.adds_model_column:
        return frame.drop(narrowed.model_column)
    return frame


def _distinct(keys: pl.DataFrame, names: list[str]) -> tuple[IntArray, pl.DataFrame]:
    """Number the distinct values of some keys. All the keys together are distinct already."""
    if len(names) == keys.width:
        return np.arange(keys.height), keys
    return segments.groups(keys[names])


@kernel
def _add_up(
    values: FloatArray,
    positives: FloatArray,
    negatives: FloatArray,
    a_positive: float,
    a_negative: float,
    a_segment: float,
    groups: IntArray,
    sums: FloatArray,
) -> None:
    """Add to each group's weighted total, weight, and numbers of segments used and skipped."""
    for s in range(len(values)):
        defined, group = values[s] == values[s], groups[s] if len(groups) else 0
        weight = (a_positive * positives[s] + a_negative * negatives[s] + a_segment) * defined
        sums[0, group] += (values[s] if weight else 0.0) * weight
        sums[1, group] += weight
        sums[2, group] += defined
        sums[3, group] += not defined
