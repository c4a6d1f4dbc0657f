"""Whether the scores, read as probabilities, are as large as the response rates."""

import numpy as np
import polars as pl

from fastclf.engine.ranking import Ranking
from fastclf.errors import InputError
from fastclf.measures import calibration
from fastclf.measures.lines import Lines, in_batches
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
    count = bin_count(state, bins, 1)

    def lines(ranking: Ranking) -> Lines:
        with np.errstate(invalid="ignore"):
            usual = ranking.totals[0].sum() / ranking.sizes[0].sum()
        return in_batches(lambda some: calibration.tests(some, count, state.whole, usual), ranking)

    return frames.each(state, lines)
