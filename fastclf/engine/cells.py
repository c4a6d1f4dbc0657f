"""The two passes of a stable partition of one block: count each cell's rows, then move them.

    cell   piece x codes + (major x radix + minor)

`major` and `minor` are the rows' codes in two columns. With one column, `radix` is 0. Of all the
cells, only `cells - origin` have rows in some block. Loops are kept apart so that most run as SIMD.
"""

import numpy as np

from fastclf.engine.jit import helper, kernel
from fastclf.engine.rows import label_of
from fastclf.engine.types import Array, FloatArray, IntArray


@helper
def _find_cells(ends: Array, major: Array, minor: Array, radix: int, codes: int, at: Array) -> None:
    for i in range(len(at)):
        at[i] = np.uint32(major[i]) * np.uint32(radix) + minor[i]
    for s in range(1, len(ends)):
        for i in range(ends[s - 1], ends[s]):
            at[i] += s * codes


@kernel
def count(
    ends: Array,
    tags: Array,
    weights: FloatArray,
    major: Array,
    minor: Array,
    radix: int,
    codes: int,
    cells: IntArray,
    origin: int,
) -> tuple[Array, FloatArray]:
    """Where each of the cells would end, and its positive and negative weight."""
    size = 2 * len(ends) * codes  # a negative and a positive tally for each cell
    tally, weight = np.zeros(size, np.uint32), np.zeros(size if len(weights) else 0)
    at = np.empty(len(tags), np.uint32)
    _find_cells(ends, major, minor, radix, codes, at)
    for i in range(len(tags)):
        at[i] = 2 * at[i] + label_of(tags[i])
    for i in range(len(tags)):
        tally[at[i]] += 1
    for i in range(len(weights)):
        weight[at[i]] += weights[i]
    new_ends, sums, rows = np.empty(len(cells), np.uint32), np.empty((2, len(cells))), 0
    for piece in range(len(cells)):
        neg = 2 * (cells[piece] - origin)
        rows += tally[neg] + tally[neg + 1]
        new_ends[piece] = rows
        sums[0, piece] = weight[neg + 1] if len(weights) else tally[neg + 1]
        sums[1, piece] = weight[neg] if len(weights) else tally[neg]
    return new_ends, sums


@kernel
def move(
    ends: Array,
    keys: IntArray,
    tags: Array,
    weights: FloatArray,
    major: Array,
    minor: Array,
    radix: int,
    codes: int,
    cells: IntArray,
    origin: int,
    starts: Array,
    out_keys: IntArray,
    out_tags: Array,
    out_weights: FloatArray,
) -> Array:
    """Write each cell's rows from its start on. Returns where each row went."""
    cursors = np.empty(len(ends) * codes, np.uint32)
    for piece in range(len(cells)):
        cursors[cells[piece] - origin] = starts[piece]
    places = np.empty(len(tags), np.uint32)
    _find_cells(ends, major, minor, radix, codes, places)
    for i in range(len(tags)):
        cell = places[i]
        place = places[i] = cursors[cell]
        cursors[cell] = place + 1
    for i in range(len(tags)):
        out_tags[places[i]] = tags[i]
    for i in range(len(keys) if len(out_keys) else 0):
        out_keys[places[i]] = keys[i]
    for i in range(len(weights)):
        out_weights[places[i]] = weights[i]
    return places
