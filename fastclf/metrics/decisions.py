"""Metrics of the whole confusion matrix of predicted labels."""

from typing import Any

import numpy as np

from fastclf.engine.types import Array
from fastclf.errors import InputError, check_choice, warn
from fastclf.inputs import numbers
from fastclf.measures import confusion
from fastclf.measures.best import apply
from fastclf.metrics.conventions import as_weights, mean
from fastclf.metrics.pairs import Pairs
from fastclf.metrics.targets import as_labels

_SINGLE = "A single label was found in 'y_true' and 'y_pred'. Pass labels= to list them all."


def confusion_matrix(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    sample_weight: Any = None,
    normalize: str | None = None,
) -> Array:
    """Rows are true labels and columns predicted ones, sorted unless `labels` orders them."""
    check_choice("normalize", normalize, ("true", "pred", "all", None))
    pairs = Pairs.of(y_true, y_pred, sample_weight).single_label()
    shown = pairs.classes if labels is None else as_labels(labels)
    if not shown:
        raise InputError("'labels' should contain at least one label.")
    if not set(shown) & set(pairs.true.classes):
        raise InputError("At least one label specified must be in y_true.")
    if len(shown) == 1:
        warn(_SINGLE)
    matrix = pairs.matrix(shown)[:-1, :-1]
    if normalize is not None:
        totals = matrix.sum(axis={"true": 1, "pred": 0, "all": None}[normalize], keepdims=True)
        return matrix / np.where(totals, totals, 1)
    whole = sample_weight is None or numbers.as_array(sample_weight).dtype.kind in "biu"
    return matrix.astype(np.int64 if whole and matrix.max() < 2**53 else np.float64)


def accuracy_score(
    y_true: Any, y_pred: Any, *, normalize: bool = True, sample_weight: Any = None
) -> float:
    """The share, or number, of rows whose label (or whole set of labels) is right."""
    if _is_text(y_true) and _is_text(y_pred) and y_true.shape == y_pred.shape:
        hits = y_true == y_pred  # which is quicker than finding out what the classes are
        right, total = _tally(hits, as_weights(sample_weight, hits, "y_pred")[0])
    elif (pairs := Pairs.of(y_true, y_pred, sample_weight)).kind == "multilabel-indicator":
        hits = numbers.row_sums(pairs.true.codes ^ pairs.predicted.codes) == 0
        right, total = _tally(hits, pairs.weights)
    else:
        c = pairs.by_class(pairs.classes)
        right, total = c.tp.sum(), (c.tp + c.fn).sum()
    return float(right / total if normalize else right)


def _is_text(labels: Any) -> bool:
    return (
        type(labels) is np.ndarray and labels.dtype.kind == "U" and labels.ndim == 1 <= len(labels)
    )


def _tally(hits: Array, weights: Array) -> tuple[Any, Any]:
    return (weights[hits].sum(), weights.sum()) if len(weights) else (hits.sum(), len(hits))


def balanced_accuracy_score(
    y_true: Any, y_pred: Any, *, sample_weight: Any = None, adjusted: bool = False
) -> float:
    """The mean recall of the classes; if `adjusted`, rescaled so that chance is 0."""
    pairs = Pairs.of(y_true, y_pred, sample_weight).single_label()
    if len(pairs.classes) == 1:
        warn(_SINGLE)
    recalls = apply(confusion.recall, pairs.by_class(pairs.classes))
    count = np.count_nonzero(recalls == recalls)
    if count < len(recalls):
        warn("y_pred contains classes not in y_true")
    score = np.float64(mean(recalls, None, skip_nan=True))
    return float((score - 1 / count) / (1 - 1 / count) if adjusted else score)


def matthews_corrcoef(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> float:
    """Gorodkin's correlation for any number of classes. It is 0 where either side is constant."""
    pairs = Pairs.of(y_true, y_pred, sample_weight).single_label()
    if len(pairs.classes) == 1:
        warn(_SINGLE)
    cells = np.array(pairs.by_class(pairs.classes))
    tp, fp, fn, tn = cells / (cells[0] + cells[2]).sum()
    if min(np.count_nonzero(tp + fp), np.count_nonzero(tp + fn)) < 2:
        return 0.0
    spread = ((tp + fp) @ (tn + fn)) * ((tp + fn) @ (tn + fp))
    return float((tp @ tn - fp @ fn) / np.sqrt(spread))
