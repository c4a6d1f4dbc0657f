"""Result rows for one model, before they get their keys and become a frame."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fastclf.engine.types import Array, BoolArray, FloatArray


class Scores(NamedTuple):
    """A column of decoded scores, null where `real` is false."""

    values: Array
    real: BoolArray | None = None


class Labels(NamedTuple):
    """A text column, as indices into `names`."""

    names: tuple[str, ...]
    indices: Array


class Whole(NamedTuple):
    """A column of whole counts, null where NaN."""

    values: FloatArray


Cell = Array | Scores | Labels | Whole | str
"""NaN in an array means null. Text repeats down the column."""


class Lines(NamedTuple):
    """Columns, and each row's segment. `segments=None` means one row a segment, in order."""

    columns: Mapping[str, Cell]
    segments: Array | None = None


def as_counts(weights: FloatArray, whole: bool) -> Array:
    return weights.astype(np.int64) if whole else weights
