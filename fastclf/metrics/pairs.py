"""True and predicted labels, counted against each other."""

from typing import Any, NamedTuple

import numpy as np

from fastclf.engine.jit import kernel
from fastclf.engine.table import Confusion
from fastclf.engine.types import Array, FloatArray, IntArray, frozen
from fastclf.errors import InputError
from fastclf.inputs import numbers
from fastclf.metrics.conventions import as_weights
from fastclf.metrics.targets import Target, as_target

_FEW_CLASSES = 256  # up to which the whole matrix is the quickest thing to count


@kernel
def _cross(true: Array, predicted: Array, weights: FloatArray, rows: int, columns: int) -> Array:
    """Four tallies take turns when the matrix is small, so that a repeated cell does not stall."""
    lanes = 4 if rows * columns <= 1024 else 1
    counts = np.zeros((lanes, rows, columns))
    for i in range(len(true)):
        counts[i & (lanes - 1), true[i], predicted[i]] += weights[i] if len(weights) else 1.0
    return counts


def _sum_of_others(values: FloatArray) -> FloatArray:
    """Not the total less one's own, which would lose a small weight beside a huge one."""
    others = np.zeros(len(values))
    others[1:] += values[:-1].cumsum()
    others[:-1] += values[:0:-1].cumsum()[::-1]
    return others


class Pairs(NamedTuple):
    """`classes` are those that either side has, sorted."""

    true: Target
    predicted: Target
    weights: FloatArray
    classes: list[Any]

    @classmethod
    def of(cls, y_true: Any, y_pred: Any, sample_weight: Any) -> "Pairs":
        true, predicted = as_target(y_true, "y_true"), as_target(y_pred, "y_pred")
        numbers.check_lengths({"y_true": true.codes, "y_pred": predicted.codes})
        if true.codes.ndim != predicted.codes.ndim:
            raise InputError(
                f"Classification metrics can't handle a mix of {true.kind} and {predicted.kind} "
                "targets. Give both in one form."
            )
        if true.codes.shape != predicted.codes.shape:
            raise InputError("y_true and y_pred must have the same number of label columns.")
        if isinstance(true.classes[0], str) != isinstance(predicted.classes[0], str):
            raise InputError("Mix of label input types (string and number). Convert one of them.")
        classes = sorted({*true.classes, *predicted.classes})
        return cls(true, predicted, as_weights(sample_weight, true.codes, "y_pred")[0], classes)

    @property
    def kind(self) -> str:
        return self.true._replace(classes=self.classes).kind

    def single_label(self) -> "Pairs":
        if self.true.codes.ndim == 2:
            raise InputError("multilabel-indicator is not supported here. Pass one label a row.")
        return self

    def matrix(self, labels: list[Any]) -> Array:
        """True by predicted, with a last row and column for whatever is not in `labels`."""
        size = len(labels) + 1
        rows, columns = self.true.lookup(labels), self.predicted.lookup(labels)
        true, predicted = frozen(self.true.codes), frozen(self.predicted.codes)
        weights: Array
        if len(rows) * len(columns) > _FEW_CLASSES**2:
            cells, weights = rows[true] * size + columns[predicted], self.row_weights
        else:
            cells = (rows[:, None] * size + columns).ravel()
            counts = _cross(true, predicted, frozen(self.weights), len(rows), len(columns))
            weights = counts.sum(axis=0).ravel()
        return np.bincount(cells, weights, size * size).reshape(size, size)

    def by_class(self, labels: list[Any]) -> Confusion:
        """Each label against the rest."""
        if self.true.codes.ndim == 2:
            return self._by_indicator(labels, axis=0)
        distinct, size = list(dict.fromkeys(labels)), len(set(labels)) + 1
        if size <= _FEW_CLASSES:
            matrix = self.matrix(distinct)
            tp = matrix.diagonal().copy()
            matrix.flat[:: size + 1] = 0
            fp, fn = matrix.sum(axis=0), matrix.sum(axis=1)
        else:
            true = self.true.lookup(distinct)[self.true.codes]
            predicted = self.predicted.lookup(distinct)[self.predicted.codes]
            hit = (true == predicted) * self.row_weights
            miss = self.row_weights - hit
            tp, fp, fn = map(np.bincount, (true, predicted, true), (hit, miss, miss), [size] * 3)
        tn = np.maximum(_sum_of_others(tp + fn) - fp, 0)
        order: slice | IntArray = slice(-1)
        if len(distinct) < len(labels):
            order = np.array(list(map(distinct.index, labels)))
        return Confusion(tp[order], fp[order], fn[order], tn[order])

    def by_sample(self, labels: list[Any]) -> Confusion:
        if self.true.codes.ndim != 2:
            raise InputError("Samplewise metrics are not available outside of multilabel targets.")
        return self._by_indicator(labels, axis=1)

    def _by_indicator(self, labels: list[Any], axis: int) -> Confusion:
        if not set(labels) <= set(self.classes):
            raise InputError(f"All labels must be in [0, n labels) for multilabel, not {labels}.")
        columns = slice(None) if labels == self.classes else labels
        true, predicted = self.true.codes[:, columns], self.predicted.codes[:, columns]
        cells = _by_line(
            true.T if axis else true,
            predicted.T if axis else predicted,
            self.weights[: 0 if axis else None],
        )
        return Confusion(cells[3], cells[1], cells[2], cells[0])

    @property
    def row_weights(self) -> FloatArray:
        return self.weights if len(self.weights) else np.ones(len(self.true.codes))


@kernel
def _by_line(true: Array, predicted: Array, weights: FloatArray) -> FloatArray:
    """Each column's tn, fp, fn and tp."""
    cells = np.zeros((4, true.shape[1]))
    for i in range(true.shape[0]):
        for j in range(true.shape[1]):
            cells[2 * true[i, j] + predicted[i, j], j] += weights[i] if len(weights) else 1.0
    return cells
