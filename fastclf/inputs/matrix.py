"""Scores that come as one matrix, with a column for each class."""

from typing import Any

import numpy as np
import polars as pl

from fastclf.engine import threads
from fastclf.engine.types import Array
from fastclf.errors import InputError
from fastclf.inputs import foreign, numbers
from fastclf.inputs.columns import Column, as_column
from fastclf.inputs.request import Request

_TILE = 1 << 15  # scores that are transposed at once, in cache


def class_columns(values: Any, request: Request) -> dict[str, Column]:
    matrix = as_matrix(values, request)
    columns, step = np.empty(matrix.shape[::-1], matrix.dtype), max(_TILE // matrix.shape[1], 64)

    def transpose(start: int) -> None:
        columns[:, start : start + step] = matrix[start : start + step].T

    threads.run(transpose, range(0, len(matrix), step), matrix.size)
    return {name: as_column(c, name) for name, c in zip(request.score_names, columns, strict=True)}


def as_matrix(values: Any, request: Request) -> Array:
    """From a 2-d array, or a column of arrays or lists. A missing score is NaN."""
    (name,), classes = request.scores, len(request.classes)
    if foreign.is_pandas(values):  # pandas keeps an object in each row
        values = pl.Series(
            [row if row is None else np.asarray(row).tolist() for row in values], strict=False
        )
    elif foreign.is_arrow(values):
        values = pl.Series(values)
    if isinstance(values, pl.Series) and isinstance(values.dtype, pl.List | pl.Array):
        is_list = values.dtype == pl.List
        sizes = values.list.len() if is_list else values.arr.len()
        if (odd := sizes.filter(sizes != classes)).len():
            raise InputError(
                f"{name!r} has a row of {odd[0]} scores, but there are {classes} classes."
            )
        values = values.list.to_array(classes) if is_list else values
    matrix = numbers.as_array(values)
    if matrix.ndim != 2 or matrix.shape[1] != classes:
        raise InputError(
            f"classes must name one distinct class for each score column, in the same order. "
            f"It names {classes}, but {name!r} has shape {matrix.shape}."
        )
    return numbers.native(matrix, name)
