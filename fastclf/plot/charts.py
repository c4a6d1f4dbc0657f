"""One method for each chart. All numbers come from the evaluation's own tables."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from fastclf.engine.ranking import Ranking
from fastclf.errors import InputError
from fastclf.inputs.request import names
from fastclf.measures import METRICS, best, confusion, resolve
from fastclf.measures.lines import Lines, Scores
from fastclf.plot.panels import Panels
from fastclf.results import bins as binned
from fastclf.results import curves, frames, thresholds, uncertainty
from fastclf.results.metrics import metrics as metric_table
from fastclf.results.state import State

PANELS = 12
_UNIT = alt.Scale(domain=[0, 1])


def _shares(x: str, y: str, x_title: str, y_title: str) -> tuple[alt.X, alt.Y]:
    return alt.X(f"{x}:Q", title=x_title, scale=_UNIT), alt.Y(f"{y}:Q", title=y_title, scale=_UNIT)


def _guide(rates: pl.DataFrame, name: str, x: str, y: str, points: Sequence[Any]) -> pl.DataFrame:
    """A line in each panel, through points that may depend on the response rate."""
    lines = [rates.with_columns(guide=pl.lit(name), **{x: px, y: py}) for px, py in points]
    return pl.concat(lines, how="vertical_relaxed").drop("rate")


class Plot:
    """Charts with one colour a model and one panel a segment. Each has `.save("chart.png")`.

    Past `max_segments`, the largest segments are drawn, and the subtitle says so.
    """

    def __init__(self, state: State, tooltips: bool = True) -> None:
        self._state, self._tooltips = state, tooltips

    def _panels(self, most: int) -> Panels:
        return Panels(self._state, most, self._tooltips)

    def roc(self, *, max_segments: int = PANELS) -> Any:
        """True against false positive rate, with the diagonal."""
        panels = self._panels(max_segments)
        data = panels.table(
            lambda state: curves.curve(state, curves.ROC, panels.points(), origin=True)
        )
        xy = _shares("fpr", "tpr", "false positive rate", "true positive rate")
        diagonal = _guide(panels.rates(), "random", "fpr", "tpr", [(0, 0), (1, 1)])
        return panels.draw("ROC", data, _curve(panels, data, xy, "fpr", "tpr"), diagonal, xy)

    def pr(self, *, max_segments: int = PANELS) -> Any:
        """Precision against recall, with the response rate."""
        panels, fields = self._panels(max_segments), ("recall", "precision")
        data, xy = (
            panels.table(lambda state: curves.curve(state, curves.PR, panels.points())),
            _shares(*fields, *fields),
        )
        rate = _guide(panels.rates(), "random", *fields, [(0, "rate"), (1, "rate")])
        starts = data.unique(["order", "model"], keep="first").with_columns(pl.col("recall") * 0)
        data = pl.concat([starts, data])  # the first step's precision holds from no recall
        layers = _curve(panels, data, xy, *fields, interpolate="step-before")
        return panels.draw("Precision and recall", data, layers, rate, xy)

    def gains(self, *, max_segments: int = PANELS) -> Any:
        """Positives captured against rows selected, with the random and the perfect model."""
        panels = self._panels(max_segments)
        fields = "cumulative_fraction", "cumulative_capture_rate"
        rates = dict(zip(fields, ("selection_rate", "recall"), strict=True))
        data = panels.table(lambda state: curves.curve(state, rates, panels.points(), origin=True))
        xy = _shares(*fields, "share of rows selected", "share of positives captured")
        corners: dict[str, Any] = {
            "random": [(0, 0), (1, 1)],
            "perfect": [(0, 0), ("rate", 1), (1, 1)],
        }
        guides = [_guide(panels.rates(), name, *fields, at) for name, at in corners.items()]
        guide = pl.concat(guides, how="vertical_relaxed")
        return panels.draw("Cumulative gains", data, _curve(panels, data, xy, *fields), guide, xy)

    def lift(
        self, bins: int = 10, cumulative: bool | None = None, *, max_segments: int = PANELS
    ) -> Any:
        """Lift per bin, cumulative lift, or by default both; with the random and perfect model."""
        if cumulative is None:
            pair = (self.lift(bins, each, max_segments=max_segments) for each in (False, True))
            return alt.concat(*pair, columns=1 if self._state.request.by else 2)
        panels, field = self._panels(max_segments), "cumulative_lift" if cumulative else "lift"
        last = "min_score" if panels.state.request.higher_is_positive else "max_score"
        data = panels.table(lambda state: binned.lift(state, bins), threshold=last)
        rate, reach = pl.col("rate"), pl.col("cumulative_fraction")
        start = 0 if cumulative else reach.shift(fill_value=0).over("order", "model")
        perfect = (
            (pl.min_horizontal(reach, rate) - pl.min_horizontal(start, rate))
            / (reach - start)
            / rate
        )
        ideal = data.join(
            panels.rates(), ["segment", "order", "model"], maintain_order="left"
        ).filter(rate > 0)
        guides = [
            ideal.select("segment", "order", "model", "bin", guide=pl.lit(name), **{field: value})
            for name, value in (("random", pl.lit(1.0)), ("perfect", perfect))
        ]
        xy = (
            alt.X(
                "bin:Q",
                title="bin (1 is the top)",
                scale=alt.Scale(zero=False, nice=False),
                axis=alt.Axis(tickMinStep=1),
            ),
            alt.Y(f"{field}:Q", title=field.replace("_", " ")),
        )
        data = data.select("segment", "order", "model", "bin", "at", field, "response_rate")
        layers = _curve(panels, data, xy, "bin", field, "response_rate", point=True)
        return panels.draw(
            "Cumulative lift" if cumulative else "Lift per bin", data, layers, pl.concat(guides), xy
        )

    def ks(self, *, max_segments: int = PANELS) -> Any:
        """The share of each class selected, and the widest gap between the two."""
        panels = self._panels(max_segments)
        rates = {"selected": "selection_rate", "positives": "recall", "negatives": "fpr"}
        shares = panels.table(
            lambda state: curves.curve(state, rates, panels.points(), origin=True)
        )
        gaps = panels.table(lambda state: frames.each(state, partial(_widest_gap, rates)))
        gaps = gaps.with_columns(ks=(pl.col("positives") - pl.col("negatives")).abs())
        data = pl.concat([shares, gaps], how="diagonal")
        xy = _shares("selected", "share", "share of rows selected", "share of the class selected")
        folded = alt.Chart().transform_fold(["positives", "negatives"], ["of", "share"])
        lines = folded.encode(*xy, panels.colour(data))
        dashes = alt.StrokeDash("of:N", title=None, sort=["positives", "negatives"])
        gap = (
            alt.Chart().transform_filter("isValid(datum.ks)").mark_rule(strokeWidth=3, opacity=0.5)
        )
        gap = gap.encode(xy[0], panels.colour(data), y="negatives:Q", y2="positives:Q")
        tips = panels.hover(lines, "threshold", "positives", "negatives", "ks")
        return panels.draw(
            "Kolmogorov-Smirnov", data, [lines.mark_line().encode(dashes), gap, *tips]
        )

    def confusion(self, at: Any = 0.5, *, max_segments: int = PANELS) -> Any:
        """The confusion matrix at one point, in a panel for each model and segment."""
        if isinstance(at, list | tuple) or at is None:
            raise InputError("A confusion chart takes one point, such as at=0.5 or at='top=0.1'.")
        panels = self._panels(max_segments)
        data = panels.table(lambda state: thresholds.confusion(state, at))
        title = pl.col("model") + (pl.lit(": ") + pl.col("segment") if panels.keys else "")
        data = data.with_columns(segment=title, order=pl.int_range(pl.len()))
        panels.keys = [panels.legend, *panels.keys]
        data = data.unpivot(
            ["tp", "fp", "fn", "tn"], index=["segment", "order", "model", "at"], value_name="count"
        )
        cell, classes = pl.col("variable"), ["positive", "negative"]
        data = data.with_columns(
            actual=cell.replace_strict({"tp": 0, "fn": 0, "fp": 1, "tn": 1}).replace_strict(
                [0, 1], classes
            ),
            predicted=cell.str.ends_with("p").replace_strict([True, False], classes),
        ).with_columns(
            share=(pl.col("count") / pl.sum("count").over("order", "actual")).fill_nan(None)
        )
        base = alt.Chart().encode(
            alt.X("predicted:N", title="predicted", sort=classes, axis=alt.Axis(labelAngle=0)),
            alt.Y("actual:N", title="actual", sort=classes),
        )
        opacity = alt.Opacity(
            "share:Q", scale=alt.Scale(domain=[0, 1], range=[0.05, 0.6]), legend=None
        )
        tips = [
            alt.Tooltip("at:N", title="threshold"),
            "count:Q",
            alt.Tooltip("share:Q", format=".1%", title="of actual"),
        ]
        squares = base.mark_rect().encode(panels.colour(data), opacity, tooltip=tips)
        counts = base.mark_text(fontSize=14).encode(alt.Text("count:Q", format=",.12~g"))
        return panels.draw(f"Confusion matrix at {at}", data, [squares, counts])

    def thresholds(
        self,
        metrics: str | Sequence[str] = ("precision", "recall", "f1"),
        *,
        max_segments: int = PANELS,
    ) -> Any:
        """Confusion metrics against the threshold."""
        panels, shown = self._panels(max_segments), names(metrics, "metrics")
        fields = {f"m{i}": name for i, name in enumerate(shown)}
        data = panels.table(lambda state: curves.curve(state, fields, panels.points(len(shown))))
        data = data.unpivot(
            list(fields), index=["segment", "order", "model", "at"], variable_name="metric"
        )
        score = pl.col("at").replace({"true": "1", "false": "0"}).cast(pl.Float64)
        data = data.with_columns(pl.col("metric").replace(fields), score=score).filter(
            score.is_finite()
        )
        xy = (
            alt.X("score:Q", title="threshold", scale=alt.Scale(zero=False)),
            alt.Y("value:Q", title=None),
        )
        fewest = min(data.group_by("order", "model", "metric").len()["len"], default=0)
        line, *tips = _curve(panels, data, xy, "value", point=fewest < 10)
        dashes = alt.StrokeDash("metric:N", title=None, sort=list(shown))
        return panels.draw("Metrics by threshold", data, [line.encode(dashes), *tips])

    def calibration(
        self, bins: int = 10, strategy: str = "equal_weight", *, max_segments: int = PANELS
    ) -> Any:
        """Each bin's response rate against its mean score, with the diagonal."""
        panels, fields = self._panels(max_segments), ("mean_score", "response_rate")
        data = panels.table(lambda state: binned.calibration(state, bins, strategy))
        top = float(np.nanmax(data.select(fields).to_numpy()))
        xy = (
            alt.X("mean_score:Q", title="mean score"),
            alt.Y("response_rate:Q", title="response rate"),
        )
        diagonal = _guide(panels.rates(), "perfect", *fields, [(0, 0), (top, top)])
        line = alt.Chart().encode(*xy, panels.colour(data))
        layers = [line.mark_line(point=True), *panels.hover(line, "bin", "n", *fields)]
        return panels.draw("Calibration", data, layers, diagonal, xy)

    def segments(self, metric: str = "roc_auc", *, max_segments: int = 30, **options: Any) -> Any:
        """One metric in each segment, with intervals. `options` go to `intervals`."""
        panels = self._panels(max_segments)
        if options.get("cluster") is not None:  # clusters are matched to all the rows
            raise InputError("A segments chart cannot take clusters. Draw intervals() itself.")
        if uncertainty.why_no_intervals(panels.state, resolve(metric)):
            panels.notes.append("Intervals are not available for this evaluation")
            data = panels.table(
                lambda state: metric_table(state, [metric]).rename({metric: "estimate"})
            )
            data = data.with_columns(lower=None, upper=None)
        else:
            panels.notes.append(f"Bars are {options.get('level', 0.95):.0%} intervals")
            data = panels.table(
                lambda state: uncertainty.intervals(
                    state, uncertainty.Ask(state.measures([metric]), **options)
                )
            )
        data = data.select("segment", "order", "model", "estimate", "lower", "upper")
        order = data["segment"].unique(maintain_order=True).to_list()
        axis = alt.Axis(title=", ".join(panels.keys) or None, labelLimit=400)
        base = alt.Chart(data).encode(
            alt.Y("segment:N", scale=alt.Scale(domain=order), axis=axis),
            alt.YOffset(
                "model:N",
                scale=alt.Scale(domain=data["model"].unique(maintain_order=True).to_list()),
            ),
            panels.colour(data),
            tooltip=["segment:N", "model:N", "estimate:Q", "lower:Q", "upper:Q"],
        )
        dots = base.mark_circle(opacity=1, size=40).encode(
            alt.X("estimate:Q", title=metric, scale=alt.Scale(zero=False))
        )
        chart = dots + base.mark_rule().encode(alt.X("lower:Q", title=metric), x2="upper:Q")
        title = alt.Title(f"{metric} by segment", subtitle=panels.notes, anchor="start")
        return chart.properties(
            title=title, width=420, height=len(order) * (8 * data["model"].n_unique() + 8)
        )


def _curve(
    panels: Panels, data: pl.DataFrame, xy: Sequence[Any], *tips: str, **mark: Any
) -> list[alt.Chart]:
    base = alt.Chart().encode(*xy, panels.colour(data))
    return [base.mark_line(**mark), *panels.hover(base, "threshold", *tips)]


def _widest_gap(rates: dict[str, str], ranking: Ranking) -> Lines:
    """The exact KS point, which a thinned curve may not have."""
    chosen, _ = best.best_threshold(best.Best(lambda c: np.abs(confusion.youden(c))), ranking)
    values = {
        field: best.apply(METRICS[name].define, chosen.confusion) for field, name in rates.items()
    }
    return Lines({"threshold": Scores(ranking.scale.decode(chosen.key), chosen.real), **values})
