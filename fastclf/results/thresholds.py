"""The confusion matrix at a given point, and at the best one."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl

from fastclf.engine.ranking import Ranking
from fastclf.errors import InputError
from fastclf.measures import best
from fastclf.measures.best import Payoff, Selection
from fastclf.measures.lines import Cell, Lines, Scores, Whole
from fastclf.measures.names import confusion_formula
from fastclf.measures.points import parse_point
from fastclf.measures.registry import reduce_each
from fastclf.results import curves, frames
from fastclf.results.state import State


def confusion(state: State, at: Any, metrics: Sequence[str] = ()) -> pl.DataFrame:
    if at is None:
        return curves.every_threshold(state, metrics)
    rates = {name: curves.rate(name) for name in metrics}
    listed = isinstance(at, Iterable) and not isinstance(at, str)
    spellings = list(at) if listed else [at]
    if not spellings:
        raise InputError("at lists no points. Pass at least one, or None for every threshold.")
    frames.check_fits(state, len(spellings), 10 + len(rates), "Ask for fewer points.")
    points = [parse_point(spelling) for spelling in spellings]
    whole = state.whole and all(point.whole_rows for point in points)

    def lines(ranking: Ranking) -> list[Lines]:
        found, reduced = [], reduce_each(points, ranking)
        for text, point, columns in zip(spellings, points, reduced, strict=True):
            chosen = point.select(columns, ranking)
            values = {name: rate(chosen.confusion) for name, rate in rates.items()}
            label = {"at": str(text)} if listed else {}
            found.append(Lines({**_matrix(chosen, ranking, whole), **values, **label}))
        return found

    return frames.each(state, lines)


def best_threshold(state: State, objective: str | Payoff) -> pl.DataFrame:
    if isinstance(objective, Payoff):
        search = best.Best(objective, tolerance=best.ROUNDING)
    else:
        search = best.for_metric(confusion_formula(objective, "best_threshold"))

    def lines(ranking: Ranking) -> Lines:
        chosen, value = best.best_threshold(search, ranking)
        return Lines({**_matrix(chosen, ranking, state.whole), "value": value})

    return frames.each(state, lines)


def _matrix(chosen: Selection, ranking: Ranking, whole: bool) -> dict[str, Cell]:
    threshold = Scores(ranking.scale.decode(np.ascontiguousarray(chosen.key)), chosen.real)
    cells = {name: Whole(v) if whole else v for name, v in chosen.confusion._asdict().items()}
    return {"threshold": threshold, **cells}
