"""Results that look across segments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from fastclf.engine.jit import kernel
from fastclf.engine.ranking import Ranked
from fastclf.engine.types import FloatArray, IntArray
from fastclf.errors import InputError, check_choice, listing, unknown
from fastclf.inputs import segments
from fastclf.layout import Layout, Piece
from fastclf.measures import Measure, compute
from fastclf.measures.lines import Lines, Whole
from fastclf.measures.registry import divide

# What a positive, a negative and the segment itself add to the segment's weight in a mean.
_SHARES = {"rows": (1.0, 1.0, 0.0), "equal": (0.0, 0.0, 1.0), "positives": (1.0, 0.0, 0.0)}


def headline(layout: Layout) -> str:
    request = layout.request
    parts = [f"{layout.findings.used:,} rows", f"{request.model_column}: {listing(layout.models)}"]
    if request.by:
        parts.append(f"{layout.keys.height:,} segments by {listing(request.by)}")
    if request.weight is not None:
        parts.append(f"weighted by {request.weight!r}")
    return "Evaluation of " + "; ".join(parts)


def average(layout: Layout, measures: Sequence[Measure], weighted_by: str) -> pl.DataFrame:
    check_choice("weighted_by", weighted_by, list(_SHARES))
    request = layout.request

    def means(models: Sequence[Ranked], groups: IntArray, count: int) -> list[Lines]:
        """Over all the models' segments, in `count` groups."""
        sums = np.zeros((len(measures), 4, count))
        for ranked in models:
            values = compute([measure.recipe for measure in measures], ranked)
            for of_measure, column in zip(sums, values, strict=True):
                pos, neg = ranked.totals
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
        pieces = [
            Piece(level, 0, lines)
            for level, models in enumerate(layout.levels)
            for lines in means(models, np.arange(models[0].segments), models[0].segments)
        ]
        return layout.frame(pieces).drop(["class"] * request.adds_model_column)
    # Keys called "model" and "overall", as `counts` writes them, are not segments to average over.
    kept = tuple(key for key in request.by if key in ("model", "overall"))
    groups, keys = np.empty(0, np.int64), pl.DataFrame()
    if kept:
        groups, keys = segments.groups(layout.keys.select(kept))
    narrowed = replace(layout, request=replace(request, by=kept, overall=False), keys=keys)
    return narrowed.frame(
        Piece(0, model, lines)
        for model, ranked in enumerate(layout.levels[0])
        for lines in means([ranked], groups, max(keys.height, 1))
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


def references(layout: Layout, over: str, reference: Any) -> IntArray:
    """For each segment, the one with the same other keys and `over == reference`, or -1."""
    keys = layout.keys
    if not keys.width:
        raise InputError(f"stability compares the values of a key. Evaluate with by={over!r}.")
    if over not in keys.columns:
        raise unknown("key", over, keys.columns)
    matches = np.flatnonzero(segments.matching(keys[over], reference))
    if not len(matches):
        values = listing(keys[over].unique(maintain_order=True).head(11))
        raise InputError(f"reference={reference!r} is not a value of {over!r}, which has {values}.")
    groups = (
        segments.groups(keys.drop(over))[0] if keys.width > 1 else np.zeros(keys.height, np.int64)
    )
    of_group = np.full(groups.max() + 1, -1)
    of_group[groups[matches]] = matches
    return of_group[groups]
