"""What the values of a key mean: which are the same, and how they sort."""

import contextlib
from typing import Any

import polars as pl

from fastclf.engine.types import Array


def matching(key: pl.Series, value: Any) -> pl.Series:
    """Which keys equal a value that a user gave. Dates, and a file's numbers, may come as text."""
    with contextlib.suppress(pl.exceptions.PolarsError, TypeError):
        wanted = pl.Series([value])
        if isinstance(value, str) and key.dtype.is_temporal():
            wanted = wanted.str.to_datetime(time_zone=getattr(key.dtype, "time_zone", None)).cast(
                key.dtype
            )
        elif value is not None and (isinstance(value, str) or key.dtype == pl.String):
            key, wanted = key.cast(pl.String), wanted.cast(pl.String)
        return key.eq_missing(wanted)
    return pl.repeat(False, len(key), eager=True)


def argsort(keys: pl.DataFrame, untyped: bool) -> Array:
    """The order that rows of keys have as codes."""
    columns = []
    for series in keys:
        columns += [_plain_integers(series), series] if needs_tidying(series, untyped) else [series]
    frame = pl.DataFrame({str(i): column for i, column in enumerate(columns)})
    return frame.select(pl.arg_sort_by(frame.columns, nulls_last=True)).to_series().to_numpy()


def as_typed(keys: pl.DataFrame) -> pl.DataFrame:
    """Text keys that are all plain integers, as integers. '007' is not plain, so it stays text."""
    numbers = ((s, _plain_integers(s)) for s in keys if s.dtype == pl.String)
    return keys.with_columns(n for s, n in numbers if n.null_count() == s.null_count() < len(s))


def needs_tidying(series: pl.Series, untyped: bool) -> bool:
    return untyped and series.dtype == pl.String


def tidied(text: pl.Series) -> pl.Series:
    return text.str.strip_chars().replace("", None)


def _plain_integers(text: pl.Series) -> pl.Series:
    numbers = text.cast(pl.Int64, strict=False)
    return pl.select(pl.when(numbers.cast(pl.String) == text).then(numbers)).to_series()
