"""Any in-memory table, as something that gives a column for a name."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from fastclf.errors import InputTypeError
from fastclf.inputs.request import check_columns


def is_dask(data: Any) -> bool:
    return hasattr(data, "to_delayed") and hasattr(data, "columns")


def as_table(data: Any) -> Any:
    """A Polars or pandas frame that later edits to `data` leave alone. No column is copied."""
    if isinstance(data, pl.DataFrame):
        return data.clone()
    if hasattr(data, "iloc") and hasattr(data, "columns"):  # converted by column, as needed
        return data.copy(deep=False)
    if hasattr(data, "__arrow_c_stream__") and not hasattr(data, "dtype"):
        return pl.DataFrame(data)
    raise InputTypeError(
        "data must be a Polars or pandas frame, an Arrow table or stream, a Dask frame or a path, "
        f"not {type(data).__name__}. For arrays, use evaluate_arrays."
    )


def select(frame: pl.LazyFrame, names: Sequence[str]) -> pl.LazyFrame:
    """By position, since Polars would read a name such as '^a$' or '*' as a pattern."""
    present = frame.collect_schema().names()
    check_columns(names, present)
    return frame.select(pl.nth(present.index(name)) for name in names)
