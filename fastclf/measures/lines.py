"""Result rows for one model, before they get their keys and become a frame."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastclf.engine import threads
from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import concatenate
from fastclf.engine.types import Array, BoolArray, FloatArray


class Scores(NamedTuple):
    """A column of decoded scores, null where `real` is false."""

    values: Array
    real: BoolArray | None = None


class Labels(NamedTuple):
    """A column of few distinct values, as indices into `names`."""

    names: tuple[Any, ...]
    indices: Array


class Whole(NamedTuple):
    """A column of whole counts, null where NaN."""

    values: FloatArray


Entries = Array | Scores | Labels | Whole | str
"""NaN in an array means null. Text repeats down the column."""


class Lines(NamedTuple):
    """Columns, and each row's segment. `segments=None` means one row a segment, in order."""

    columns: Mapping[str, Entries]
    segments: Array | None = None


def as_counts(weights: FloatArray, whole: bool) -> Array:
    return weights.astype(np.int64) if whole else weights


def in_batches(lines: Callable[[Ranking], Lines], ranking: Ranking) -> Lines:
    """`lines(ranking)`, a batch of segments to each thread. No score may be null."""
    batches = ranking.batches()
    if len(batches) == 1:
        return lines(ranking)
    firsts = np.cumsum([0, *(batch.segments for batch in batches)])

    def flat(index: int) -> tuple[Lines, list[Any]]:
        found = lines(batches[index])
        arrays = [c.values if isinstance(c, Scores) else c for c in found.columns.values()]
        return found, [found.segments + firsts[index], *arrays]

    found = threads.run(flat, range(len(batches)), ranking.rows)
    segments, *arrays = concatenate([arrays for _, arrays in found])
    named = zip(found[0][0].columns.items(), arrays, strict=True)
    return Lines({n: Scores(a) if isinstance(c, Scores) else a for (n, c), a in named}, segments)
