"""What the reader of each format gives."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import polars as pl


class Wanted(NamedTuple):
    """The columns to read. `label` is one whose text is not needed, if it is all 0 and 1."""

    names: Sequence[str]
    numbers: Sequence[str] = ()
    label: str | None = None
    graded: Sequence[str] = ()


class FileTable:
    """One file's rows. This class serves the formats that state their own types."""

    untyped = False  # whether values are text that people may have typed
    semicolons = False  # between which 1.200 may well be 1200

    def __init__(self, frame: pl.LazyFrame) -> None:
        self.frame = frame
        self.names = frame.collect_schema().names()

    def count_rows(self) -> int:
        """No fewer than there are."""
        return self.frame.select(pl.len()).collect().item()

    def scan(self, places: Mapping[str, int]) -> pl.LazyFrame:
        """The columns at `places`, under those names, in types that hold every row."""
        return select(self.frame, places)

    def scan_quickly(self, places: Mapping[str, int], wanted: Wanted) -> pl.LazyFrame:
        """The same, in the types of the first rows. A later row that does not fit is an error."""
        return select(self.frame, places)


def select(frame: pl.LazyFrame, places: Mapping[str, int]) -> pl.LazyFrame:
    return frame.select(pl.nth(place).alias(name) for name, place in places.items())
