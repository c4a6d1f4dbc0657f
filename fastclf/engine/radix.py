"""Second half of the sort: put one cache-sized range in exact order.

Two counting passes order the rows by a digit with about a hundred values to each row. The few rows
that share a digit and are out of order are then sorted on their own. Each round settles at least
ten more bits, so no input makes this worse than linear.
"""

import numpy as np

from fastclf.engine.digits import bit_length, digit, ruler
from fastclf.engine.jit import helper, int64, kernel, view
from fastclf.engine.types import Array, FloatArray, IntArray

_FEW = 24  # rows that insertion sorts faster
_ROW_BITS = 20  # entry: [ high half of the digit: 12 bits | row in the range: 20 bits ]
_ROW_MASK = np.uint32((1 << _ROW_BITS) - 1)


@helper
def _extremes(values: Array) -> tuple[int, int]:
    if not len(values):
        return 0, 0
    low = high = values[0]
    for i in range(len(values)):
        low = values[i] if values[i] < low else low
        high = values[i] if values[i] > high else high
    return int64(low), int64(high)


@helper
def _out_of_order(keys: IntArray, codes: Array, i: int) -> bool:
    """Whether row `i` belongs before row `i - 1`."""
    a, b = np.uint64(i - 1), np.uint64(i)
    if len(codes):
        return (codes[b] < codes[a]) | ((codes[b] == codes[a]) & (keys[b] < keys[a]))
    return keys[b] < keys[a]


@helper
def _insertion_sort(
    keys: IntArray, tags: Array, weights: FloatArray, codes: Array, start: int, stop: int
) -> None:
    for i in range(start + 1, stop):
        while i > start and _out_of_order(keys, codes, i):
            a, b = np.uint64(i - 1), np.uint64(i)
            keys[a], keys[b] = keys[b], keys[a]
            tags[a], tags[b] = tags[b], tags[a]
            if len(weights):
                weights[a], weights[b] = weights[b], weights[a]
            if len(codes):
                codes[a], codes[b] = codes[b], codes[a]
            i -= 1


@helper
def _order_by(digits: Array, half: int, counts: Array, entries: Array, order: Array) -> None:
    """Fill `order` with the rows in the order of their digits: by the low half, then the high."""
    size, mask, shift = 1 << half, np.uint32((1 << half) - 1), np.uint32(half)
    low, high = counts[:size], counts[size : 2 * size]
    for d in range(2 * size):
        counts[d] = 0
    for i in range(len(digits)):
        low[digits[i] & mask] += 1
        high[digits[i] >> shift] += 1
    low_start = high_start = 0
    for d in range(size):
        low[d], low_start = low_start, low_start + low[d]
        high[d], high_start = high_start, high_start + high[d]
    for i in range(len(digits)):
        value = digits[i]
        at = low[value & mask]
        low[value & mask] = at + 1
        entries[at] = value >> shift << _ROW_BITS | i
    for i in range(len(digits)):
        entry = entries[i]
        at = high[entry >> np.uint32(_ROW_BITS)]
        high[entry >> np.uint32(_ROW_BITS)] = at + 1
        order[at] = entry & _ROW_MASK


@helper
def _permute(
    keys: IntArray, tags: Array, weights: IntArray, codes: Array, order: Array, spare: IntArray
) -> None:
    """Reorder the columns. A row is first packed, so that fetching it misses the cache only once.

    spare   [ key: 64 bits ] [ code: 32 bits | tag: 32 bits ]
    """
    for i in range(len(keys)):
        spare[2 * i] = keys[i]
        spare[2 * i + 1] = (int64(codes[i]) << 32 if len(codes) else 0) | tags[i]
    for i in range(len(keys)):
        at = np.uint64(2) * order[i]
        keys[i], rest = spare[at], spare[at + np.uint64(1)]
        tags[i] = rest
        if len(codes):
            codes[i] = rest >> 32
    for i in range(len(weights)):
        spare[i] = weights[i]
    for i in range(len(weights)):
        weights[i] = spare[order[i]]


@kernel
def sort_rows(keys: IntArray, tags: Array, weights: FloatArray, codes: Array, octave: int) -> None:
    """Sort by code and then key, in place and stably. Over 2**20 rows must be in order already."""
    size, first = len(keys), int64(1)
    while first < size and not _out_of_order(keys, codes, first):
        first += 1
    if first >= size:
        return
    # One allocation: malloc keeps a single large chunk for reuse, but gives several back to the OS.
    room = np.empty(4 * size + (1 << 32 - _ROW_BITS), np.int64)
    spare, narrow = room, view(room[2 * size :], np.uint32)
    digits, entries, order = narrow[:size], narrow[size : 2 * size], narrow[2 * size : 3 * size]
    crowds, counts = narrow[3 * size : 4 * size], narrow[4 * size :]
    flags, words = view(spare, np.uint8), spare

    crowds[0], crowds[1], waiting = 0, size, 2
    while waiting:
        waiting -= 2
        start, stop = int64(crowds[waiting]), int64(crowds[waiting + 1])
        k, t, w, c = keys[start:stop], tags[start:stop], weights[start:stop], codes[start:stop]
        size, (low, high), (low_code, high_code) = stop - start, _extremes(k), _extremes(c)
        half = min((bit_length(size) + 8) // 2, 32 - _ROW_BITS)
        on = ruler(low, high, low_code, high_code, 2 * half, octave)
        octave = 0  # later rounds may be all about the keys near zero
        for i in range(size):
            digits[i] = digit(on, k[i], int64(c[i]) if len(c) else 0)
        _order_by(digits[:size], half, counts, entries, order)
        c = c[: size if low_code < high_code else 0]
        _permute(k, t, view(w, np.int64), c, order, spare)

        # Flag the rows out of order with SIMD, then pass the clean ones eight at a time.
        for i in range(1, size):
            flags[i] = _out_of_order(k, c, i)
        i, long = int64(1), _FEW + (1 << on.key_bits >> 3)
        while i < size:
            if not words[i >> 3]:
                i |= 7
            elif flags[i]:
                # A long segment among short ones had too few digits, so all of it goes again.
                whole = i + long < len(c) and c[i] == c[i + long]
                ignored = on.key_bits if whole else 0
                shared, a = digits[order[i]] >> ignored, i - 1
                while a and digits[order[a - 1]] >> ignored == shared:
                    a -= 1
                while i < size and digits[order[i]] >> ignored == shared:
                    i += 1
                if i - a <= _FEW:
                    _insertion_sort(k, t, w, c, a, i)
                else:
                    crowds[waiting], crowds[waiting + 1] = start + a, start + i
                    waiting += 2
            i += 1
