"""The one pass that a numeric label column usually needs."""

from typing import Any

import numpy as np

from fastclf.engine import threads
from fastclf.engine.jit import kernel
from fastclf.engine.types import Array, frozen
from fastclf.inputs.numbers import widened


@kernel
def _first_two(values: Array) -> tuple[Any, Any]:
    first = values[0]
    for i in range(len(values)):
        if values[i] != first:
            return max(first, values[i]), min(first, values[i])
    return first, first


@kernel
def mark(values: Array, high: Any, low: Any, is_high: Array) -> tuple[int, int]:
    """Fill `is_high`, and count the rows that hold each of the two values."""
    highs = lows = 0
    for i in range(len(values)):
        is_high[i] = values[i] == high
        highs += values[i] == high
        lows += values[i] == low
    return highs, lows


def two_values(values: Array) -> tuple[Array, dict[Any, int]] | None:
    """Which rows hold the greater value, and the count of each, greater first.

    None if there are more than two values, or NaN.
    """
    size = len(values)
    if values.dtype.kind == "b":
        is_high = frozen(values.view(np.uint8))
        if size > 100_000 and is_high.max() <= 1:  # as good as marked already
            highs = int(np.count_nonzero(values))
            return is_high, {v: n for v, n in ((True, highs), (False, size - highs)) if n}
    values = frozen(widened(values))
    high, low = _first_two(values)
    if values.dtype.char == "L":  # as Python integers they would be compared as floats
        high, low = np.uint64(high), np.uint64(low)
    is_high = np.empty(size, np.uint8)
    counts = threads.striped(lambda at: mark(values[at], high, low, is_high[at]), size)
    highs, lows = counts[0] if len(counts) == 1 else map(sum, zip(*counts, strict=True))
    seen = {high: highs, low: lows}
    return (is_high, seen) if sum(seen.values()) == size else None
