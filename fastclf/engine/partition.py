"""First half of the sort: deal rows into ordered ranges that fit the cache."""

import itertools

import numpy as np

from fastclf.engine import threads
from fastclf.engine.digits import Ruler, digit, ruler
from fastclf.engine.jit import helper, int64, kernel, prefetch
from fastclf.engine.keys import KEYS, unfold
from fastclf.engine.rows import Codes, Rows, Sample
from fastclf.engine.types import Array, FloatArray, IntArray, frozen

BLOCK_ROWS = 60_000  # near a power of two, every range would start in the same cache set: 3x slower
OVERSIZE = 4  # a range of more blocks' worth of rows than this is dealt again
_BATCH = 1024  # rows whose digits are worked out at once, with SIMD, in the first-level cache


def is_one_block(rows: int) -> bool:
    """Whether dealing would cost more than the cache misses that it saves."""
    return rows <= 2 * BLOCK_ROWS


def partition(sample: Sample) -> list[Rows]:
    """The rows as consecutive ranges of the final order. No tie straddles two ranges."""
    size = len(sample.scores)
    labels, scores, scale, weights, codes, *_ = sample
    rows = Rows(
        np.empty(size, np.int64),
        np.empty(size, np.uint32),
        np.empty(len(weights)),
        np.empty(len(codes.values), np.uint32),
    )
    if is_one_block(size):
        copy_rows(
            frozen(scores.view(scale.bits)), frozen(labels), scale.sign, scale.flip, *rows[:2]
        )
        rows.weights[:] = weights
        np.subtract(codes.values, codes.low, out=rows.codes, dtype=np.int64, casting="unsafe")
        return [rows]
    low = high = 0  # with many segments to each range, the codes alone place a row
    if codes.high - codes.low < 8 * size // BLOCK_ROWS:
        # The ruler only has to suit most rows, so a probe without its extremes sets it.
        probe = np.sort(scale.encode(scores[:: size // 509 + 1].copy()))
        low, high = probe[[len(probe) // 256, ~(len(probe) // 256)]].tolist()
    ends = _deal(sample, low, high, rows)
    return [rows.cut(start, stop) for start, stop in itertools.pairwise([0, *ends])]


def _deal(sample: Sample, low: int, high: int, out: Rows) -> list[int]:
    """Fill `out` range by range, keeping the rows' order within each. Returns the ranges' ends."""
    labels, scores, scale, weights, codes, *_ = sample
    size = len(scores)
    bits = min((size // BLOCK_ROWS).bit_length() + 7, 16)
    on = ruler(low, high, codes.low, codes.high, bits, scale.octave)
    scores, labels = frozen(scores.view(scale.bits)), frozen(labels)
    weights, values = frozen(weights), frozen(codes.values)
    stripes = threads.stripes(size)

    def count(at: slice) -> Array:
        digits, counts = np.empty(_BATCH, np.uint32), np.zeros(1 << bits, np.uint32)
        _count(scores[at], values[at], scale.sign, scale.flip, on, digits, counts)
        return counts

    # Past some hundreds of ranges the scatter slows down more than larger ranges would.
    target = min(max(size // 500, BLOCK_ROWS), 2 * BLOCK_ROWS)
    range_of, cursors, ends = _plan(np.array(threads.run(count, stripes, size)), target)

    def scatter(stripe: int) -> None:
        at, own = stripes[stripe], cursors[stripe].copy()  # in cache lines that no thread shares
        source = scores[at], labels[at], weights[at], values[at]
        _scatter(*source, at.start, scale.sign, scale.flip, on, range_of, own, *out)

    threads.run(scatter, range(len(stripes)), size)
    ranges = itertools.pairwise([0, *ends.tolist()])
    return [start + end for start, stop in ranges for end in _refine(out, start, stop)]


def _refine(rows: Rows, start: int, stop: int) -> list[int]:
    """Deal a crowded range again, on its exact extremes, unless it is one big tie."""
    if stop - start <= OVERSIZE * BLOCK_ROWS:
        return [stop - start]
    rows = rows.cut(start, stop)
    low, high = threads.extremes(rows.keys)
    codes = threads.extremes(rows.codes) if len(rows.codes) else (0, 0)
    if low == high and codes[0] == codes[1]:
        return [stop - start]
    keys, tags, weights, values = threads.run(np.copy, rows, stop - start)
    return _deal(Sample(tags, keys, KEYS, weights, Codes(values, *codes)), low, high, rows)


def _plan(counts: Array, target: int) -> tuple[Array, Array, IntArray]:
    """Group digits into ranges of about `target` rows, and say where each stripe writes."""
    sizes = counts.sum(axis=0, dtype=np.int64)
    used = np.flatnonzero(sizes)
    # A digit goes where its middle row would, which leaves a crowded one a range to itself.
    places = (sizes.cumsum() - sizes // 2)[used] // target
    firsts = used[np.diff(places, prepend=-1) > 0]
    firsts[0] = 0
    range_of = np.arange(len(firsts), dtype=np.uint16).repeat(np.diff(firsts, append=len(sizes)))
    shares = np.add.reduceat(counts, firsts, axis=1, dtype=np.int64).T  # range by stripe
    ends = shares.cumsum().reshape(shares.shape)
    return range_of, (ends - shares).T.astype(np.uint32, order="C"), ends[:, -1]


@kernel
def copy_rows(
    scores: Array, labels: Array, sign: int, flip: int, keys: IntArray, tags: Array
) -> None:
    for i in range(len(scores)):
        keys[i] = unfold(int64(scores[i]), sign) ^ flip
        tags[i] = i << 1 | labels[i]


@helper
def _digits(scores: Array, codes: Array, sign: int, flip: int, on: Ruler, digits: Array) -> None:
    if len(codes) and on.low == on.high:  # every key has the same digit, so none need be read
        for i in range(len(codes)):
            digits[i] = digit(on, on.low, int64(codes[i]))
    else:
        for i in range(len(scores)):
            key = unfold(int64(scores[i]), sign) ^ flip
            digits[i] = digit(on, key, int64(codes[i]) if len(codes) else 0)


@kernel
def _count(
    scores: Array, codes: Array, sign: int, flip: int, on: Ruler, digits: Array, counts: Array
) -> None:
    for start in range(0, len(scores), _BATCH):
        batch = scores[start : start + _BATCH]
        _digits(batch, codes[start : start + _BATCH], sign, flip, on, digits)
        for i in range(len(batch)):
            counts[digits[i]] += 1


@kernel
def _scatter(
    scores: Array,
    labels: Array,
    weights: FloatArray,
    codes: Array,
    first_row: int,
    sign: int,
    flip: int,
    on: Ruler,
    range_of: Array,
    cursors: Array,
    out_keys: IntArray,
    out_tags: Array,
    out_weights: FloatArray,
    out_codes: Array,
) -> None:
    keys = np.empty(_BATCH, np.int64)
    tags, at = np.empty(_BATCH, np.uint32), np.empty(_BATCH, np.uint32)
    fresh = labels.itemsize == 1  # else they are tags already, from an earlier deal
    for start in range(0, len(scores), _BATCH):
        stop = start + _BATCH
        batch, label, code = scores[start:stop], labels[start:stop], codes[start:stop]
        weight = weights[start:stop]
        _digits(batch, code, sign, flip, on, at)
        # Short loops, because a store whose address is two lookups away stalls the loads after it.
        for i in range(len(batch)):
            keys[i] = unfold(int64(batch[i]), sign) ^ flip
            tags[i] = (first_row + start + i) << 1 | label[i] if fresh else label[i]
        for i in range(len(batch)):
            at[i] = range_of[at[i]]
        for i in range(len(batch)):
            target = at[i]
            to = at[i] = cursors[target]
            cursors[target] = to + 1
            _put(out_keys, to, keys[i])
            _put(out_tags, to, tags[i])
        for i in range(len(weight)):
            _put(out_weights, at[i], weight[i])
        for i in range(len(code)):
            _put(out_codes, at[i], code[i] - on.low_code if fresh else code[i])


@helper
def _put(column: Array, at: int, value: float) -> None:
    """The CPU cannot foresee hundreds of write streams, so each asks for its next cache line."""
    column[at] = value
    prefetch(column, at + 16)
