"""The numbers and charts in a report. What cannot be shown is replaced by the reason."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fastclf.engine.table import Confusion
from fastclf.errors import unknown
from fastclf.output import text
from fastclf.plot import Plot
from fastclf.results import bins, curves, uncertainty
from fastclf.results.metrics import metrics as metric_table
from fastclf.results.state import State

THIN = 30  # a segment with fewer of either class is thin
LISTED = 10
SLIDER_STEPS = 200
_DRAWS = 400_000_000  # rows x resamples that one section may spend
_FEWEST, _MOST = 20, 1000  # resamples; Student's t keeps the coverage when there are few


def _resamples(rows: int) -> int:
    return min(max(_DRAWS // rows, _FEWEST), _MOST)


class Content:
    def __init__(self, state: State, metrics: Sequence[str], baseline: str | None) -> None:
        self.state, self.request = state, state.request
        if baseline is not None and baseline not in self.state.models:
            raise unknown("baseline", baseline, map(str, self.state.models))
        self.baseline = self.state.models[0] if baseline is None else baseline
        self.measures = state.measures(metrics)
        self.lead = self.measures[0]  # by which segments are ranked
        self.pooled = state.pooled()
        self.segmented = state.segmented()
        self.origin = state.origin
        self.model = self.request.model_column
        self.resamples = _resamples(sum(ranking.rows for ranking in self.pooled.levels[0].rankings))
        self.refusals = {m.name: uncertainty.why_no_intervals(self.state, m) for m in self.measures}

    @cached_property
    def headline(self) -> list[dict[str, Any]]:
        """For each model, its `metrics` row and the `intervals` that there are, by metric."""
        rows = metric_table(self.pooled, list(self.refusals)).rows(named=True)
        able = [name for name, reason in self.refusals.items() if not reason]
        found = (
            uncertainty.intervals(self.pooled, self._ask(able, self.resamples)).rows(named=True)
            if able
            else []
        )
        return [
            {
                "row": row,
                "intervals": {i["metric"]: i for i in found if i[self.model] == row[self.model]},
            }
            for row in rows
        ]

    @property
    def no_intervals(self) -> str | None:
        return next(filter(None, self.refusals.values()), None)

    @property
    def no_comparison(self) -> str | None:
        return uncertainty.why_no_pairing(self.state) or self.no_intervals

    @cached_property
    def comparison(self) -> pl.DataFrame:
        """On very large data, only for the lead metric and those that need no resampling."""
        quick = self.resamples >= 5 * _FEWEST
        names = [m.name for m in self.measures if quick or m.recipe.influence or m is self.lead]
        found = uncertainty.compare(self.pooled, self._ask(names, self.resamples), self.baseline)
        return found.drop("std_error", "undefined_resamples")

    @property
    def charts(self) -> list[Any]:
        plot = Plot(self.pooled, tooltips=False)
        charts = [plot.roc(), plot.pr(), plot.gains(), plot.ks()]
        charts += [plot.lift(cumulative=False), plot.lift(cumulative=True), plot.thresholds()]
        probabilities = not self.state.findings.improbable and self.request.higher_is_positive
        return [*charts, plot.calibration()] if probabilities else charts

    @property
    def deciles(self) -> list[tuple[Any, pl.DataFrame]]:
        table = bins.lift(self.pooled).drop("cumulative_fraction", "cumulative_response_rate")
        table = table.with_columns(
            pl.col("min_score", "max_score").cast(pl.Float64).round_sig_figs(5)
        )
        parts = table.partition_by(self.model, as_dict=True, include_key=False)
        return [(model, part) for (model,), part in parts.items()]

    @cached_property
    def slider(self) -> list[dict[str, Any]]:
        """For each model, real thresholds from lenient to strict, and the one with the best F1."""
        rates = "precision", "recall", "f1", "selection_rate"
        table = curves.every_threshold(self.pooled, rates, SLIDER_STEPS, origin=True).reverse()
        return [
            {
                "model": str(model),
                "steps": part.select(
                    pl.col("threshold").cast(pl.String), *Confusion._fields
                ).rows(),
                "rates": [
                    ", ".join(f"{name} {text.cell(value)}" for name, value in row.items())
                    for row in part.select(rates).iter_rows(named=True)
                ],
                "start": part["f1"].arg_max() or 0,
            }
            for (model,), part in reversed(table.partition_by(self.model, as_dict=True).items())
        ]

    @cached_property
    def _smaller_class(self) -> Any:
        return np.min(self.state.sizes(), axis=(0, 1))

    @property
    def thin_count(self) -> int:
        return int(np.count_nonzero(self._smaller_class < THIN))

    @property
    def thin(self) -> pl.DataFrame:
        order = self._smaller_class.argsort(kind="stable")[: min(LISTED, self.thin_count)]
        return metric_table(self._only(order), [self.lead.name])

    @cached_property
    def weakest(self) -> State | None:
        """The segments, thin ones aside, in which some model does worst."""
        values = self.state.values(self.lead)
        worst = np.fmin.reduce(values if self.lead.metric.higher_is_better else -values)
        judged = np.flatnonzero((self._smaller_class >= THIN) & ~np.isnan(worst))
        return (
            self._only(judged[worst[judged].argsort(kind="stable")[:LISTED]])
            if len(judged)
            else None
        )

    @property
    def weakest_table(self) -> pl.DataFrame:
        assert self.weakest is not None
        name = self.lead.name
        table = metric_table(self.weakest, [name])
        if not self.refusals[name]:
            found = uncertainty.intervals(self.weakest, self._ask([name], self._weakest_resamples))
            table = table.with_columns(found["lower"], found["upper"])
        return table.sort(
            table[name],
            descending=not self.lead.metric.higher_is_better,
            nulls_last=True,
            maintain_order=True,
        )

    @property
    def weakest_chart(self) -> Any:
        assert self.weakest is not None
        return Plot(self.weakest).segments(self.lead.name, resamples=self._weakest_resamples)

    @property
    def _weakest_resamples(self) -> int:
        assert self.weakest is not None
        return _resamples(4 * sum(ranking.rows for ranking in self.weakest.levels[0].rankings))

    def _only(self, segments: Any) -> State:
        return self.segmented.only(np.sort(segments))

    def _ask(self, names: Sequence[str], resamples: int) -> uncertainty.Ask:
        return uncertainty.Ask(self.state.measures(names), resamples=resamples)

    @property
    def settings(self) -> dict[str, str]:
        request, findings = self.request, self.state.findings
        positive = "1 or true" if request.pos_label is None else str(request.pos_label)
        found = {
            "Data": Path(self.origin).name or self.origin,  # the folder is nobody else's business
            "Rows read": f"{findings.rows:,}",
            "Rows dropped as missing": f"{findings.dropped:,}",
            "Rows of no weight": f"{findings.rows - findings.dropped - findings.used:,}",
            "Label": request.label or " and ".join(request.counts) + " (counts)",
            "Positive": ", ".join(map(str, request.classes)) or positive,
            "Scores": ", ".join(request.scores),
            "Selected": f"score {'≥' if request.higher_is_positive else '≤'} threshold",
            "Weight": request.weight,
            "Segments": request.by and f"{self.state.keys.height:,}, by {', '.join(request.by)}",
            "Intervals": f"95%; a bootstrap takes {self.resamples:,} resamples, with seed 0",
        }
        return {name: value for name, value in found.items() if value}
