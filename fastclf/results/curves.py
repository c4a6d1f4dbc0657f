"""Results with a row for each threshold."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral

import polars as pl

from fastclf.engine import room
from fastclf.engine.table import Confusion
from fastclf.engine.types import Array
from fastclf.errors import InputError
from fastclf.measures import best, curves
from fastclf.measures.lines import as_counts
from fastclf.measures.names import confusion_formula
from fastclf.results import frames
from fastclf.results.state import State

Formulas = Mapping[str, Callable[[Confusion], Array]]

ROC = {"fpr": "fpr", "tpr": "tpr"}
PR = {"recall": "recall", "precision": "precision"}
GAINS = {
    "cumulative_fraction": "selection_rate",
    "cumulative_capture_rate": "recall",
    "cumulative_lift": "lift",
}


def rate(name: str) -> Callable[[Confusion], Array]:
    return partial(best.apply, confusion_formula(name, "A table of thresholds").define)


def curve(
    state: State, rates: Mapping[str, str], max_points: int | None = None, origin: bool = False
) -> pl.DataFrame:
    """`rates` gives each column's confusion metric. With `origin`, nobody is selected at first."""
    return _curve(state, {column: rate(name) for column, name in rates.items()}, max_points, origin)


def every_threshold(
    state: State, metrics: Sequence[str], max_points: int | None = None, origin: bool = False
) -> pl.DataFrame:
    cells = {name: partial(_cell, name, state.whole) for name in Confusion._fields}
    return _curve(state, {**cells, **{name: rate(name) for name in metrics}}, max_points, origin)


def counts(state: State) -> pl.DataFrame:
    state.require_labels("counts")
    _check_fits(state, None, 4, "Round the scores first, if fewer would do.")
    return frames.each(state, lambda ranking: curves.counts(ranking, state.whole))


def _cell(name: str, whole: bool, confusion: Confusion) -> Array:
    return as_counts(getattr(confusion, name), whole)


def _curve(state: State, formulas: Formulas, max_points: int | None, origin: bool) -> pl.DataFrame:
    state.require_labels("A curve")
    if max_points is not None:
        if not isinstance(max_points, Integral) or max_points < 2:
            raise InputError(f"max_points must be a whole number of 2 or more, not {max_points!r}.")
        max_points = min(int(max_points), 2**53)  # no curve has more, and kernels can count to it
    remedy = "Pass max_points to roc, pr or gains, or at= to confusion."
    _check_fits(state, max_points, len(formulas) + 2, remedy)
    return frames.each(state, curves.Curve(formulas, max_points, origin).lines)


def _check_fits(state: State, max_points: int | None, columns: int, remedy: str) -> None:
    rankings = [ranking for level in state.shown_levels for ranking in level.rankings]
    columns = frames.width(state, columns)
    if not room.fits(sum(ranking.rows for ranking in rankings), columns, state.memory_limit):
        rows = sum(int(ranking.steps.clip(0, max_points).sum()) for ranking in rankings)
        room.check_fits(rows, columns, state.memory_limit, remedy)
