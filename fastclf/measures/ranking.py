"""Metrics of the whole ordering. Each kernel walks a block's steps, one piece after another."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fastclf.engine.jit import helper, kernel
from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Columns, Fold
from fastclf.engine.table import Table
from fastclf.engine.types import Array, FloatArray
from fastclf.errors import InputError
from fastclf.measures.registry import Influence, Recipe, divide, ratio, register


def _walk(table: Table, loop: Callable[..., FloatArray], *arguments: float) -> FloatArray:
    ends, _, pos, neg = table.steps
    return loop(ends, pos, neg, table.before, table.totals, *arguments)


@helper
def _unit(totals: FloatArray, s: int) -> float:
    """A factor that keeps a product of two weights finite. For ordinary weights it is exactly 1."""
    total = totals[0, s] + totals[1, s]
    return 1.0 if 1e-100 < total < 1e100 else 1.0 / total


@kernel
def ordered_pairs(
    ends: Array, pos: FloatArray, neg: FloatArray, before: FloatArray, totals: FloatArray
) -> FloatArray:
    """The weight of (positive, negative) pairs in the right order, and of all such pairs."""
    out, start = np.empty((2, len(ends))), np.uint32(0)
    for s in range(len(ends)):
        tp, fp = before[0, s], before[1, s]
        unit, right, tied, wrong = _unit(totals, s), 0.0, 0.0, 0.0
        tp *= unit
        for i in range(start, ends[s]):
            p, n = pos[i] * unit, neg[i]
            right, tied, wrong = right + n * tp, tied + n * p, wrong + p * fp
            tp, fp = tp + p, fp + n
        out[0, s], out[1, s] = right + tied / 2, right + tied + wrong
        start = ends[s]
    return out


def _placements(table: Table, auc: FloatArray, slope: float) -> tuple[FloatArray, FloatArray]:
    """DeLong's structural components: the share of the other class that a step beats, centred."""
    c, steps = table.confusion, table.steps
    positives, negatives = map(table.spread, table.totals)
    centre = table.spread(auc[table.segments])
    return (
        ((c.tn + 0.5 * steps.neg) / negatives - centre) * (slope / positives),
        ((c.tp - 0.5 * steps.pos) / positives - centre) * (slope / negatives),
    )


def _delong(columns: Columns, ranking: Ranking, slope: float = 1.0) -> Influence:
    return partial(_placements, auc=ratio(columns, ranking), slope=slope)


@register("ranking", closed_form="delong")
def roc_auc() -> Recipe:
    """Chance that a positive outranks a negative; a tie counts half."""
    return Recipe(Fold(_walk, (ordered_pairs,)), ratio, _delong)


@register("ranking", closed_form="delong", range=(-1.0, 1.0))
def gini() -> Recipe:
    """Twice the ROC AUC, minus one."""
    reduction = roc_auc().reduction
    return Recipe(reduction, lambda *found: 2 * ratio(*found) - 1, partial(_delong, slope=2.0))


@kernel
def _precisions(
    ends: Array, pos: FloatArray, neg: FloatArray, before: FloatArray, _: FloatArray
) -> FloatArray:
    out, start = np.empty((2, len(ends))), np.uint32(0)
    for s in range(len(ends)):
        tp, fp = before[0, s], before[1, s]
        area = positives = 0.0
        for i in range(start, ends[s]):
            tp, fp = tp + pos[i], fp + neg[i]
            area += pos[i] * (tp / (tp + fp))
            positives += pos[i]
        out[0, s], out[1, s] = area, positives
        start = ends[s]
    return out


@register("ranking")
def average_precision() -> Recipe:
    """Precision at each positive's score, averaged over the positives."""
    return Recipe(Fold(_walk, (_precisions,)), ratio)


@kernel
def _widest_gap(
    ends: Array, pos: FloatArray, neg: FloatArray, before: FloatArray, totals: FloatArray
) -> FloatArray:
    """The largest |tpr - fpr|, as a fraction over positives x negatives."""
    out, start = np.empty((2, len(ends))), np.uint32(0)
    for s in range(len(ends)):
        tp, fp = before[0, s], before[1, s]
        positives, negatives = totals[0, s] * _unit(totals, s), totals[1, s] * _unit(totals, s)
        gap, whole = 0.0, totals[0, s] * negatives
        for i in range(start, ends[s]):
            tp, fp = tp + pos[i], fp + neg[i]
            gap = max(gap, abs(tp * negatives - fp * positives))
        out[0, s], out[1, s] = min(gap, whole), whole
        start = ends[s]
    return out


@register("ranking", biased=True)
def ks() -> Recipe:
    """Kolmogorov-Smirnov: the largest gap between recall and false positive rate."""
    return Recipe(Fold(_walk, (_widest_gap,), np.maximum), ratio)


@kernel
def _roc_up_to(
    ends: Array,
    pos: FloatArray,
    neg: FloatArray,
    before: FloatArray,
    totals: FloatArray,
    tilt: float,
    limit: float,
) -> FloatArray:
    """Follow the ROC polyline until fpr + tilt x tpr = limit: the area below it, and its width."""
    out, start = np.empty((2, len(ends))), np.uint32(0)
    for s in range(len(ends)):
        tp, fp = before[0, s], before[1, s]
        positives, negatives = totals[0, s], totals[1, s]
        area = width = 0.0
        for i in range(start, ends[s]):
            x, y = fp / negatives, tp / positives
            if not x + tilt * y < limit:
                break
            dx, dy = neg[i] / negatives, pos[i] / positives
            share = min((limit - x - tilt * y) / (dx + tilt * dy), 1.0)
            area += share * dx * (y + 0.5 * share * dy)
            width += share * dx
            tp, fp = tp + pos[i], fp + neg[i]
        out[0, s], out[1, s] = (area, width) if min(positives, negatives) else (np.nan, np.nan)
        start = ends[s]
    return out


@register("ranking")
def partial_auc(fpr: float) -> Recipe:
    """ROC area up to a false positive rate, rescaled so that chance is 0.5 (McClish)."""
    if not 0 < fpr <= 1:
        raise InputError(f"partial_auc needs an fpr above 0 and at most 1, not {fpr}.")

    def finish(columns: Columns, _: Ranking) -> FloatArray:
        height, chance = divide(columns[0], columns[1]), fpr / 2
        return 0.5 * (1 + (height - chance) / (1 - chance))

    return Recipe(Fold(_walk, (_roc_up_to, 0.0, float(fpr))), finish)


@register("ranking", higher_is_better=False)
def equal_error_rate() -> Recipe:
    """The false positive rate where the ROC curve meets fpr = fnr."""
    return Recipe(Fold(_walk, (_roc_up_to, 1.0, 1.0)), lambda found, _: np.minimum(found[1], 1))
