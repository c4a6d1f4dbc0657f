"""What every back end makes of the rows."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from fastclf.engine.ranking import Ranking


class Level(NamedTuple):
    """One way to split all the rows: each segment's keys, and a ranking for each model.

    Where all rows are one segment, `keys` has no columns.
    """

    keys: pl.DataFrame
    rankings: Sequence[Ranking]

    @property
    def segments(self) -> int:
        return self.rankings[0].segments
