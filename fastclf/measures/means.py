"""Weighted means that skip what is undefined: of groups in segments, or of segments."""

from typing import NamedTuple

import numpy as np

from fastclf.engine.jit import kernel
from fastclf.engine.types import FloatArray, IntArray


class Mean(NamedTuple):
    """For each target: the mean, its total weight, and how many values it used and skipped."""

    value: FloatArray
    weight: FloatArray
    used: FloatArray
    skipped: FloatArray


def mean(values: FloatArray, weights: FloatArray, targets: IntArray, count: int) -> Mean:
    """`targets` says which of `count` means each value goes into: -1 for none."""
    return Mean(*_add_up(values, weights, targets, count))


@kernel
def _add_up(values: FloatArray, weights: FloatArray, targets: IntArray, count: int) -> FloatArray:
    sums = np.zeros((4, count))
    for i in range(len(values)):
        target, defined = targets[i], values[i] == values[i]
        if target >= 0:
            weight = weights[i] * defined
            sums[0, target] += (values[i] if weight else 0.0) * weight
            sums[1, target] += weight
            sums[2, target] += defined
            sums[3, target] += not defined
    for target in range(count):
        sums[0, target] /= sums[1, target]
    return sums
