"""Number the distinct values of a 64-bit column."""

from collections.abc import Callable

import numpy as np

from fastclf.engine import threads
from fastclf.engine.jit import helper, int64, kernel, prefetch
from fastclf.engine.types import Array, IntArray, frozen

_AHEAD = 16  # rows between asking for a slot and reading it


@helper
def _slot(value: int, bits: int) -> np.uint64:
    mixed = np.uint64(value) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return mixed >> np.uint64(64 - bits) << np.uint64(1)


@helper
def _find(slots: IntArray, bits: int, value: int) -> np.uint64:
    """Linear probing over pairs of [ value | its number + 1, or 0 if the slot is free ]."""
    at = _slot(value, bits)
    while slots[at + np.uint64(1)] and slots[at] != value:
        at = (at + np.uint64(2)) & np.uint64(len(slots) - 1)
    return at


@helper
def _fill(
    values: IntArray,
    codes: Array,
    slots: IntArray,
    bits: int,
    firsts: Array,
    start: int,
    count: int,
) -> tuple[int, int]:
    for i in range(np.uint64(start), np.uint64(len(values))):
        if bits > 14 and i + _AHEAD < len(values):
            prefetch(slots, _slot(values[i + np.uint64(_AHEAD)], bits))
        at = _find(slots, bits, values[i])
        if not slots[at + np.uint64(1)]:
            if count == len(firsts):
                return int64(i), count
            firsts[count] = i
            count += 1
            slots[at], slots[at + np.uint64(1)] = values[i], count
        codes[i] = slots[at + np.uint64(1)] - 1
    return len(values), count


@kernel
def _number(values: IntArray, codes: Array) -> IntArray:
    """Write each row's number, in order of first appearance. Returns those first rows."""
    bits, done, count = int64(8), int64(0), int64(0)
    firsts = np.empty(0, np.int64)
    while done < len(values):
        bits += 2
        slots, known = np.zeros(2 << bits, np.int64), firsts
        # Small tables stay nearly empty, since a second probe costs a mispredicted branch.
        firsts = np.empty(1 << bits - (3 if bits < 18 else 1), np.int64)
        for number in range(count):
            firsts[number] = known[number]
            at = _find(slots, bits, values[known[number]])
            slots[at], slots[at + np.uint64(1)] = values[known[number]], number + 1
        done, count = _fill(values, codes, slots, bits, firsts, done, count)
    return firsts[:count]


@kernel
def _renumber(codes: Array, new: Array) -> None:
    for i in range(len(codes)):
        codes[i] = new[codes[i]]


def factorize(values: IntArray, order: Callable[[IntArray], Array]) -> tuple[Array, IntArray]:
    """Each row's code, and one row that has each code. `order` sorts such rows, as an argsort."""
    values, size = frozen(values), len(values)
    codes, stripes = np.empty(size, np.uint32), threads.stripes(size)
    local = threads.run(lambda at: _number(values[at], codes[at]) + at.start, stripes, size)
    candidates = np.concatenate(local)
    merged = np.empty(len(candidates), np.uint32)
    firsts = candidates[_number(frozen(values[candidates]), merged)]
    ordered = order(firsts)
    ranks = np.empty(len(firsts), np.uint32)
    ranks[ordered] = np.arange(len(firsts))
    tables = np.split(ranks[merged], np.cumsum([len(rows) for rows in local[:-1]], dtype=int))
    threads.run(lambda i: _renumber(codes[stripes[i]], tables[i]), range(len(stripes)), size)
    return codes, firsts[ordered]
