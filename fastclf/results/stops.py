"""Thresholds that a picture must not thin away, since a reader will look for just those."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import polars as pl

from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Collect, Columns
from fastclf.engine.table import Confusion, Table
from fastclf.engine.types import FloatArray, IntArray
from fastclf.measures import best
from fastclf.measures.bins import SLACK
from fastclf.measures.lines import Lines, Scores
from fastclf.measures.ranking import ks_gap
from fastclf.results import curves, frames
from fastclf.results.state import State


def widest_gap(state: State, rates: Mapping[str, str]) -> pl.DataFrame:
    """`threshold` and the confusion metrics `rates` at the exact KS point."""

    def lines(ranking: Ranking) -> Lines:
        chosen, _ = best.best_threshold(best.Best(ks_gap), ranking)
        values = {column: curves.rate(name)(chosen.confusion) for column, name in rates.items()}
        return Lines({"threshold": Scores(ranking.scale.decode(chosen.key), chosen.real), **values})

    return frames.each(state, lines)


def bin_ends(state: State, lift: pl.DataFrame) -> pl.DataFrame:
    """A table of bins with the `threshold` at which each ends, by its own model's direction."""
    rising = state.request.directions
    high = pl.col(state.request.model_column).replace_strict(
        state.models, rising, default=rising[0]
    )
    return lift.with_columns(threshold=pl.when(high).then("min_score").otherwise("max_score"))


def for_targets(state: State, grid: int) -> pl.DataFrame:
    """`threshold`, `tp` and `fp`, strictest first, of a state with one segment.

    They are all the thresholds if there are at most `grid`. Otherwise they include the answer to
    each target of recall, precision, FPR or share selected that is a multiple of 1 / `grid`, and
    the best F1.
    """

    def lines(ranking: Ranking) -> Lines:
        keys, *cells = ranking.reduce(Collect(partial(_of_block, grid)))
        keys, tp, fp, _, _ = _thinned(keys, Confusion(*cells), grid)
        return Lines({"threshold": Scores(ranking.scale.decode(keys)), "tp": tp, "fp": fp})

    return frames.each(state, lines)


def _of_block(grid: int, table: Table) -> Columns:
    return _thinned(table.steps.keys, table.confusion, grid)


def _thinned(keys: IntArray, c: Confusion, grid: int) -> Columns:
    """The answer over all rows is the answer within its block, so this serves for both."""
    kept = _answers(c, np.arange(grid + 1) / grid) if len(keys) > grid else slice(None)
    return [column[kept] for column in (keys, *c)]


def _answers(c: Confusion, targets: FloatArray) -> IntArray:
    """The steps that best meet each target, as operating points define that."""
    gaining = np.flatnonzero(np.diff(c.tp, prepend=-1))  # only these are ever best by a rate
    of_gaining = Confusion(*(cell[gaining] for cell in c))
    recall, fpr, precision, f1 = (
        curves.rate(name)(of_gaining) for name in ("recall", "fpr", "precision", "f1")
    )
    low, high = targets * (1 - SLACK), targets * (1 + SLACK)
    reachable = np.maximum.accumulate(precision[::-1])  # from the lenient end
    last = [fpr.searchsorted(high, "right") - 1, len(fpr) - 1 - reachable.searchsorted(low)]
    strictest = recall.searchsorted(recall[np.concatenate(last)])  # of those with the same recall
    by_rate = np.concatenate([strictest, recall.searchsorted(low), [f1.argmax()]])
    by_share = (c.tp + c.fp).searchsorted(high * sum(cell[0] for cell in c), "right") - 1
    return np.union1d(gaining.take(by_rate, mode="clip"), by_share.clip(0))
