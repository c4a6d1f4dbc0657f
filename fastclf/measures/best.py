"""Search every threshold for the one that does best."""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from fastclf.engine.jit import helper, int64, kernel
from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Columns, Partial, Reduction, lay_out
from fastclf.engine.table import Confusion, Table
from fastclf.engine.types import Array, BoolArray, FloatArray, IntArray, frozen
from fastclf.errors import InputError
from fastclf.measures.registry import Metric

Formula = Callable[[Confusion], FloatArray]

ROUNDING = 1e-14  # relatively: equal values reached by different sums must still count as equal


class Selection(NamedTuple):
    """One confusion matrix a segment. Where `real` is false, `key` is no threshold."""

    real: BoolArray
    key: IntArray
    confusion: Confusion


@dataclass(frozen=True)
class Payoff:
    """What each outcome is worth. `best_threshold` maximises the total.

    >>> import fastclf as fc
    >>> ev = fc.evaluate_arrays([1, 0, 1, 0], [0.9, 0.8, 0.7, 0.1])
    >>> ev.best_threshold(fc.Payoff(tp=10, fp=-1)).select("threshold", "value").row(0)
    (0.7, 19.0)
    """

    tp: float = 0
    fp: float = 0
    fn: float = 0
    tn: float = 0

    def __post_init__(self) -> None:
        if not all(
            isinstance(worth, int | float | np.number) and math.isfinite(worth)
            for worth in astuple(self)
        ):
            raise InputError(f"Every payoff must be a finite number, but got {self}.")

    def __call__(self, c: Confusion) -> FloatArray:
        return self.tp * c.tp + self.fp * c.fp + self.fn * c.fn + self.tn * c.tn


def _call(formula: Formula, c: Confusion) -> FloatArray:
    """The cells are shared with other results, so a user's formula gets them read-only."""
    with np.errstate(all="ignore"):
        values = np.require(formula(Confusion(*map(frozen, c))), np.float64, ["C", "W"])
    if values.shape != c.tp.shape:
        raise InputError(f"{formula!r} must return one value for each confusion matrix.")
    return values


def apply(formula: Formula, c: Confusion) -> FloatArray:
    """The formula's values, NaN where it is undefined."""
    values = _call(formula, c)
    infinite = np.isinf(values)
    return np.where(infinite, np.nan, values) if infinite.any() else values


@helper
def _beats(value: float, best: float, floor: float, tolerance: float) -> bool:
    return value - tolerance * np.maximum(np.abs(value), floor) > best


@kernel
def _strictest_best(
    ends: Array, values: FloatArray, sign: float, floors: FloatArray, tolerance: float
) -> tuple[FloatArray, IntArray]:
    best, at = np.empty(len(ends)), np.empty(len(ends), np.int64)
    start = np.uint32(0)
    for s in range(len(ends)):
        top, index = -np.inf, 0
        for i in range(start, ends[s]):
            value = sign * values[i]
            if top < value < np.inf and _beats(value, top, floors[s], tolerance):
                top, index = value, int64(i)
        best[s], at[s], start = top, index, ends[s]
    return best, at


@dataclass(frozen=True)
class Best(Reduction):
    """The strictest threshold with the greatest finite `sign * objective`.

    Rounding error is relative to the value, or to `floor` where terms of that size cancel. For a
    payoff it is relative to the stakes.
    """

    objective: Formula
    sign: float = 1.0
    tolerance: float = 0.0
    floor: float = 0.0

    def partial(self, table: Table) -> Partial:
        c, (ends, keys, _, _) = table.confusion, table.steps
        floors = self._floors(table.totals)
        values = _call(self.objective, c)
        best, at = _strictest_best(ends, values, self.sign, floors, self.tolerance)
        picked = (
            column[at] if len(keys) else np.zeros(len(at), column.dtype) for column in (keys, *c)
        )
        return Partial(table.first, (best, floors, *picked))

    def _floors(self, totals: Columns | Array) -> FloatArray:
        if isinstance(payoff := self.objective, Payoff):
            stakes = abs(payoff.tp) + abs(payoff.fn), abs(payoff.fp) + abs(payoff.tn)
            return 0.1 * (stakes[0] * totals[0] + stakes[1] * totals[1])
        return np.full(len(totals[0]), self.floor)

    def merge(self, parts: Sequence[Partial]) -> Partial:
        merged, cells, again = lay_out(parts)
        best, (values, floors, *_) = merged.columns[0], again
        for i in np.flatnonzero(values > -np.inf):
            if _beats(values[i], best[cells[i]], floors[i], self.tolerance):
                for column, later in zip(merged.columns, again, strict=True):
                    column[cells[i]] = later[i]
        return merged

    def combine(self, earlier: Columns, later: Columns) -> Columns:
        with np.errstate(invalid="ignore"):
            wins = _beats(later[0], earlier[0], later[1], self.tolerance)  # type: ignore[arg-type]
        return [np.where(wins, new, old) for old, new in zip(earlier, later, strict=True)]


def for_metric(metric: Metric) -> Best:
    floor = 1.0 if metric.range == (-1, 1) else 0.0  # such a metric is a difference of rates
    return Best(metric.define, 1.0 if metric.higher_is_better else -1.0, ROUNDING, floor)


def select_nobody(ranking: Ranking) -> Confusion:
    positives, negatives = ranking.totals
    return Confusion(np.zeros_like(positives), np.zeros_like(positives), positives, negatives)


def selection(columns: Columns, fallback: Confusion | None = None) -> Selection:
    """What `Best` found. Where nothing qualified, the matrix is `fallback`'s or undefined."""
    best, _, key, *counts = columns
    real = best > -np.inf
    others = fallback or [np.nan] * 4
    return Selection(real, key, Confusion(*map(np.where, [real] * 4, counts, others)))


def best_threshold(search: Best, ranking: Ranking) -> tuple[Selection, FloatArray]:
    """The winner and its value. Selecting nobody is the strictest candidate, so it wins ties."""
    nobody = select_nobody(ranking)
    idle = np.nan_to_num(search.sign * apply(search.objective, nobody), nan=-np.inf)
    found = ranking.reduce(search)
    winner = search.combine((idle, found[1], found[2], *nobody), found)
    chosen = selection(winner)
    real = chosen.real & (winner[0] != idle)
    return chosen._replace(real=real), apply(search.objective, chosen.confusion)
