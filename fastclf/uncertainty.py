"""`intervals` and `compare` for a whole evaluation: what can be asked, and of which models."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import polars as pl

from fastclf.engine.ranking import Ranking
from fastclf.engine.types import Array
from fastclf.errors import InputError, check_choice, unknown
from fastclf.layout import Layout, Piece, nullable
from fastclf.measures import Measure
from fastclf.measures.lines import Lines

if TYPE_CHECKING:
    from fastclf.inference.study import Options

Clusters = Callable[[Any], Array] | None

_IN_PARTS = "This evaluation runs in parts (on disk or on Dask)"


class Ask(NamedTuple):
    measures: Sequence[Measure]
    level: float
    method: str
    resamples: int
    seed: int
    cluster: Any


def why_no_intervals(layout: Layout, measure: Measure, resampled: bool = False) -> str | None:
    if layout.findings.fractional:
        return (
            "Intervals need to know how many observations there are, and some counts are "
            "fractional. Evaluate the rows themselves, with weight=."
        )
    if (resampled or not measure.recipe.influence) and not isinstance(layout.levels[0][0], Ranking):
        return (
            f"{_IN_PARTS}, and the bootstrap for {measure.name!r} needs all rows in memory. "
            "Ask for roc_auc or gini by DeLong, or evaluate a sample that fits."
        )
    return None


def why_no_pairing(layout: Layout) -> str | None:
    if layout.request.classes:
        return "Classes cannot be compared: each has its own labels, so their rows do not pair."
    if layout.request.counts and len(layout.models) == 1:
        return (
            "Models cannot be paired from counts by one score, which do not say which rows they "
            "share. Evaluate the rows, or group by all the models' scores at once."
        )
    if len(layout.models) == 1:
        return "Pairing needs two or more models on the same rows. Pass several score columns."
    if not isinstance(layout.levels[0][0], Ranking):
        return (
            f"{_IN_PARTS}, and pairing models needs all rows in memory. "
            "Raise memory_limit, or compare on a sample that fits."
        )
    return None


def _prepare(layout: Layout, ask: Ask, clusters: Clusters) -> tuple["Options", Array | None]:
    from fastclf.inference.study import Options

    options = Options(ask.level, ask.method, ask.resamples, ask.seed, ask.cluster is not None)
    for measure in ask.measures:
        if reason := why_no_intervals(layout, measure, options.method_for(measure) == "bootstrap"):
            raise InputError(reason)
    return options, clusters(ask.cluster) if clusters and options.clustered else None


def intervals(layout: Layout, ask: Ask, clusters: Clusters) -> pl.DataFrame:
    from fastclf.inference import results, study

    prepared = _prepare(layout, ask, clusters)
    return layout.each(lambda r: results.intervals(study.Study(ask.measures, [r], *prepared)))


def compare(
    layout: Layout, ask: Ask, clusters: Clusters, baseline: str, adjust: str
) -> pl.DataFrame:
    from fastclf.inference import bounds, results, study

    check_choice("adjust", adjust, ["holm", "bh"])
    if reason := why_no_pairing(layout):
        raise InputError(reason)
    if baseline not in layout.models:
        raise unknown("baseline", baseline, layout.models)
    prepared, first = _prepare(layout, ask, clusters), layout.models.index(baseline)
    others = [model for model in range(len(layout.models)) if model != first]
    pieces = []
    for level, models in enumerate(layout.levels):
        paired = study.Study(ask.measures, [models[i] for i in (first, *others)], *prepared)
        for model, found in zip(others, results.comparisons(paired), strict=True):
            pieces += [
                Piece(level, model, Lines({"baseline": baseline, **f.columns})) for f in found
            ]
    frame = layout.frame(pieces)
    adjusted = bounds.adjust(frame["p_value"].to_numpy(), adjust)
    return frame.with_columns(nullable("p_adjusted", adjusted))
