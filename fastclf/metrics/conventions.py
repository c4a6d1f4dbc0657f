"""How scikit-learn treats numbers: scores are finite, and an undefined value brings a warning."""

import functools
import sys
from typing import Any

import numpy as np

from fastclf.engine.rows import NO_WEIGHTS
from fastclf.engine.types import Array, FloatArray
from fastclf.errors import InputTypeError, warn
from fastclf.inputs import numbers
from fastclf.inputs.faults import Fault


class UndefinedMetricWarning(UserWarning):
    """Where scikit-learn is loaded, warnings are instances of its class of this name too."""


@functools.cache
def _also(theirs: type[Warning]) -> type[Warning]:
    return type("UndefinedMetricWarning", (UndefinedMetricWarning, theirs), {})


def warn_undefined(message: str) -> None:
    loaded = sys.modules.get("sklearn.exceptions")
    warn(message, _also(loaded.UndefinedMetricWarning) if loaded else UndefinedMetricWarning)


def as_numbers(values: Any, name: str) -> Array:
    array = numbers.as_array(values)
    if array.dtype.kind == "O":
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputTypeError(f"{name!r} must be a dense array of numbers: {error}") from error
    return numbers.native(array, name)


def as_scores(values: Any, name: str, probabilities: bool = False) -> Array:
    """Finite numbers, as a vector or as a matrix of two or more columns."""
    scores = as_numbers(values, name)
    if scores.ndim != 2 or scores.shape[1] == 1:
        scores = numbers.as_vector(scores, name)
    flat = scores.ravel()
    low, high = (0.0, 1.0) if probabilities else (-numbers.LARGEST, numbers.LARGEST)
    nans, outside, _ = numbers.outliers(flat, low, high)
    if nans or outside:
        bad, cause = np.isnan(flat), "contains NaN"
        if not nans:
            bad, cause = np.isinf(flat), "contains infinity"
        if not bad.any():
            bad, cause = flat > 1, "contains values greater than 1"
        if not bad.any():
            bad, cause = flat < 0, "contains values less than 0"
        rows = np.asarray(bad.reshape(len(scores), -1).any(axis=1))
        fault = Fault.where(rows, flat, name, cause, "Fix or remove those rows.")
        raise fault._replace(example=flat.item(bad.argmax())).error()
    return scores


def as_weights(values: Any, rows: Array, other: str) -> tuple[FloatArray, bool]:
    """One weight for each of `rows`, or none; and whether any is zero."""
    if values is None:
        return NO_WEIGHTS, False
    name = "sample_weight"
    weights = numbers.as_vector(as_numbers(values, name), name).astype(np.float64, copy=False)
    numbers.check_lengths({"y_true": rows, other: rows, name: weights})
    nans, zeros, faults = numbers.check_weights(weights, name)
    if nans:
        faults = [Fault.where(np.isnan(weights), weights, name, "contains NaN", "Fix those rows.")]
    if faults:
        raise faults[0].error()
    if zeros is not None and zeros.all():
        raise numbers.no_weight(name)
    return weights, zeros is not None


def mean(values: FloatArray, weights: FloatArray | None, skip_nan: bool = False) -> float:
    """A value of no weight does not count, even if it is NaN."""
    counted = ~np.isnan(values) if skip_nan else np.ones(len(values), bool)
    if weights is not None and len(weights) and (weighty := counted & (weights > 0)).any():
        return float((values[weighty] * weights[weighty]).sum() / weights[weighty].sum())
    return float(values[counted].sum() / counted.sum()) if counted.any() else np.nan
