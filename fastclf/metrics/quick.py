"""The AUC of a small, plain input: the engine's own kernels, chained without its bookkeeping.

At a thousand rows the Python between the kernels would take three times as long as they do.
"""

import math
from typing import Any

import numpy as np

from fastclf.engine.block import class_sums, count_steps
from fastclf.engine.jit import kernel
from fastclf.engine.keys import Scale
from fastclf.engine.partition import copy_rows, is_one_block
from fastclf.engine.radix import sort_rows
from fastclf.engine.table import tally
from fastclf.engine.types import Array
from fastclf.inputs.numbers import LARGEST, count_outliers
from fastclf.inputs.two_values import mark
from fastclf.measures.ranking import ordered_pairs

_LABELS = frozenset(map(np.dtype, "?bBhilqfd"))
_SCALES = {np.dtype(code): Scale.of(np.dtype(code)) for code in "fd"}


@kernel
def _auc(y_true: Array, scores: Array, bits: Array, sign: int, flip: int, octave: int) -> float:
    size = len(y_true)
    labels, keys, tags = (
        np.empty(size, np.uint8),
        np.empty(size, np.int64),
        np.empty(size, np.uint32),
    )
    ones, zeros = mark(y_true, 1, 0, labels)
    nans, infinite, _ = count_outliers(scores, -LARGEST, LARGEST)
    if ones + zeros < size or not ones or not zeros or nans or infinite:
        return np.nan
    no_weights, ends = np.empty(0), np.empty(1, np.uint32)
    ends[0] = size
    copy_rows(bits, labels, sign, flip, keys, tags)
    sort_rows(keys, tags, no_weights, ends[:0], octave)
    steps, _, sums = tally(ends, keys, tags, no_weights, count_steps(ends, keys))
    totals = class_sums(ends, tags, no_weights)
    pairs = ordered_pairs(steps, sums[0], sums[1], np.zeros((2, 1)), totals)
    return pairs[0, 0] / pairs[1, 0]


def quick_auc(y_true: Any, y_score: Any) -> float:
    """NaN for all but arrays of 0/1 labels and finite floats; the full path then takes over."""
    if type(y_true) is not np.ndarray or type(y_score) is not np.ndarray:
        return math.nan
    scale, size = _SCALES.get(y_score.dtype), y_score.size
    plain = y_true.dtype in _LABELS and y_true.shape == y_score.shape == (size,)
    if not (scale and plain and is_one_block(size)):
        return math.nan
    y_true, y_score = np.ascontiguousarray(y_true), np.ascontiguousarray(y_score)
    return _auc(y_true, y_score, y_score.view(scale.bits), scale.sign, scale.flip, scale.octave)
