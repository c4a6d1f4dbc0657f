"""Whether the scores, read as probabilities, are as large as the response rates."""

from functools import partial

import polars as pl

from fastclf.errors import InputError
from fastclf.measures import calibration
from fastclf.measures.lines import in_batches
from fastclf.results import frames
from fastclf.results.bins import bin_count
from fastclf.results.state import State


def calibration_test(state: State, bins: int = 10) -> pl.DataFrame:
    state.require_labels("calibration_test")
    state.check_probabilities("calibration_test")
    if state.findings.fractional:
        raise InputError(
            "calibration_test needs to know the number of rows, but these counts are sums of "
            "weights. Evaluate the rows themselves, with weight=."
        )
    tests = partial(calibration.tests, count=bin_count(state, bins, 1), whole=state.whole)
    return frames.each(state, partial(in_batches, tests))
