"""Results that look across segments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from fastclf.engine.ranking import Ranked
from fastclf.engine.types import FloatArray, IntArray
from fastclf.errors import InputError, check_choice, listing, unknown
from fastclf.inputs import segments
from fastclf.layout import Layout, Piece
from fastclf.measures import Measure, compute
from fastclf.measures.lines import Lines
from fastclf.measures.registry import divide


def headline(layout: Layout) -> str:
    request = layout.request
    parts = [f"{layout.findings.used:,} rows", f"{request.model_column}: {listing(layout.models)}"]
    if request.by:
        parts.append(f"{layout.keys.height:,} segments by {listing(request.by)}")
    if request.weight is not None:
        parts.append(f"weighted by {request.weight!r}")
    return "Evaluation of " + "; ".join(parts)


def average(layout: Layout, measures: Sequence[Measure], weighted_by: str) -> pl.DataFrame:
    check_choice("weighted_by", weighted_by, ["rows", "equal", "positives"])
    request = layout.request

    def means(models: Sequence[Ranked], groups: IntArray) -> list[Lines]:
        """Over the models' segments end to end, in the given groups."""
        values = [compute([measure.recipe for measure in measures], ranked) for ranked in models]
        weights = np.concatenate([_weights(ranked, weighted_by) for ranked in models])
        by_measure = map(np.concatenate, zip(*values, strict=True))
        return [
            _mean(m.name, v, weights, groups) for m, v in zip(measures, by_measure, strict=True)
        ]

    if request.classes:
        pieces = [
            Piece(level, 0, lines)
            for level, models in enumerate(layout.levels)
            for lines in means(models, np.tile(np.arange(models[0].segments), len(models)))
        ]
        return layout.frame(pieces).drop(["class"] * request.adds_model_column)
    # A key called "model", as `counts` writes it, stands for the model and is not averaged over.
    kept = () if request.adds_model_column else ("model",)
    groups, keys = np.zeros(layout.levels[0][0].segments, np.int64), pl.DataFrame()
    if kept:
        groups, keys = segments.groups(layout.keys.select(kept))
    narrowed = replace(layout, request=replace(request, by=kept, overall=False), keys=keys)
    return narrowed.frame(
        Piece(0, model, lines)
        for model, ranked in enumerate(layout.levels[0])
        for lines in means([ranked], groups)
    )


def _weights(ranked: Ranked, weighted_by: str) -> FloatArray:
    if weighted_by == "equal":
        return np.ones(ranked.segments)
    positives, negatives = ranked.totals
    return positives if weighted_by == "positives" else positives + negatives


def _mean(name: str, values: FloatArray, weights: FloatArray, groups: IntArray) -> Lines:
    def total(terms: FloatArray) -> FloatArray:
        one_group = not groups[-1] and not groups.any()
        return terms.sum(keepdims=True) if one_group else np.bincount(groups, terms)

    undefined = np.isnan(values)
    weights = weights * ~undefined
    mean = divide(total(np.where(weights > 0, values, 0) * weights), total(weights))
    used, skipped = (total(mask * 1.0).astype(np.int64) for mask in (~undefined, undefined))
    return Lines(
        {"metric": name, "value": mean, "segments_used": used, "segments_skipped": skipped}
    )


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
