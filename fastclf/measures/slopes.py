"""The influence of a formula at a cut: its slope in the cell that a row falls in.

A cut that is set to hold some rate, its *gauge*, also moves when a row is added. The rows that it
passes over are like those near it, and their effect on the formula is part of the row's influence.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Columns, Fold
from fastclf.engine.table import Confusion, Table
from fastclf.engine.types import Array, FloatArray, IntArray
from fastclf.measures import confusion
from fastclf.measures.best import Formula, apply
from fastclf.measures.points import Point, RateBound, Threshold, Top
from fastclf.measures.registry import METRICS, Influence
from fastclf.measures.steps import by_step, sum_steps

_NEAR = 2.5  # how far from the cut rows count as near, in standard errors of the gauge


def at_point(formula: Formula, point: Point) -> Callable[[Columns, Ranking], Influence] | None:
    """A `Recipe.influence`, if the point depends on its own segment's rows alone."""

    def influence(columns: Columns, ranking: Ranking) -> Influence:
        chosen = point.select(columns, ranking)
        if isinstance(point, Top):
            return pro_rata(formula, confusion.selection_rate, chosen.confusion, ranking)
        slopes = slopes_of(formula, chosen.confusion)
        if isinstance(point, RateBound):
            slopes = _holding_bound(slopes, point, chosen.confusion, ranking)
        return partial(by_key, slopes, chosen.real, chosen.key)

    return influence if isinstance(point, Threshold | Top | RateBound) else None


def slopes_of(formula: Formula, c: Confusion) -> FloatArray:
    """The formula's derivative in tp, fp, fn and tn, as 4 x segments; 0 where it has none."""
    cells = np.array(c)
    least = np.where(cells > 0, cells, np.inf).min(axis=0)
    slopes = []
    for field, cell in zip(Confusion._fields, cells, strict=True):
        ends = cell * (1 - 1e-4), np.where(cell > 0, cell * (1 + 1e-4), 1e-6 * least)
        low, high = (apply(formula, c._replace(**{field: end})) for end in ends)
        slopes.append((high - low) / (ends[1] - ends[0]))
    return np.nan_to_num(slopes, posinf=0, neginf=0)


def by_key(
    slopes: FloatArray, real: Array, key: IntArray, table: Table
) -> tuple[FloatArray, FloatArray]:
    """The influence of a cut that selects each segment's steps up to `key`, where it is `real`."""
    real, key, tp, fp, fn, tn = by_step(table, real, key, *slopes)
    selected = real & (table.steps.keys <= key)
    return np.where(selected, tp, fn), np.where(selected, fp, tn)


def pro_rata(formula: Formula, gauge: Formula, c: Confusion, ranking: Ranking) -> Influence:
    """For a cut that may share out a tie, so that a gauge linear in tp and fp is met exactly."""
    gauged = slopes_of(gauge, c)
    worth = gauged[:2] - gauged[2:]  # what the gauge gains by a positive, and by a negative
    cut = worth[0] * c.tp + worth[1] * c.fp
    radius = _radius(gauged, c, ranking)
    near = np.array(ranking.reduce(Fold(partial(_weight_near_cut, worth, cut, radius))))
    slopes = _holding(slopes_of(formula, c), gauged, near / (worth * near).sum(axis=0))
    return partial(_by_share, slopes, worth, cut)


def _span(table: Table, worth: FloatArray, cut: FloatArray) -> tuple[FloatArray, FloatArray]:
    """How far past the cut the gauge is after each step, and how much of it the step adds."""
    (_, _, pos, neg), c = table.steps, table.confusion
    of_pos, of_neg, cut = by_step(table, *worth, cut)
    return of_pos * c.tp + of_neg * c.fp - cut, of_pos * pos + of_neg * neg


def _by_share(
    slopes: FloatArray, worth: FloatArray, cut: FloatArray, table: Table
) -> tuple[FloatArray, FloatArray]:
    past, width = _span(table, worth, cut)
    left_out = (past / width).clip(0, 1)
    tp, fp, fn, tn = by_step(table, *slopes)
    return tp + left_out * (fn - tp), fp + left_out * (tn - fp)


def _weight_near_cut(
    worth: FloatArray, cut: FloatArray, radius: FloatArray, table: Table
) -> Columns:
    (past, width), (radius,) = _span(table, worth, cut), by_step(table, radius)
    inside = past.clip(-radius, radius) - (past - width).clip(-radius, radius)
    return _class_totals(table, inside / width)


def _holding_bound(
    slopes: FloatArray, point: RateBound, c: Confusion, ranking: Ranking
) -> FloatArray:
    """A real threshold moves in jumps. Far from any, as between grades, it stays put."""
    gauge = METRICS[point.rate].define
    gauged = slopes_of(gauge, c)
    radius = _radius(gauged, c, ranking)
    near = np.array(ranking.reduce(Fold(partial(_weight_near_bound, point, gauge, radius))))
    return _holding(slopes, gauged, -near if point.rate == "precision" else near)


def _weight_near_bound(
    point: RateBound, gauge: Formula, radius: FloatArray, table: Table
) -> Columns:
    """The weight that enters for each unit that the bound moves, by a triangular kernel."""
    (_, _, pos, _), c, (radius,) = table.steps, table.confusion, by_step(table, radius)
    if point.rate == "recall":  # a step is taken if the recall before it falls short
        c = c._replace(tp=c.tp - pos, fn=c.fn + pos)
    distance = np.abs(apply(gauge, c) - point.bound)
    return _class_totals(table, np.fmax(1 - distance / radius, 0) / radius)


def _radius(gauged: FloatArray, c: Confusion, ranking: Ranking) -> FloatArray:
    """The gauge's noise counts one more row in each cell, so that it is never 0."""
    unit = np.tile(np.nan_to_num(np.divide(ranking.totals, ranking.sizes)), (2, 1))
    radius: FloatArray = _NEAR * np.sqrt(((gauged * unit) * gauged * (unit + c)).sum(axis=0))
    return radius


def _class_totals(table: Table, shares: FloatArray) -> Columns:
    return [
        sum_steps(table.steps.ends, shares * weight)
        for weight in (table.steps.pos, table.steps.neg)
    ]


def _holding(slopes: FloatArray, gauged: FloatArray, entering: FloatArray) -> FloatArray:
    """`slopes` once the cut has moved back. `entering` is the weight by class for a unit of gauge."""
    gain = np.nan_to_num(((slopes[:2] - slopes[2:]) * entering).sum(axis=0), posinf=0, neginf=0)
    net = slopes - gain * gauged
    return np.where(np.abs(net) > 1e-5 * np.abs(slopes), net, 0)  # as for the gauge itself
