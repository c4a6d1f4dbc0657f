"""How far the true value of a formula at a point may lie, beyond what its slopes say."""

from functools import partial

import numpy as np

from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Columns, Fold
from fastclf.engine.table import Confusion, Table
from fastclf.engine.types import FloatArray, IntArray
from fastclf.measures import confusion
from fastclf.measures.best import Formula, apply
from fastclf.measures.cuts import Point, Selection
from fastclf.measures.points import RateBound
from fastclf.measures.slopes import NEAR, entering_at, nearness, slopes_of, unit_weights
from fastclf.measures.steps import by_step, finite, sum_steps


def bias(
    formula: Formula, point: Point, is_ratio: bool, columns: Columns, ranking: Ranking
) -> FloatArray:
    """A `Recipe.bias` for a formula at a point."""
    chosen, found = point.select(columns, ranking), np.zeros((2, ranking.segments))
    if isinstance(point, RateBound):
        found += _jumps(formula, point, chosen, ranking)
    if is_ratio:  # it is nearly normal in the log, and so reaches higher than its slopes say
        slopes, units = slopes_of(formula, chosen.confusion), np.tile(unit_weights(ranking), (2, 1))
        variance = ((slopes * units) * (slopes * chosen.confusion)).sum(axis=0)
        found[1] += finite(2 * variance / apply(formula, chosen.confusion))
    return found


def _jumps(formula: Formula, point: RateBound, chosen: Selection, ranking: Ranking) -> FloatArray:
    """The plausible moves of the threshold, in the value, less the part that its variance knows."""
    slopes = slopes_of(formula, chosen.confusion)
    worth, (_, radius, entering) = (
        slopes[:2] - slopes[2:],
        entering_at(point, chosen.confusion, ranking),
    )
    std_error = np.nan_to_num(np.abs((worth * entering).sum(axis=0)) * radius / NEAR)
    if point.rate == "precision":
        return _far_moves(formula, point, chosen, ranking, 1.8 * std_error)
    last = point.cutoff(chosen, ranking).keys
    sums = ranking.reduce(Fold(partial(_tie_moves, point, radius, worth, last)))
    return np.fmax(np.divide(sums[2:], sums[:2]) - std_error, 0)


@np.errstate(all="ignore")
def _tie_moves(
    point: RateBound, radius: FloatArray, worth: FloatArray, last: IntArray, table: Table
) -> Columns:
    """A tie near the bound may truly lie on its other side, which moves the value all at once.

    These are the squares and the cubes of such moves, whose ratio is the size of the largest few.
    """
    ends, keys, pos, neg = table.steps
    of_pos, of_neg, last = by_step(table, *worth, last)
    moves = (of_pos * pos + of_neg * neg) * np.where(keys > last, 1, -1)
    moves = np.where(nearness(point, radius, table) > 0, moves, 0)
    down, up = np.maximum(-moves, 0), np.maximum(moves, 0)
    return [sum_steps(ends, term) for term in (down**2, up**2, down**2 * down, up**2 * up)]


def _far_moves(
    formula: Formula, point: RateBound, chosen: Selection, ranking: Ranking, known: FloatArray
) -> FloatArray:
    """Precision can linger near its bound. Try the cuts that surely meet it, and that may."""
    units, (positives, negatives) = unit_weights(ranking), ranking.totals
    moves = []
    for errors in (2.0, -2.0):
        tp, fp = ranking.reduce(
            Fold(partial(_last_above, point.bound, errors, units), join=np.maximum)
        )
        moved = Confusion(tp, fp, positives - tp, negatives - fp)
        move = apply(formula, moved) - apply(formula, chosen.confusion)
        moves.append(move - move.clip(-known, known) * (tp > 0))  # no slope leads to nobody
    return np.fmax([-np.fmin(*moves), np.fmax(*moves)], 0)


@np.errstate(all="ignore")
def _last_above(bound: float, errors: float, units: FloatArray, table: Table) -> FloatArray:
    """The tp and fp of the last step whose precision is so many standard errors above `bound`."""
    c, (of_pos, of_neg) = table.confusion, by_step(table, *units)
    noise = np.sqrt(bound * (1 - bound) * ((1 - bound) * of_pos + bound * of_neg) / (c.tp + c.fp))
    steps = np.flatnonzero(confusion.precision(c) >= bound + errors * noise)
    pieces = table.steps.ends.searchsorted(steps, "right")
    found = np.zeros((2, len(table.steps.ends)))
    np.maximum.at(found[0], pieces, c.tp[steps])
    np.maximum.at(found[1], pieces, c.fp[steps])
    return found
