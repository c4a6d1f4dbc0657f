"""Curves, with scikit-learn's end points and orderings."""

from typing import Any

import numpy as np

from fastclf.engine.jit import kernel
from fastclf.engine.reduction import Columns
from fastclf.engine.table import Confusion, Table
from fastclf.engine.types import Array, BoolArray, FloatArray
from fastclf.errors import InputError, warn
from fastclf.measures import confusion
from fastclf.measures.best import Formula
from fastclf.metrics.conventions import as_scores, warn_undefined
from fastclf.metrics.sorting import sort
from fastclf.metrics.targets import Target, as_target


def _columns(
    target: Target, y_score: Any, pos_label: Any, sample_weight: Any, *formulas: Formula
) -> Columns:
    """The thresholds, strictest first, and each formula at them."""
    if target.kind != "binary" and (target.kind != "multiclass" or pos_label is None):
        raise InputError(f"{target.kind} format is not supported. Pass one class's labels.")
    labels = target.rows_of(target.positive(pos_label))

    def of_block(table: Table) -> Columns:
        with np.errstate(invalid="ignore"):
            return table.scale.decode(table.steps.keys), *(f(table.confusion) for f in formulas)

    return sort(labels, as_scores(y_score, "y_score"), sample_weight).tabulate(of_block)


def _tp(c: Confusion) -> FloatArray:
    return c.tp


def _fp(c: Confusion) -> FloatArray:
    return c.fp


@kernel
def _bends(tp: FloatArray, fp: FloatArray) -> BoolArray:
    """The ends, and the points whose step in differs from their step out."""
    keep = np.ones(len(tp), np.bool_)
    for i in range(len(tp) - 2):
        rise, run = tp[i + 2] - tp[i + 1], fp[i + 2] - fp[i + 1]
        keep[i + 1] = (rise != tp[i + 1] - tp[i]) | (run != fp[i + 1] - fp[i])
    return keep


def _beside_a_hit(tp: FloatArray) -> Array:
    """The indices of the ends, and of the points that `tp` changes next to."""
    keep = np.ones(len(tp), bool)
    keep[1:-1] = tp[:-2] != tp[2:]
    return np.flatnonzero(keep)


def _after(first: float, values: Array) -> FloatArray:
    return np.concatenate([[first], values], dtype=np.float64)


def confusion_matrix_at_thresholds(
    y_true: Any, y_score: Any, *, pos_label: Any = None, sample_weight: Any = None
) -> tuple[Array, Array, Array, Array, Array]:
    """`tns, fps, fns, tps, thresholds`, one entry for each distinct score, highest first."""
    cells = lambda c: c.tn, _fp, lambda c: c.fn, _tp
    target = as_target(y_true, "y_true")
    thresholds, tn, fp, fn, tp = _columns(target, y_score, pos_label, sample_weight, *cells)
    return tn, fp, fn, tp, thresholds


def roc_curve(
    y_true: Any,
    y_score: Any,
    *,
    pos_label: Any = None,
    sample_weight: Any = None,
    drop_intermediate: bool = True,
) -> tuple[Array, Array, Array]:
    """`fpr, tpr, thresholds`, from (0, 0) at an infinite threshold."""
    target = as_target(y_true, "y_true")
    thresholds, tp, fp = _columns(target, y_score, pos_label, sample_weight, _tp, _fp)
    if drop_intermediate:
        kept = np.flatnonzero(_bends(tp, fp))
        thresholds, tp, fp = thresholds[kept], tp[kept], fp[kept]
    if not fp[-1]:
        warn_undefined("No negative samples in y_true, so the false positive rate is NaN.")
    if not tp[-1]:
        warn_undefined("No positive samples in y_true, so the true positive rate is NaN.")
    fpr, tpr = _after(0, fp), _after(0, tp)
    fpr /= fp[-1] or np.nan
    tpr /= tp[-1] or np.nan
    return fpr, tpr, _after(np.inf, thresholds)


def precision_recall_curve(
    y_true: Any,
    y_score: Any,
    *,
    pos_label: Any = None,
    sample_weight: Any = None,
    drop_intermediate: bool = False,
) -> tuple[Array, Array, Array]:
    """`precision, recall, thresholds`, lowest threshold first, ending at precision 1, recall 0."""
    formulas = confusion.precision, confusion.recall, *[_tp] * bool(drop_intermediate)
    columns = _columns(as_target(y_true, "y_true"), y_score, pos_label, sample_weight, *formulas)
    kept = _beside_a_hit(columns[3]) if drop_intermediate else slice(None)
    thresholds, precision, recall = (column[kept] for column in columns[:3])
    if np.isnan(recall[-1]):
        warn("No positive class found in y_true, so recall is 1 at every threshold.")
        recall[:] = 1
    return _after(1, precision)[::-1], _after(0, recall)[::-1], thresholds[::-1]


def det_curve(
    y_true: Any,
    y_score: Any,
    pos_label: Any = None,
    sample_weight: Any = None,
    drop_intermediate: bool = False,
) -> tuple[Array, Array, Array]:
    """`fpr, fnr, thresholds`, lowest threshold first, over the stretch where both rates move."""
    target = as_target(y_true, "y_true")
    found = _columns(target, y_score, pos_label, sample_weight, confusion.fpr, confusion.fnr)
    if len(target.classes) != 2:
        raise InputError("Only one class is present in y_true, or over two: a DET curve needs two.")
    thresholds, fpr, fnr = map(_after, (np.inf, 0, 1), found)
    if drop_intermediate:
        kept = _beside_a_hit(fnr)
        thresholds, fpr, fnr = thresholds[kept], fpr[kept], fnr[kept]
    if np.isnan(fpr[-1]):
        fpr[0] = np.nan
    if np.isnan(fnr[-1]):
        fnr[0] = np.nan
    start, stop = np.count_nonzero(~(fpr > 0)) - 1, np.count_nonzero(fnr > 0) + 1
    return fpr[start:stop][::-1], fnr[start:stop][::-1], thresholds[start:stop][::-1]
