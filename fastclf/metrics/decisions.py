"""Metrics of the whole confusion matrix of predicted labels, and of the best few guesses."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from fastclf.engine.table import Confusion
from fastclf.engine.types import Array
from fastclf.errors import InputError, check_choice, warn
from fastclf.inputs import numbers
from fastclf.measures import confusion
from fastclf.measures.best import apply
from fastclf.measures.classes import standing
from fastclf.metrics.conventions import as_scores, as_weights, mean, warn_undefined
from fastclf.metrics.pairs import Pairs
from fastclf.metrics.targets import as_labels, as_target, column_classes

_DISTANCE_POWERS = {None: 0, "linear": 1, "quadratic": 2}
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
        return _accuracy_of_rows(hits, sample_weight, normalize)
    pairs = Pairs.of(y_true, y_pred, sample_weight)
    if pairs.kind == "multilabel-indicator":
        hits = numbers.row_sums(pairs.true.codes ^ pairs.predicted.codes) == 0
        return _accuracy_of_rows(hits, sample_weight, normalize)
    c = pairs.by_class(pairs.classes)
    return _accuracy(c.tp.sum(), c.fn.sum(), normalize)


def _is_text(labels: Any) -> bool:
    return (
        type(labels) is np.ndarray and labels.dtype.kind == "U" and labels.ndim == 1 <= len(labels)
    )


def _accuracy_of_rows(hits: Array, sample_weight: Any, normalize: bool) -> float:
    weights, _ = as_weights(sample_weight, hits, "y_pred")
    if len(weights):
        return _accuracy((weights * hits).sum(), (weights * ~hits).sum(), normalize)
    return _accuracy(np.count_nonzero(hits), np.count_nonzero(~hits), normalize)


def _accuracy(right: Any, wrong: Any, normalize: bool) -> float:
    none: Any = 0
    return float(confusion.accuracy(Confusion(right, none, wrong, none)) if normalize else right)


def top_k_accuracy_score(
    y_true: Any,
    y_score: Any,
    *,
    k: int = 2,
    normalize: bool = True,
    sample_weight: Any = None,
    labels: Any = None,
) -> float:
    """The share, or number, of rows whose label is among the best `k`. Later columns win ties."""
    if not isinstance(k, Integral) or k < 1:
        raise InputError(f"k must be a whole number of 1 or more, not {k!r}.")
    target, scores = as_target(y_true, "y_true"), as_scores(y_score, "y_score")
    numbers.check_lengths({"y_true": numbers.as_vector(target.codes, "y_true"), "y_score": scores})
    if scores.shape[1:] == (2,):
        raise InputError(f"Two classes take one score a row. {numbers.PROBA_HINT}")
    classes = column_classes(target, labels, scores.shape[1] if scores.ndim == 2 else 2)
    if k >= len(classes):
        warn_undefined(f"'k' ({k}) is no less than the number of classes, so every row is a hit.")
        hits = np.ones(len(scores), bool)
    elif scores.ndim == 1:
        threshold = 0.5 if scores.min() >= 0 and scores.max() <= 1 else 0
        hits = (scores > threshold) == target.rows_of(classes[1]).view(bool)
    else:
        place = standing(numbers.widened(scores), target.indices(classes))
        hits = place.above + place.tied_later < k
    return _accuracy_of_rows(hits, sample_weight, normalize)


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
    c = pairs.by_class(pairs.classes)
    if min(np.count_nonzero(c.tp + c.fp), np.count_nonzero(c.tp + c.fn)) < 2:
        return 0.0
    # Each class's own correlation, times its two spreads, is its part of the covariance.
    true, predicted = _spreads(c.tp + c.fn, c.tn + c.fp), _spreads(c.tp + c.fp, c.tn + c.fn)
    covariance = (np.nan_to_num(apply(confusion.mcc, c)) * true) @ predicted
    return float(covariance / np.sqrt((true @ true) * (predicted @ predicted)))


def _spreads(inside: Array, outside: Array) -> Array:
    """The standard deviation of being in each class, as a share of the largest."""
    spreads = np.sqrt(inside) * np.sqrt(outside)
    return spreads / spreads.max()


def cohen_kappa_score(
    y1: Any,
    y2: Any,
    *,
    labels: Any = None,
    weights: str | None = None,
    sample_weight: Any = None,
    replace_undefined_by: float = np.nan,
) -> float:
    """Agreement beyond chance. With `weights`, labels further apart disagree more."""
    check_choice("weights", weights, tuple(_DISTANCE_POWERS))
    if not isinstance(replace_undefined_by, Real) or abs(float(replace_undefined_by)) > 1:
        raise InputError(
            f"replace_undefined_by must be in [-1, 1] or NaN: {replace_undefined_by!r}."
        )
    observed = confusion_matrix(y1, y2, labels=labels, sample_weight=sample_weight).astype(float)
    first, second = observed.sum(axis=1, keepdims=True), observed.sum(axis=0)
    # The larger margin is the one divided, so that the product neither overflows nor vanishes.
    expected = np.maximum(first, second) / (first.sum() or 1) * np.minimum(first, second)
    places = np.arange(len(observed))
    distances = np.abs(places[:, None] - places)
    costs = (distances > 0) * distances ** _DISTANCE_POWERS[weights]
    if not (by_chance := (costs * expected).sum()):
        warn_undefined(
            "y1, y2 and labels have at most one label in common, so kappa is undefined and set to "
            f"replace_undefined_by, which is {replace_undefined_by}."
        )
        return replace_undefined_by
    return float(1 - (costs * observed).sum() / by_chance)
