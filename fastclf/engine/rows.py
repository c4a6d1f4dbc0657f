"""Rows, as they come in and as the engine keeps them."""

from typing import NamedTuple

import numpy as np

from fastclf.engine.keys import Scale
from fastclf.engine.types import Array, FloatArray, IntArray, frozen

MAX_ROWS = 2**31 - 1  # what a tag can number

# An absent column is an empty one, so that one compiled kernel serves with it and without.
NO_CODES = frozen(np.empty(0, np.uint32))
NO_WEIGHTS = frozen(np.empty(0, np.float64))


class Codes(NamedTuple):
    """Each row's segment, as an integer in `low..high` that sorts as the segments should."""

    values: Array = NO_CODES
    low: int = 0
    high: int = 0


class Sample(NamedTuple):
    """One model's validated input: contiguous, no NaN, every weight positive and finite.

    `copies` says how many independent observations each row stands for, where that is not one.
    For aggregated counts it is `weights` itself.
    """

    labels: Array
    scores: Array
    scale: Scale
    weights: FloatArray = NO_WEIGHTS
    codes: Codes = Codes()
    copies: FloatArray = NO_WEIGHTS


class Rows(NamedTuple):
    """Our own copy of the rows, which ends up sorted by code and then by key.

    tag   [ input row number: 31 bits | label: 1 bit ]
    """

    keys: IntArray
    tags: Array
    weights: FloatArray
    codes: Array

    def cut(self, start: int, stop: int) -> "Rows":
        keys, tags, weights, codes = self
        return Rows(keys[start:stop], tags[start:stop], weights[start:stop], codes[start:stop])
