"""What a report is about: the rows, the metrics, and as many models as a page has room for."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from fastclf.engine.types import FloatArray
from fastclf.errors import InputError, unknown
from fastclf.measures import Measure
from fastclf.plot import Plot, words
from fastclf.plot.canvas import COLOURS
from fastclf.report.axis import Axis
from fastclf.report.parts import Cell, Row, listing
from fastclf.results.estimates import estimates
from fastclf.results.state import State

ALPHA = 0.05
THIN = 30  # a segment with fewer of either class is thin
CHART = (260, 230)  # pixels: with its axes, as wide as a small phone
_POINTS = 400  # in one chart


class Subject:
    """`state` and `pooled` have every model. `shown` has those that get charts and detail."""

    def __init__(
        self, state: State, metrics: Sequence[str], baseline: str | None, axis: Axis | None
    ) -> None:
        if baseline is not None and baseline not in state.models:
            raise unknown("baseline", baseline, map(str, state.models))
        if axis is None and not state.request.labelled:
            raise InputError(
                "A report needs labels, or a key to measure drift over, such as a month. "
                "Pass label= or by=."
            )
        self.baseline = state.models[0] if baseline is None else baseline
        self.axis, self.kind = axis, "slice" if state.request.slices else "segment"
        self.request, self.noun = state.request, state.request.model_column
        self.measures = state.measures(metrics) if metrics or state.request.labelled else []
        self.state, self.pooled = state, state.pooled()
        self.positives, self.negatives = self.pooled.sizes()[:, :, 0].T
        self.ranked = bool(np.minimum(self.positives, self.negatives).any())
        chosen = self.foremost(len(COLOURS))
        self.shown = state.of_models(chosen)
        self.shown_pooled = self.pooled.of_models(chosen)

    @property
    def lead(self) -> Measure:
        """The metric by which models and segments are judged."""
        return self.measures[0]

    @cached_property
    def pooled_values(self) -> FloatArray:
        """The lead metric of each model shown."""
        return self.shown_pooled.values(self.lead)[:, 0]

    @cached_property
    def headline(self) -> dict[tuple[Any, str], Row]:
        """The estimate on all rows, by model and metric. The AUC is there even if not asked for."""
        asked = self.pooled.measures([*(m.name for m in self.measures), "roc_auc"])
        rows = estimates(self.pooled, asked).rows(named=True)
        return {(self.model_of(row), row["metric"]): row for row in rows}

    @cached_property
    def backwards(self) -> list[Any]:
        """The models whose AUC is surely under 0.5. With no interval, that takes enough rows."""
        enough, found = np.minimum(self.positives, self.negatives) >= THIN, []
        for model, is_enough in zip(self.state.models, enough, strict=True):
            auc = self.headline[model, "roc_auc"]
            most = auc["estimate"] if auc["upper"] is None and is_enough else auc["upper"]
            if most is not None and most < 0.5:
                found.append(model)
        return found

    def foremost(self, most: int) -> list[int]:
        """The numbers of the baseline and the best models, or of the most frequent classes."""
        models = self.state.models
        if len(models) <= most:
            return list(range(len(models)))
        claim = self.positives.copy()
        if not self.request.classes:
            if self.measures:
                claim = self.lead.metric.merit(self.pooled.values(self.lead)[:, 0])
            claim[models.index(self.baseline)] = np.inf
        return sorted((-claim).argsort(kind="stable")[:most].tolist())

    def selection(self, most: int) -> str:
        """Says what `foremost` leaves out, if anything."""
        if (total := len(self.state.models)) <= most:
            return ""
        if self.request.classes:
            return f"the {most} most frequent of {total:,} classes"
        return f"{most} of {total:,} models: the baseline and the best others"

    @cached_property
    def pooling(self) -> str:
        """The rows behind the figures that are not by segment."""
        by = list(self.request.by)
        if by and (segments := self.state.levels[0].keys.select(by).n_unique()) > 1:
            return f"all rows, pooled over {segments:,} segments by {listing(by, 10)}"
        return "all rows"

    @property
    def weighted(self) -> bool:
        return not self.state.whole

    def name(self, model: Any) -> str:
        return "class " * bool(self.request.classes) + words.value(model)

    def whose(self, *models: Any, link: str = "of") -> str:
        """Such as " of champion". A lone model goes without saying."""
        return f" {link} {listing([*map(self.name, models)])}" if len(self.state.models) > 1 else ""

    def cases(self, named: Iterable[tuple[Any, str]]) -> str:
        """Segments with their models, as in "May and June for champion; May for challenger"."""
        of: dict[Any, list[str]] = {}
        for model, name in named:
            of.setdefault(model, []).append(name)
        return "; ".join(listing(of[model]) + self.whose(model, link="for") for model in of)

    def label(self, model: Any) -> Cell:
        colours = dict(zip(self.shown.models, COLOURS, strict=False))
        return Cell(words.value(model), colour=colours.get(model, ""))

    def model_of(self, row: Row) -> Any:
        """With one score column, a column named `model` may be a key of the user's."""
        return row[self.noun] if len(self.state.models) > 1 else self.state.models[0]

    def by_model(self, frame: pl.DataFrame) -> dict[Any, list[Row]]:
        found: dict[Any, list[Row]] = {}
        for row in frame.rows(named=True):
            found.setdefault(self.model_of(row), []).append(row)
        return found


def plot(state: State) -> Plot:
    return Plot(state, _POINTS)


def verdict(row: Row, measure: Measure) -> Cell:
    """A tested difference in words, since its sign alone does not say which side is ahead."""
    if row["p_adjusted"] is None or row["p_adjusted"] >= ALPHA:
        return Cell("unclear")
    if measure.metric.ideal is not None:
        return Cell("higher" if row["difference"] > 0 else "lower")
    if measure.metric.merit(row["difference"]) > 0:
        return Cell("better", tone="good")
    return Cell("worse", tone="bad")
