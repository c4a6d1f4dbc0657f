"""The chart of a confusion matrix."""

from typing import Any

import altair as alt
import polars as pl

from fastclf.errors import InputError
from fastclf.plot.canvas import FONTS, Canvas, Size
from fastclf.plot.panels import CELL, Panels
from fastclf.results import thresholds

_CLASSES = ["positive", "negative"]
_ACTUAL = {"tp": "positive", "fn": "positive", "fp": "negative", "tn": "negative"}
_PREDICTED = {"tp": "positive", "fp": "positive", "fn": "negative", "tn": "negative"}


def draw(panels: Panels, at: Any, size: Size | None) -> Any:
    if isinstance(at, list | tuple):
        raise InputError("A confusion chart takes one point, such as at=0.5 or at='top=0.1'.")
    if at is None and not panels.state.why_no_probabilities():
        at = 0 if panels.state.request.from_logits else 0.5
    if at is None:
        at, data = "the best F1", panels.ask(thresholds.best_threshold, "f1")
        cut = pl.format(" at {}", "at")
    else:
        data, cut = panels.ask(thresholds.confusion, at), pl.lit("")
    title = pl.format("{}: {}", "model", "segment") if panels.keys else pl.col("model")
    cell = pl.col("variable")
    data = (
        data.with_columns(segment=title + cut, order=pl.int_range(pl.len()))
        .unpivot(list(_ACTUAL), index=[*CELL, "at"], value_name="count")
        .with_columns(actual=cell.replace(_ACTUAL), predicted=cell.replace(_PREDICTED))
        .with_columns(
            share=(pl.col("count") / pl.sum("count").over("order", "actual")).fill_nan(None)
        )
    )
    canvas = Canvas(panels, data, size)
    if not panels.state.whole:
        canvas.notes.append("Counts are weighted")
    elif (data["count"] % 1 > 0).any():
        canvas.notes.append("Rows at the cut count in part, to meet the target exactly")
    base = alt.Chart().encode(
        alt.X("predicted:N", sort=_CLASSES, axis=alt.Axis(labelAngle=0, **FONTS)),
        alt.Y("actual:N", sort=_CLASSES, axis=alt.Axis(**FONTS)),
    )
    shade = alt.Opacity("share:Q", scale=alt.Scale(domain=[0, 1], range=[0.05, 0.6]), legend=None)
    tips = [
        alt.Tooltip("at:N", title="threshold"),
        "count:Q",
        alt.Tooltip("share:Q", format=".1%", title="of actual"),
    ]
    squares = base.mark_rect().encode(canvas.colour, shade, tooltip=tips)
    counts = base.mark_text(fontSize=14).encode(alt.Text("count:Q", format=",.12~g"))
    return canvas.draw(f"Confusion matrix at {at}", [squares, counts])
