"""Means of a metric over segments, or over classes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from fastclf.engine.jit import kernel
from fastclf.engine.ranking import Ranking
from fastclf.engine.types import FloatArray, IntArray
from fastclf.errors import check_choice
from fastclf.inputs import segments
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

    if request.classes:
        sections = [
            Section(number, 0, lines)
            for number, level in enumerate(state.shown_levels)
            for lines in means(level.rankings, np.arange(level.segments), level.segments)
        ]
        return frames.assemble(state, sections).drop(["class"] * request.adds_model_column)
    # Keys called "model" and "overall", as `counts` writes them, are not segments to average over.
    kept = tuple(key for key in request.by if key in ("model", "overall"))
    groups, keys = np.empty(0, np.int64), pl.DataFrame()
    if kept:
        groups, keys = segments.groups(state.keys.select(kept))
    narrowed = replace(
        state,
        request=replace(request, by=kept, overall=False),
        levels=[state.levels[0]._replace(keys=keys)],
        pool=None,
    )
    return frames.assemble(
        narrowed,
        (
            Section(0, model, lines)
            for model, ranking in enumerate(state.levels[0].rankings)
            for lines in means([ranking], groups, max(keys.height, 1))
        ),
    )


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
