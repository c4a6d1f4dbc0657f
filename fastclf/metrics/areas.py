"""Areas under curves, for binary, multiclass and multilabel targets."""

import math
from numbers import Real
from typing import Any

import numpy as np

from fastclf.engine.keys import Scale
from fastclf.engine.ranking import MemoryRanking, rank
from fastclf.engine.rows import Codes, Sample
from fastclf.engine.types import Array, FloatArray
from fastclf.errors import InputError, check_choice, warn
from fastclf.inputs import numbers
from fastclf.measures import ranking as formulas
from fastclf.measures.registry import Recipe
from fastclf.metrics.conventions import as_numbers, as_scores, as_weights, mean, warn_undefined
from fastclf.metrics.quick import quick_auc
from fastclf.metrics.sorting import ask_each_column, sort, sort_cells, sort_each_row
from fastclf.metrics.targets import Target, as_target, check_pos_label, column_classes

_AVERAGES = ("macro", "micro", "weighted", "samples", None)
_AUC, _AP = formulas.roc_auc(), formulas.average_precision()


def auc(x: Any, y: Any) -> float:
    """The trapezoid area under any curve whose `x` only rises or only falls."""
    x, y = (numbers.as_vector(as_numbers(v, name), name) for v, name in ((x, "x"), (y, "y")))
    if numbers.check_lengths({"x": x, "y": y}) < 2:
        raise InputError(f"At least 2 points are needed for an area, but there are {len(x)}.")
    widths = np.subtract(x[1:], x[:-1], dtype=np.float64)
    falls = widths.min() < 0
    if falls and widths.max() > 0:
        raise InputError(f"x is neither increasing nor decreasing : {x}. Sort the points by x.")
    area = float((widths * np.add(y[1:], y[:-1], dtype=np.float64)).sum()) / 2
    return -area if falls else area


def roc_auc_score(
    y_true: Any,
    y_score: Any,
    *,
    average: str | None = "macro",
    sample_weight: Any = None,
    max_fpr: float | None = None,
    multi_class: str = "raise",
    labels: Any = None,
) -> Any:
    """Area under the ROC curve. The greater of two labels is the positive one."""
    check_choice("average", average, _AVERAGES)
    check_choice("multi_class", multi_class, ("raise", "ovr", "ovo"))
    recipe = _AUC
    if max_fpr is not None and max_fpr != 1:
        if not isinstance(max_fpr, Real) or not 0 < max_fpr < 1:
            raise InputError(f"max_fpr must be in the range (0, 1], not {max_fpr!r}.")
        recipe = formulas.partial_auc(float(max_fpr))
    elif sample_weight is None and (value := quick_auc(y_true, y_score)) == value:
        return value
    target, scores = as_target(y_true, "y_true"), as_scores(y_score, "y_score")
    kind = target.kind
    if kind == "binary" and (scores.ndim == 1 or scores.shape[1] == 2):
        return _area(recipe, sort(target.rows_of(target.classes[-1]), scores, sample_weight)).item()
    indicator = target.codes
    if kind != "multilabel-indicator":
        if recipe is not _AUC:
            raise InputError("Partial AUC computation not available in multiclass setting.")
        classes = _multiclass_labels(target, scores, labels, multi_class, average)
        if multi_class == "ovo":
            return _one_vs_one(target, classes, scores, average, sample_weight)
        indicator = target.one_hot(classes)
    return _averaged(recipe, indicator, scores, average, sample_weight)


def average_precision_score(
    y_true: Any,
    y_score: Any,
    *,
    average: str | None = "macro",
    pos_label: Any = 1,
    sample_weight: Any = None,
) -> Any:
    """Precision averaged over the positives. It is 0, with a warning, where there are none."""
    check_choice("average", average, _AVERAGES)
    target, scores = as_target(y_true, "y_true"), as_scores(y_score, "y_score")
    if target.kind == "binary":
        check_pos_label(pos_label, target.classes)
        return _area(_AP, sort(target.rows_of(pos_label), scores, sample_weight)).item()
    if pos_label != 1:
        raise InputError(f"Parameter pos_label is fixed to 1 for {target.kind} y_true. Omit it.")
    indicator = target.one_hot(target.classes) if target.kind == "multiclass" else target.codes
    return _averaged(_AP, indicator, scores, average, sample_weight)


def _area(recipe: Recipe, ranking: MemoryRanking) -> FloatArray:
    return _settled(recipe, recipe.finish(ranking.reduce(recipe.reduction), ranking))


def _settled(recipe: Recipe, values: FloatArray) -> FloatArray:
    """With scikit-learn's warning, and its value, for an area that is undefined."""
    if not math.isnan(values.item() if len(values) == 1 else values.sum()):
        return values
    if recipe is _AP:
        warn("No positive class found in y_true, so average precision is 0.")
        return np.nan_to_num(values)
    warn_undefined("Only one class is present in y_true. The ROC AUC is then NaN.")
    return values


def _averaged(
    recipe: Recipe, indicator: Array, scores: Array, average: str | None, weight: Any
) -> Any:
    if average == "samples":
        weights, _ = as_weights(weight, indicator, "y_score")
        return mean(_area(recipe, sort_each_row(indicator, scores)), weights)
    if average == "micro":
        return _area(recipe, sort_cells(indicator, scores, weight)).item()

    def area_and_support(ranking: MemoryRanking) -> tuple[FloatArray, FloatArray]:
        return recipe.finish(ranking.reduce(recipe.reduction), ranking), ranking.totals[0]

    values, support = np.hstack(ask_each_column(area_and_support, indicator, scores, weight))
    if average == "weighted":
        return mean(_settled(recipe, values), support) if support.any() else 0.0
    return _settled(recipe, values) if average is None else mean(_settled(recipe, values), None)


def _multiclass_labels(
    target: Target, scores: Array, labels: Any, multi_class: str, average: str | None
) -> list[Any]:
    """The class of each score column."""
    if multi_class == "raise":
        raise InputError("multi_class must be in ('ovo', 'ovr') when there are over two classes.")
    if scores.ndim != 2:
        raise InputError("`y_score` needs to be of shape `(n_samples, n_classes)` for multiclass.")
    numbers.check_lengths({"y_true": target.codes, "y_score": scores})
    if np.abs(numbers.row_sums(scores) - 1).max() > 1.001e-5:
        raise InputError("Target scores need to be probabilities: each row must sum up to 1.0.")
    if average is None and multi_class == "ovo":
        raise NotImplementedError("average=None is not implemented for multi_class='ovo'.")
    check_choice(
        "average", average, ("macro", "weighted", *["micro", None] * (multi_class == "ovr"))
    )
    return column_classes(target, labels, scores.shape[1])


def _one_vs_one(
    target: Target, classes: list[Any], scores: Array, average: str | None, weight: Any
) -> float:
    """Hand and Till's mean. Each class's rows meet each other class's in a segment of their own."""
    if weight is not None:
        raise InputError("sample_weight is not supported for multiclass one-vs-one ROC AUC.")
    count, own = len(target.classes), target.indices(target.classes)
    if count == 1:
        return math.nan
    sizes, values, shares = np.bincount(own), [], []
    for i, label in enumerate(target.classes):
        column, mine = scores[:, classes.index(label)], own == i
        rivals = np.delete(np.arange(count, dtype=np.uint32), i)
        paired = np.concatenate([np.tile(column[mine], count - 1), column[~mine]])
        codes = Codes(np.concatenate([rivals.repeat(sizes[i]), own[~mine]]), 0, count - 1)
        is_mine = (np.arange(len(paired)) < sizes[i] * (count - 1)).view(np.uint8)
        values.append(
            _area(_AUC, rank(Sample(is_mine, paired, Scale.of(paired.dtype), codes=codes)))
        )
        shares.append(sizes[i] + sizes[rivals])
    return mean(np.concatenate(values), np.concatenate(shares) if average == "weighted" else None)
