"""The influence of a formula at a cut: its slope in the cell that a row falls in.

A cut that is set to hold some rate, its *gauge*, also moves when a row is added. The rows that it
passes over are like those near it, and their effect on the formula is part of the row's influence.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from fastclf.engine.floats import quiet
from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Columns, Fold
from fastclf.engine.table import Confusion, Table
from fastclf.engine.types import FloatArray
from fastclf.measures import confusion
from fastclf.measures.best import Formula, apply
from fastclf.measures.cuts import Cutoff, Point
from fastclf.measures.points import Overall, RateBound, Top
from fastclf.measures.registry import METRICS, Influence
from fastclf.measures.steps import by_step, effective_sizes, finite, sum_steps

NEAR = 2.5  # how far from the cut rows count as near, in standard errors of the gauge


def at_point(formula: Formula, point: Point, columns: Columns, ranking: Ranking) -> Influence:
    """A cut that is set on all segments counts as fixed here: `drift` says how it moves."""
    chosen = point.select(columns, ranking)
    if isinstance(point, Top):
        return pro_rata(formula, confusion.selection_rate, chosen.confusion, ranking)
    slopes = slopes_of(formula, chosen.confusion)
    if isinstance(point, RateBound):
        gauged, _, entering = entering_at(point, chosen.confusion, ranking)
        slopes = _holding(slopes, gauged, entering)
    return partial(at_cutoff, slopes, point.cutoff(chosen, ranking))


class Drift(NamedTuple):
    """How an overall cut's moves show in each segment."""

    gain: FloatArray  # of the formula, for a unit of gauge
    gauge: Influence  # of any row on the gauge, as a function of the pool's tables
    net: Influence  # of a segment's own rows, both directly and by moving the cut


def drift(formula: Formula, point: Overall, columns: Columns, ranking: Ranking) -> Drift:
    inner, pool, chosen = point.inner, ranking.pool(), point.select(columns, ranking)
    assert isinstance(inner, Top | RateBound)
    gauge = confusion.selection_rate if isinstance(inner, Top) else METRICS[inner.rate].define
    pooled = inner.select(pool.reduce(inner), pool)
    gauged = slopes_of(gauge, pooled.confusion)
    aim = apply(gauge, pooled.confusion) if isinstance(inner, Top) else inner.bound
    radius = _radius(gauged, pooled.confusion, pool)
    ends = np.concatenate([aim - radius, aim + radius]).clip(1e-12, 1).tolist()
    moved = [
        Overall(Top(end, is_share=True) if isinstance(inner, Top) else RateBound(inner.rate, end))
        for end in ends
    ]
    low, high = (apply(formula, p.select(ranking.reduce(p), ranking).confusion) for p in moved)
    gain = finite((high - low) / (ends[1] - ends[0]))
    net = _net(slopes_of(formula, chosen.confusion), gain * gauged)
    return Drift(
        gain,
        partial(at_cutoff, gauged, inner.cutoff(pooled, pool)),
        partial(at_cutoff, net, point.cutoff(chosen, ranking)),
    )


def slopes_of(formula: Formula, c: Confusion) -> FloatArray:
    """The formula's derivative in tp, fp, fn and tn, as 4 x segments; 0 where it has none."""
    cells = np.array(c)
    least = np.where(cells > 0, cells, np.inf).min(axis=0)
    slopes = []
    for field, cell in zip(Confusion._fields, cells, strict=True):
        ends = cell * (1 - 1e-4), np.where(cell > 0, cell * (1 + 1e-4), 1e-6 * least)
        low, high = (apply(formula, c._replace(**{field: end})) for end in ends)
        slopes.append((high - low) / (ends[1] - ends[0]))
    return finite(np.array(slopes))


def at_cutoff(slopes: FloatArray, cutoff: Cutoff, table: Table) -> tuple[FloatArray, FloatArray]:
    """The influence at a cut that stays where it is. The cutoff has an entry for each segment."""
    keys, (key, share) = table.steps.keys, by_step(table, cutoff.keys, cutoff.shares)
    return _mixed(slopes, np.where(keys == key, 1 - share, keys > key), table)


def _mixed(slopes: FloatArray, left_out: FloatArray, table: Table) -> tuple[FloatArray, FloatArray]:
    tp, fp, to_fn, to_tn = by_step(table, *slopes[:2], *(slopes[2:] - slopes[:2]))
    return tp + left_out * to_fn, fp + left_out * to_tn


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
    return _mixed(slopes, (past / width).clip(0, 1), table)


@quiet
def _weight_near_cut(
    worth: FloatArray, cut: FloatArray, radius: FloatArray, table: Table
) -> Columns:
    (past, width), (radius,) = _span(table, worth, cut), by_step(table, radius)
    inside = past.clip(-radius, radius) - (past - width).clip(-radius, radius)
    return _class_totals(table, inside / width)


def entering_at(point: RateBound, c: Confusion, ranking: Ranking) -> tuple[FloatArray, ...]:
    """The gauge's slopes and radius, and each class's weight that enters for a unit of it.

    A real threshold moves in jumps. Far from any, as between grades, it stays put.
    """
    gauged = slopes_of(METRICS[point.rate].define, c)
    radius = _radius(gauged, c, ranking)
    near = np.array(ranking.reduce(Fold(partial(_weight_near_bound, point, radius))))
    return gauged, radius, -near if point.rate == "precision" else near


def bound_that_takes(point: RateBound, table: Table) -> FloatArray:
    """The bound on the point's rate at which each step comes to be taken."""
    pos, c = table.steps.pos, table.confusion
    if point.rate == "recall":  # a step is taken if the recall before it falls short
        c = c._replace(tp=c.tp - pos, fn=c.fn + pos)
    return apply(METRICS[point.rate].define, c)


def nearness(point: RateBound, radius: FloatArray, table: Table) -> FloatArray:
    """A triangular kernel of that, around the point's own bound."""
    distance, (radius,) = (
        np.abs(bound_that_takes(point, table) - point.bound),
        by_step(table, radius),
    )
    return np.fmax(1 - distance / radius, 0) / radius


@quiet
def _weight_near_bound(point: RateBound, radius: FloatArray, table: Table) -> Columns:
    return _class_totals(table, nearness(point, radius, table))


def unit_weights(ranking: Ranking) -> FloatArray:
    """What a positive row weighs, and a negative one, as far as noise goes."""
    return finite(np.divide(ranking.totals, effective_sizes(ranking)))


def _radius(gauged: FloatArray, c: Confusion, ranking: Ranking) -> FloatArray:
    """The gauge's noise counts one more row in each cell, so that it is never 0."""
    unit = np.tile(unit_weights(ranking), (2, 1))
    radius: FloatArray = NEAR * np.sqrt(((gauged * unit) * gauged * (unit + c)).sum(axis=0))
    return radius


def _class_totals(table: Table, shares: FloatArray) -> Columns:
    return [
        sum_steps(table.steps.ends, shares * weight)
        for weight in (table.steps.pos, table.steps.neg)
    ]


def _holding(slopes: FloatArray, gauged: FloatArray, entering: FloatArray) -> FloatArray:
    """`slopes` once the cut has moved back. `entering` is each class's weight a unit of gauge."""
    gain = finite(((slopes[:2] - slopes[2:]) * entering).sum(axis=0))
    return _net(slopes, gain * gauged)


def _net(slopes: FloatArray, undone: FloatArray) -> FloatArray:
    """Exactly 0 where the move undoes all, as it does for the gauge itself."""
    return np.where(np.abs(slopes - undone) > 1e-5 * np.abs(slopes), slopes - undone, 0)
