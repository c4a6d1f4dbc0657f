"""Which segments a chart shows, and its data with names that are safe to draw."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl

from fastclf.errors import InputError
from fastclf.plot import words
from fastclf.results import bins
from fastclf.results.state import State

POOLED = "all segments"
CELL = ["segment", "order", "model"]
"""The columns that say whose a row is. `order` numbers the segments."""


class Panels:
    """The largest `most` segments. With `along`, a segment is all the values of that key.

    Vega-Lite reads meaning into field names, so no user's column name is ever used as one.
    """

    state: State
    keys: list[str]
    model_column: str

    def __init__(self, state: State, most: int, along: str | None = None) -> None:
        if not isinstance(most, Integral) or most < 1:
            raise InputError(f"max_segments must be a whole number of 1 or more, not {most!r}.")
        self.model_column = state.request.model_column
        self.keys = [key for key in state.key_names if key not in (self.model_column, along)]
        self.notes: list[str] = []
        self.state = self._largest(state, most) if self.keys else state

    def _largest(self, state: State, most: int) -> State:
        keys = state.keys.select(pl.struct(self.keys).rank("dense").cast(pl.Int64) - 1)
        segment = keys.to_series().to_numpy()
        rows = np.bincount(segment, state.sizes()[0].sum(axis=0))
        if len(rows) <= most:
            return state
        self.notes.append(f"The {most} largest of {len(rows):,} segments, by rows")
        return state.only(np.flatnonzero(np.isin(segment, (-rows).argsort(kind="stable")[:most])))

    def table(self, frame: pl.DataFrame) -> pl.DataFrame:
        """A result of `self.state`, with the columns of `CELL` for its keys.

        A threshold becomes the text `at`, so that a tooltip has it exactly.
        """
        names = words.segments(frame.select(self.keys)) or [POOLED] * frame.height
        identities: Sequence[Any] = frame.select(self.keys).rows() or names
        if self.state.request.overall:
            identities = [
                None if p else i for i, p in zip(identities, frame["overall"], strict=True)
            ]
        distinct: dict[str, str] = {}
        for identity, name in zip(identities, names, strict=True):
            if repr(identity) not in distinct:  # as text, since NaN is not equal to itself
                name = POOLED if identity is None else name
                taken = name in distinct.values()
                distinct[repr(identity)] = f"{name} ({len(distinct) + 1})" if taken else name
        segment = pl.Series([distinct[repr(identity)] for identity in identities], dtype=pl.String)
        ours = {*self.state.key_names, self.model_column, "overall"}
        return pl.DataFrame([_drawable(s) for s in frame if s.name not in ours]).with_columns(
            segment=segment,
            order=segment.cast(pl.Enum(list(distinct.values()))).to_physical().cast(pl.Int64),
            model=pl.Series([words.value(m) for m in frame[self.model_column]], dtype=pl.String),
        )

    def ask(self, question: Callable[..., pl.DataFrame], *args: Any, **kwargs: Any) -> pl.DataFrame:
        return self.table(question(self.state, *args, **kwargs))

    def rates(self) -> pl.DataFrame:
        """Each segment's response `rate`; each class's too, if the models are classes."""
        found = self.ask(bins.lift, 1).select(*CELL, rate="response_rate")
        return found.unique(["order", "rate"], keep="first", maintain_order=True)


def _drawable(series: pl.Series) -> pl.Series:
    if series.name == "threshold":
        return words.scores(series).fill_null("select nobody").alias("at")
    if series.dtype.is_numeric():
        numbers = series.cast(pl.Float64)
        finite = numbers.set(numbers.is_infinite().fill_null(False), None)
        return finite if series.dtype.is_integer() else finite.round_sig_figs(7)
    return series
