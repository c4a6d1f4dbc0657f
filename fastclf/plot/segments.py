"""The charts of one metric in every segment: in order of weakness, or through time."""

from typing import Any

import altair as alt
import polars as pl

from fastclf.errors import InputError
from fastclf.inference.settings import Settings
from fastclf.plot import words
from fastclf.plot.canvas import FONTS, Canvas, Size, relabelled
from fastclf.plot.panels import CELL, POOLED, Panels
from fastclf.results import periods
from fastclf.results.estimates import estimates
from fastclf.results.metrics import metrics as metric_table
from fastclf.results.state import State

ROWS, PANELS = 30, 12
_NAME_WIDTH = 210  # pixels
_TIPS = {"lower": "from", "upper": "to"}


def draw(
    state: State,
    metric: str,
    size: Size | None,
    overlay: bool,
    most: int | None,
    options: dict[str, Any],
) -> Any:
    if options.pop("cluster", None) is not None:  # clusters are matched to all the rows
        raise InputError("A segments chart cannot take clusters. Draw intervals() itself.")
    settings = Settings(**options)
    (measure,), time = state.measures([metric]), periods.time_key(state)
    panels = Panels(state.segmented(), (PANELS if time else ROWS) if most is None else most, time)
    table = estimates(panels.state, [measure], settings)
    data = panels.table(table).select(*CELL, "estimate", "lower", "upper")
    if data["lower"].count():
        panels.notes.append(f"With {100 * settings.level:g}% intervals")
    if pooled := _pooled(state, metric):
        panels.notes.append(f"Dashed: {POOLED} pooled")
    data = data.with_columns(
        pooled=data["model"].replace_strict(pooled, default=None, return_dtype=pl.Float64)
    )
    if time:
        data = data.with_columns(
            time=periods.times(table[time]).dt.epoch("ms"),  # type: ignore[union-attr]
            period=pl.Series(words.segments(table.select(time))),
        )
        size = size or ((280, 160) if panels.keys and not overlay else (480, 260))
        canvas = Canvas(panels, data.drop_nulls("time"), size, overlay)
        return _through_time(canvas, words.metric(metric), time)
    # Each model against its own pooled value, or the weakest model alone would set the order.
    merit = measure.metric.merit
    worst = (merit(pl.col("estimate")) - merit(pl.col("pooled").fill_null(0))).min().over("order")
    data = data.sort(worst, nulls_last=True, maintain_order=True)
    return _weakest_first(panels, data, words.metric(metric), size)


def _pooled(state: State, metric: str) -> dict[str, float | None]:
    """Each model's value on all rows, if there are segments and they can be pooled."""
    if not state.key_names:
        return {}
    try:
        values = metric_table(state.pooled(), [metric])[metric]
    except InputError:
        return {}
    finite = values.set(values.is_infinite().fill_null(False), None)
    return dict(zip(map(words.value, state.models), finite, strict=True))


def _weakest_first(panels: Panels, data: pl.DataFrame, title: str, size: Size | None) -> Any:
    names = data["segment"].unique(maintain_order=True).to_list()
    labels = [words.wrapped(name, _NAME_WIDTH) for name in names]
    step = max(8 * data["model"].n_unique(), 14 * max(map(len, labels))) + 14
    in_one_panel = data.with_columns(name="segment", segment=pl.lit(POOLED))
    canvas = Canvas(panels, in_one_panel, size or (420, step * len(names)))
    axis = alt.Axis(labelExpr=relabelled(names, labels), labelLimit=0, ticks=False, **FONTS)
    axis.labelOffset = alt.ExprRef(f"-7 * (length({relabelled(names, labels)}) - 1)")
    base = alt.Chart().encode(
        alt.Y("name:N", title=None, scale=alt.Scale(domain=names, paddingInner=0.35), axis=axis),
        alt.YOffset("model:N", scale=alt.Scale(domain=canvas.values["model"])),
        canvas.x("estimate", title, zero=False),
        canvas.colour,
    )
    layers = [
        _pooled_lines(canvas, canvas.x("pooled", title)),
        base.mark_rule().encode(canvas.x("lower", title), x2="upper:Q"),
        base.mark_circle(opacity=1, size=45),
        canvas.hover(base, {"name": "segment", "estimate": title, **_TIPS}),
    ]
    return canvas.draw(f"{title} by {canvas.titles['segment'] or 'segment'}", layers)


def _through_time(canvas: Canvas, title: str, key: str) -> Any:
    """Ticks are at periods and named as they are, which a calendar's ticks need not be."""
    known = canvas.data.select("time", "period").unique().sort("time")
    room = max(canvas.width // (7 * max(map(len, known["period"])) + 24), 2)
    times, names = known.gather_every(-(-known.height // room)).to_dict(as_series=False).values()
    axis = alt.Axis(
        values=times,
        labelExpr=relabelled(times, names, "+datum.value"),
        labelFlush=False,
        labelOverlap=True,
        grid=False,
        **FONTS,
    )
    x = alt.X("time:T", title=None, scale=alt.Scale(type="utc", padding=16), axis=axis)
    base = alt.Chart().encode(x, canvas.y("estimate", title, zero=False), canvas.colour)
    layers = [
        base.mark_area(opacity=0.15).encode(canvas.y("lower", title), y2="upper:Q"),
        base.mark_line(point=known.height <= 40),
        canvas.hover(base, {"period": "period", "estimate": title, **_TIPS}),
        _pooled_lines(canvas, canvas.y("pooled", title)),
    ]
    return canvas.draw(f"{title} by {key}", layers)


def _pooled_lines(canvas: Canvas, position: Any) -> alt.Chart:
    once = alt.Chart().transform_aggregate(pooled="max(pooled)", groupby=["model"])
    lines = once.mark_rule(strokeDash=[5, 4], color="#555").encode(position)
    return lines.encode(canvas.colour) if canvas.series == "model" else lines
