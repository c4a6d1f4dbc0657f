"""Results with a row for each bin of each segment."""

from collections.abc import Iterable
from functools import partial

import polars as pl

from fastclf.errors import check_choice
from fastclf.measures import tables
from fastclf.measures.bins import ByWeight
from fastclf.measures.lines import in_batches
from fastclf.results import frames
from fastclf.results.state import State


def bin_count(state: State, bins: object, columns: int) -> int:
    count = tables.bin_count(bins)
    frames.check_fits(state, count, columns, "Ask for fewer bins or segments.")
    return count


def lift(state: State, bins: int | Iterable[float] = 10, ties: str = "split") -> pl.DataFrame:
    check_choice("ties", ties, ["split", "keep"])
    split, columns = ties == "split", 20
    if isinstance(bins, Iterable) and not isinstance(bins, str):
        binning = ByWeight(tables.cumulative_fractions(bins), 1, split)
        bin_count(state, binning.count, columns)
    else:
        binning = ByWeight.equal(bin_count(state, bins, columns), split)
    whole = state.whole and not split
    return frames.each(state, partial(in_batches, lambda r: tables.lift(r, binning, whole)))


def calibration(state: State, bins: int = 10, strategy: str = "equal_weight") -> pl.DataFrame:
    check_choice("strategy", strategy, ["equal_weight", "equal_width"])
    state.findings.check_probabilities(state.request, "calibration")
    count, equal_width = bin_count(state, bins, 8), strategy == "equal_width"
    whole = state.whole and equal_width
    return frames.each(
        state, partial(in_batches, lambda r: tables.calibration(r, count, equal_width, whole))
    )
