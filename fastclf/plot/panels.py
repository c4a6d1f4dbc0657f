"""Which segments a chart shows, and the parts that all charts share."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from fastclf.errors import InputError
from fastclf.output import text
from fastclf.results import bins
from fastclf.results.state import State

ROWS = 4800  # Altair refuses a frame of over 5,000 rows
MOST_POINTS = 250
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]  # Okabe and Ito's
_DASHES = {"random": [2, 3], "perfect": [7, 3]}


class Panels:
    """The largest `most` segments, with results as plain `segment` and `model` text columns.

    Vega-Lite reads meaning into field names, so no user's column name is ever used as one.
    """

    state: State
    keys: list[str]
    legend: str
    tooltips: bool

    def __init__(self, state: State, most: int, tooltips: bool) -> None:
        if not isinstance(most, Integral) or most < 1:
            raise InputError(f"max_segments must be a whole number of 1 or more, not {most!r}.")
        self.notes: list[str] = []
        self.tooltips = tooltips
        request = state.request
        self.keys = [key for key in request.by if key != request.model_column]
        if state.keys.height > most:
            rows = state.sizes()[0].sum(axis=0)
            self.notes.append(f"The {most} largest of {len(rows):,} segments, by rows")
            state = state.only(np.sort((-rows).argsort(kind="stable")[:most]))
        self.state = state
        self.legend = request.model_column

    def points(self, series: int = 1) -> int:
        """How many points each curve can have, if each takes `series` rows."""
        return min(max(ROWS // (self.state.cells * series) - 6, 2), MOST_POINTS)

    def table(
        self, ask: Callable[[State], pl.DataFrame], threshold: str = "threshold"
    ) -> pl.DataFrame:
        frame, request = ask(self.state), self.state.request
        pooled = frame["overall"] if request.overall else [False] * frame.height
        keys = zip(pooled, *(map(str, frame[key].to_list()) for key in self.keys), strict=True)
        names: dict[tuple[Any, ...], str] = {}
        segments = [names.get(key) or names.setdefault(key, _name(key, names)) for key in keys]
        order = {name: i for i, name in enumerate(names.values())}
        models = [text.printable(str(model)) for model in frame[self.legend]]
        ours = {*request.by, self.legend, "overall"}
        columns = [_drawable(series, threshold) for series in frame if series.name not in ours]
        return pl.DataFrame(columns).with_columns(
            segment=pl.Series(segments),
            order=pl.Series([order[s] for s in segments]),
            model=pl.Series(models),
        )

    def rates(self) -> pl.DataFrame:
        """Each segment's response `rate`; each class's too, if the models are classes."""
        found = self.table(lambda state: bins.lift(state, 1)).select(
            "segment", "order", "model", rate="response_rate"
        )
        return found.unique(["order", "rate"], maintain_order=True)

    def colour(self, data: pl.DataFrame) -> alt.Color:
        models = data["model"].unique(maintain_order=True).to_list()
        palette: Any = (
            {"range": COLOURS} if len(models) <= len(COLOURS) else {"scheme": "tableau20"}
        )
        legend = alt.Legend(title=self.legend, labelLimit=300, symbolOpacity=1)
        return alt.Color("model:N", scale=alt.Scale(domain=models, **palette), legend=legend)

    def hover(self, layer: alt.Chart, *fields: str) -> list[alt.Chart]:
        """Unseen points that carry the tooltips, which a line has only one of."""
        tips = [alt.Tooltip("model:N", title=self.legend)]
        tips += [
            alt.Tooltip("at:N", title="threshold")
            if name == "threshold"
            else alt.Tooltip(f"{name}:Q", format=".4~g")
            for name in fields
        ]
        return [layer.mark_circle(opacity=0, size=80).encode(tooltip=tips)] * self.tooltips

    def draw(
        self,
        title: str,
        data: pl.DataFrame,
        layers: Sequence[alt.Chart],
        guides: pl.DataFrame | None = None,
        xy: Sequence[Any] = (),
    ) -> Any:
        """`guides` are rows for reference lines: a `guide` name, and the fields of `xy`."""
        if guides is not None:
            names = guides["guide"].unique(maintain_order=True).to_list()
            scale = alt.Scale(domain=names, range=[_DASHES[name] for name in names])
            dashes = alt.StrokeDash("guide:N", scale=scale, title=None)
            lines = (
                alt.Chart()
                .mark_line(color="#777", strokeWidth=1)
                .encode(*xy, dashes, detail="model:N")
            )
            layers = [
                lines.transform_filter("isValid(datum.guide)"),
                *(layer.transform_filter("!isValid(datum.guide)") for layer in layers),
            ]
            data = pl.concat([data, guides], how="diagonal_relaxed")
        panels = data["order"].n_unique()
        inline: Any = data if data.height <= ROWS else {"values": data.to_dicts()}
        chart = alt.layer(*layers, data=inline)
        chart = chart.properties(
            **({"width": 300, "height": 260} if panels == 1 else {"width": 190, "height": 170})
        )
        heading = alt.Title(title, subtitle=self.notes or alt.Undefined, anchor="start")
        if panels == 1 and not self.keys:
            return chart.properties(title=heading)
        header = alt.Header(labelFontSize=12, labelLimit=400, title=", ".join(self.keys) or None)
        facet = alt.Facet("segment:N", sort=alt.EncodingSortField("order", "min"), header=header)
        return chart.facet(facet, columns=min(panels, 4)).properties(title=heading)


def _name(key: tuple[Any, ...], taken: dict[tuple[Any, ...], str]) -> str:
    pooled, *values = key
    name = "all segments" if pooled or not values else text.printable(", ".join(values)) or '""'
    return f"{name} ({len(taken) + 1})" if name in taken.values() else name


def _drawable(series: pl.Series, threshold: str) -> pl.Series:
    if series.name == threshold:  # as text, so that the tooltip has it exactly
        return series.cast(pl.String).fill_null("select nobody").alias("at")
    if series.dtype.is_numeric():
        numbers = series.cast(pl.Float64)
        return numbers.set(numbers.is_infinite().fill_null(False), None).round_sig_figs(6)
    return series
