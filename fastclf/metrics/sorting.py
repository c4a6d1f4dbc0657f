"""From checked arrays to the engine."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fastclf.engine import threads
from fastclf.engine.keys import Scale
from fastclf.engine.partition import is_one_block
from fastclf.engine.ranking import MemoryRanking, rank
from fastclf.engine.rows import Codes, Sample
from fastclf.engine.types import Array
from fastclf.errors import InputError
from fastclf.inputs import numbers
from fastclf.metrics.conventions import as_weights

T = TypeVar("T")

_ONE_SEGMENT = Codes()
_FEWEST_COLUMNS = 16  # in one sort: enough to use each cache line that is fetched
_FEWEST_CELLS = 250_000  # and to outweigh the sort's fixed cost


def sort(labels: Array, scores: Array, sample_weight: Any) -> MemoryRanking:
    """Sort a vector."""
    scores = numbers.as_vector(scores, "y_score", numbers.score_hint(scores))
    return _rank(*_weighed(labels, scores, sample_weight))


def sort_cells(labels: Array, scores: Array, sample_weight: Any) -> MemoryRanking:
    """Sort all of a matrix as one."""
    labels, scores, weights = _weighed(labels, scores, sample_weight)
    return _rank(labels.ravel(), scores.ravel(), weights.repeat(scores.shape[1]))


def sort_each_row(labels: Array, scores: Array) -> MemoryRanking:
    """Sort a matrix with each row as a segment."""
    labels, scores, weights = _weighed(labels, scores, None)
    rows, columns = scores.shape
    codes = Codes(np.arange(rows, dtype=np.uint32).repeat(columns), 0, rows - 1)
    return _rank(labels.ravel(), scores.ravel(), weights, codes)


def ask_each_column(
    question: Callable[[MemoryRanking], T], labels: Array, scores: Array, sample_weight: Any
) -> list[T]:
    """Sort a few columns at a time, each as a segment, which keeps memory small."""
    labels, scores, weights = _weighed(labels, scores, sample_weight)
    rows, columns = scores.shape
    width = max(_FEWEST_COLUMNS, _FEWEST_CELLS // rows)

    def of_some(start: int) -> T:
        at, count = slice(start, start + width), min(width, columns - start)
        codes = Codes(np.tile(np.arange(count, dtype=np.uint32), rows), 0, count - 1)
        cells = labels[:, at].ravel(), scores[:, at].ravel()
        return question(_rank(*cells, weights.repeat(count), codes))

    shared = scores.size if is_one_block(rows) else 0  # long columns use every thread as it is
    return threads.run(of_some, range(0, columns, width), shared)


def _weighed(labels: Array, scores: Array, sample_weight: Any) -> tuple[Array, Array, Array]:
    """The rows that have weight, and their weights."""
    if labels.shape != scores.shape:
        numbers.check_lengths({"y_true": labels, "y_score": scores})
        raise InputError(
            f"y_score has shape {scores.shape}, but needs a column for each class: {labels.shape}."
        )
    weights, has_zeros = as_weights(sample_weight, labels, "y_score")
    if has_zeros:
        labels, scores, weights = (array[weights > 0] for array in (labels, scores, weights))
    return labels, scores, weights


def _rank(
    labels: Array, scores: Array, weights: Array, codes: Codes = _ONE_SEGMENT
) -> MemoryRanking:
    return rank(Sample(labels, scores, Scale.of(scores.dtype), weights, codes))
