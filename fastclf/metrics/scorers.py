"""Any fastclf metric, for model selection and for training callbacks."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastclf.errors import InputError
from fastclf.measures import Metric, compute, resolve
from fastclf.measures.names import bind
from fastclf.metrics.conventions import as_scores, warn_undefined
from fastclf.metrics.sorting import sort
from fastclf.metrics.targets import Target, as_target, check_pos_label


def metric_score(
    name: str, y_true: Any, y_score: Any, *, sample_weight: Any = None, pos_label: Any = None
) -> float:
    """One metric of binary labels, by name, without Polars. NaN, with a warning, if undefined.

    >>> metric_score("precision@k=2", [1, 0, 1, 0], [0.9, 0.8, 0.7, 0.1])
    0.5
    """
    target = as_target(y_true, "y_true")
    if target.kind != "binary":
        raise InputError(f"y_true is {target.kind}, but {name!r} needs two labels.")
    positive = target.positive(pos_label)
    check_pos_label(positive, target.classes)
    return _value(name, resolve(name).metric, target, positive, y_score, sample_weight)


def _value(
    name: str, metric: Metric, target: Target, positive: Any, y_score: Any, weight: Any
) -> float:
    scores = as_scores(y_score, "y_score", probabilities=metric.family == "probability")
    (values,) = compute([bind(name, metric).recipe], sort(target.rows_of(positive), scores, weight))
    if np.isnan(values[0]):
        warn_undefined(f"{name} is not defined on this data, so it is NaN.")
    return values.item()


@dataclass(frozen=True)
class Scorer:
    """Holds its `Metric`, so that a user's own works in a process that never registered it."""

    name: str
    pos_label: Any
    metric: Metric = field(repr=False)

    def __call__(self, estimator: Any, X: Any, y_true: Any, sample_weight: Any = None) -> float:  # noqa: N803
        classes, target = np.asarray(estimator.classes_).tolist(), as_target(y_true, "y_true")
        if target.codes.ndim == 2:
            raise InputError(f"The scorer for {self.name!r} needs one label a row, not multilabel.")
        if self.pos_label is not None and self.pos_label not in classes:
            raise InputError(f"pos_label={self.pos_label!r} is not among the classes {classes}.")
        scores = np.asarray(self._response(estimator)(X))
        scores = np.column_stack([-scores, scores]) if scores.ndim == 1 else scores
        positives = classes[1:] if len(classes) == 2 else classes
        values = [
            _value(
                self.name,
                self.metric,
                target,
                label,
                scores[:, classes.index(label)],
                sample_weight,
            )
            for label in (positives if self.pos_label is None else [self.pos_label])
        ]
        return sum(values) / len(values) * (1 if self.metric.higher_is_better else -1)

    def _accept_sample_weight(self) -> bool:
        """What scikit-learn asks each scorer of a weighted search with several."""
        return True

    def _response(self, estimator: Any) -> Any:
        """Margins where only the order matters, since probabilities can round into ties."""
        order_only = bind(self.name, self.metric).order_only
        methods = ["decision_function", "predict_proba"] if order_only else ["predict_proba"]
        for method in methods:
            if hasattr(estimator, method):
                return getattr(estimator, method)
        raise InputError(f"{self.name!r} needs an estimator with {' or '.join(methods)}.")


def scorer(name: str, *, pos_label: Any = None) -> Scorer:
    """A picklable `scoring=` argument for scikit-learn. Greater is better, so losses are negated.

    The positive class is the estimator's second. With more classes it is the one-vs-rest mean.
    """
    return Scorer(name, pos_label, resolve(name).metric)
