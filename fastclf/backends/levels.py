"""What every back end makes of the rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from fastclf.engine.ranking import Ranking
from fastclf.engine.types import IntArray
from fastclf.inputs import segments


class Level(NamedTuple):
    """One way to split all the rows: each segment's keys, and a ranking for each model.

    Where all rows are one segment, `keys` has no columns.
    """

    keys: pl.DataFrame
    rankings: Sequence[Ranking]

    @property
    def segments(self) -> int:
        return self.rankings[0].segments


def parents(
    keys: pl.DataFrame, names: Sequence[str], untyped: bool
) -> tuple[IntArray, pl.DataFrame]:
    """Each segment's number in the coarser level that has only the keys `names`, and its keys."""
    if not (names and keys.width):
        return np.zeros(max(keys.height, 1), np.int64), pl.DataFrame()
    if list(names) == keys.columns:
        return np.arange(keys.height), keys
    return segments.groups(pl.DataFrame([keys[name] for name in names]), untyped)
