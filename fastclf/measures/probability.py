"""Metrics that read a score as the probability of the positive class."""

import math
from collections.abc import Callable

import numpy as np

from fastclf.engine.jit import kernel
from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Columns, Fold
from fastclf.engine.table import Table
from fastclf.engine.types import Array, FloatArray
from fastclf.errors import InputError
from fastclf.measures.bins import ByWeight
from fastclf.measures.registry import Influence, Recipe, divide, ratio, register

Loss = Callable[[FloatArray], FloatArray]
"""What a row costs, from the probability that the model gave to its true class."""

MAX_ECE_BINS = 1000


def squared_loss(truth: FloatArray) -> FloatArray:
    return np.square(1 - truth)


def logarithmic_loss(truth: FloatArray) -> FloatArray:
    with np.errstate(divide="ignore"):
        return -np.log(truth)


def _losses(table: Table, loss: Loss) -> tuple[FloatArray, FloatArray]:
    scores = table.scale.numbers(table.steps.keys)
    return loss(scores), loss(1 - scores)


@kernel
def _weigh(
    ends: Array, pos: FloatArray, neg: FloatArray, if_pos: FloatArray, if_neg: FloatArray
) -> FloatArray:
    out, start = np.empty((2, len(ends))), np.uint32(0)
    for s in range(len(ends)):
        cost = weight = 0.0
        for i in range(start, ends[s]):  # an infinite loss that no row suffers costs nothing
            cost += pos[i] * (if_pos[i] if pos[i] else 0) + neg[i] * (if_neg[i] if neg[i] else 0)
            weight += pos[i] + neg[i]
        out[0, s], out[1, s], start = cost, weight, ends[s]
    return out


def _total_loss(table: Table, loss: Loss) -> FloatArray:
    ends, _, pos, neg = table.steps
    return _weigh(ends, pos, neg, *_losses(table, loss))


def _mean_of(loss: Loss) -> Recipe:
    def influence(columns: Columns, ranking: Ranking) -> Influence:
        means, weights = ratio(columns, ranking), columns[1]

        def of(table: Table) -> tuple[FloatArray, FloatArray]:
            mean, weight = (table.spread(values[table.segments]) for values in (means, weights))
            if_pos, if_neg = _losses(table, loss)
            return (if_pos - mean) / weight, (if_neg - mean) / weight

        return of

    return Recipe(Fold(_total_loss, (loss,)), ratio, influence)


@register("probability", higher_is_better=False)
def brier() -> Recipe:
    """Mean squared distance between probability and outcome."""
    return _mean_of(squared_loss)


@register("probability", higher_is_better=False, range=(0.0, math.inf))
def log_loss() -> Recipe:
    """Mean negative log-likelihood, unclipped: one certain mistake makes it infinite."""
    return _mean_of(logarithmic_loss)


@register("probability", higher_is_better=False, biased=True)
def ece(bins: float = 10) -> Recipe:
    """Expected calibration error: mean |score - response rate| over equal-weight bins."""
    if not 1 <= bins <= MAX_ECE_BINS or bins != int(bins):
        raise InputError(f"ece needs a whole number of bins from 1 to {MAX_ECE_BINS}, not {bins}.")
    binning = ByWeight.equal(int(bins), scores=True)

    def finish(columns: Columns, _: Ranking) -> FloatArray:
        pos, neg, score_sum = binning.bins(columns)[:3]
        return divide(np.abs(score_sum - pos).sum(axis=1), (pos + neg).sum(axis=1))

    return Recipe(binning, finish)
