"""One row of metrics for each segment and model."""

from collections.abc import Sequence

import polars as pl

from fastclf.engine.ranking import Ranking
from fastclf.measures import compute
from fastclf.measures.lines import Lines, as_counts
from fastclf.results import frames
from fastclf.results.state import State


def metrics(state: State, names: Sequence[str] = ()) -> pl.DataFrame:
    measures, whole = state.measures(names), not state.findings.fractional

    def lines(ranking: Ranking) -> Lines:
        values = compute([measure.recipe for measure in measures], ranking)
        pos, neg = ranking.sizes
        columns = {"n": as_counts(pos + neg, whole), "positives": as_counts(pos, whole)}
        if state.request.weight is not None:
            pos, neg = ranking.totals
            columns |= {"total_weight": pos + neg, "positive_weight": pos}
        return Lines(columns | {m.name: v for m, v in zip(measures, values, strict=True)})

    return frames.each(state, lines)
