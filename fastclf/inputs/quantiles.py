"""Exact quantiles of int64 keys that may come in batches, in memory that does not grow."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fastclf.engine import threads
from fastclf.engine.jit import kernel
from fastclf.engine.keys import BEST_KEY, WORST_KEY
from fastclf.engine.types import Array, IntArray, frozen

KeyBatches = Callable[[], Iterable[IntArray]]
"""Gives all the keys, batch by batch, as often as it is called."""

Span = tuple[int, int]  # both ends included

_BITS = 16  # of a quantile, settled by each pass


def survey(keys: KeyBatches, spans: list[Span]) -> list[tuple[int, int, int]]:
    """The least and the greatest key in each span, and how many keys it has."""
    if not spans:
        return []
    found = np.array(_scan(keys, _within, spans) or [[(WORST_KEY, BEST_KEY, 0)] * len(spans)])
    columns = found[..., 0].min(axis=0), found[..., 1].max(axis=0), found[..., 2].sum(axis=0)
    return list(zip(*(column.tolist() for column in columns), strict=True))


def select(keys: KeyBatches, span: Span, ranks: list[int]) -> list[int]:
    """The keys at `ranks` (from 0) among those in `span`. Histograms close in on each."""
    targets = [(span, rank) for rank in ranks]
    while spans := list({span for span, _ in targets if span[0] < span[1]}):
        arguments = [(*span, _shift(span)) for span in spans]
        counts = dict(zip(spans, np.sum(_scan(keys, _histogram, arguments), axis=0), strict=True))
        targets = [_narrow(s, rank, counts[s]) if s in counts else (s, rank) for s, rank in targets]
    return [low for (low, _), _ in targets]


def bin_numbers(keys: IntArray, edges: list[int]) -> Array:
    """How many of the edges each key reaches."""
    numbers, bounds = np.zeros(len(keys), np.uint8), np.array(edges, np.int64)
    threads.striped(lambda rows: _reached(frozen(keys)[rows], bounds, numbers[rows]), len(keys))
    return numbers


def _shift(span: Span) -> int:
    return max((span[1] - span[0]).bit_length() - _BITS, 0)


def _narrow(span: Span, rank: int, counts: Array) -> tuple[Span, int]:
    seen = counts.cumsum()
    bucket = int(seen.searchsorted(rank, "right"))
    low = span[0] + (bucket << _shift(span))
    high = min(low + (1 << _shift(span)) - 1, span[1])
    return (low, high), rank - int(seen[bucket] - counts[bucket])


def _scan(keys: KeyBatches, loop: Callable[..., Any], arguments: list[Any]) -> list[list[Any]]:
    """`loop` with each set of arguments, for each stripe of each batch."""

    def of_batch(batch: IntArray) -> list[list[Any]]:
        return threads.striped(lambda at: [loop(batch[at], *a) for a in arguments], len(batch))

    return [found for batch in keys() for found in of_batch(frozen(batch))]


@kernel
def _within(keys: IntArray, low: int, high: int) -> tuple[int, int, int]:
    least, greatest, count = WORST_KEY, BEST_KEY, 0
    for i in range(len(keys)):
        inside = (low <= keys[i]) & (keys[i] <= high)
        least = min(least, keys[i] if inside else WORST_KEY)
        greatest = max(greatest, keys[i] if inside else BEST_KEY)
        count += inside
    return least, greatest, count


@kernel
def _histogram(keys: IntArray, low: int, high: int, shift: int) -> Array:
    counts, width = np.zeros(1 << _BITS, np.uint32), np.uint64(high) - np.uint64(low)
    for i in range(len(keys)):
        distance = np.uint64(keys[i]) - np.uint64(low)  # below `low`, this wraps around
        if distance <= width:
            counts[distance >> np.uint64(shift)] += 1
    return counts


@kernel
def _reached(keys: IntArray, edges: IntArray, numbers: Array) -> None:
    for start in range(0, len(keys), 2048):
        some, out = keys[start : start + 2048], numbers[start : start + 2048]
        for edge in edges:
            for i in range(len(some)):
                out[i] += some[i] >= edge
