"""From checked arrays to the engine."""

from typing import Any

import numpy as np

from fastclf.engine.keys import Scale
from fastclf.engine.ranking import MemoryRanking, rank
from fastclf.engine.rows import Codes, Sample
from fastclf.engine.types import Array
from fastclf.errors import InputError
from fastclf.inputs import numbers
from fastclf.metrics.conventions import as_weights


def sort(labels: Array, scores: Array, sample_weight: Any, by: str | None = None) -> MemoryRanking:
    """Sort a vector; or a matrix `by` each `"column"`, by each `"row"`, or `"whole"`."""
    if by is None:
        scores = numbers.as_vector(scores, "y_score", numbers.score_hint(scores))
    if labels.shape != scores.shape:
        numbers.check_lengths({"y_true": labels, "y_score": scores})
        raise InputError(
            f"y_score has shape {scores.shape}, but needs a column for each class: {labels.shape}."
        )
    weights, has_zeros = as_weights(sample_weight, labels, "y_score")
    if has_zeros:
        labels, scores, weights = (array[weights > 0] for array in (labels, scores, weights))
    codes = Codes()
    if by is not None:
        rows, columns = scores.shape
        labels, scores, weights = labels.ravel(), scores.ravel(), weights.repeat(columns)
        if by == "column":
            codes = Codes(np.tile(np.arange(columns, dtype=np.uint32), rows), 0, columns - 1)
        elif by == "row":
            codes = Codes(np.arange(rows, dtype=np.uint32).repeat(columns), 0, rows - 1)
    return rank(Sample(labels, scores, Scale.of(scores.dtype), weights, codes))
