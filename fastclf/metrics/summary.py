"""scikit-learn's classification report, from one count of the labels."""

from numbers import Integral
from typing import Any

import numpy as np

from fastclf.errors import InputError, warn
from fastclf.metrics.fscores import scores_of, support_of
from fastclf.metrics.pairs import Pairs
from fastclf.metrics.targets import as_labels

_HEADINGS = ("precision", "recall", "f1-score", "support")

Line = tuple[str, list[Any]]  # a name, and a value under each heading


def classification_report(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    target_names: Any = None,
    sample_weight: Any = None,
    digits: int = 2,
    output_dict: bool = False,
    zero_division: Any = "warn",
) -> Any:
    """Each class's precision, recall, F1 and support, and their averages, as text or a dict."""
    if not isinstance(digits, Integral) or digits < 0:
        raise InputError(f"digits must be a whole number of 0 or more, not {digits!r}.")
    pairs = Pairs.of(y_true, y_pred, sample_weight)
    shown = as_labels(pairs.classes if labels is None else labels)
    names = list(map(str, shown) if target_names is None else target_names)
    if len(names) != len(shown):
        mismatch = f"labels size, {len(shown)}, does not match size of target_names, {len(names)}"
        if labels is None:
            raise InputError(f"{mismatch}. Pass labels= with the class of each name.")
        warn(mismatch)

    c = pairs.by_class(shown)
    support = support_of(c, pairs.weights)
    each = np.transpose(scores_of(c, pairs.weights, None, zero_division))
    classes = [(name, [*row, n]) for name, row, n in zip(names, each, support, strict=False)]

    counts = {"micro": c, "macro": c, "weighted": c}
    if pairs.kind == "multilabel-indicator":
        counts["samples"] = pairs.by_sample(shown)
    averages = [
        (
            f"{average} avg",
            [*scores_of(cells, pairs.weights, average, zero_division), support.sum()],
        )
        for average, cells in counts.items()
    ]
    if "samples" not in counts and set(shown) >= set(pairs.classes):
        averages[0] = ("accuracy", averages[0][1])  # which all three micro averages then equal
    return _as_dict(classes + averages) if output_dict else _as_text(classes, averages, digits)


def _as_dict(lines: list[Line]) -> dict[str, Any]:
    report: dict[str, Any] = {
        name: dict(zip(_HEADINGS, map(float, values), strict=True)) for name, values in lines
    }
    if "accuracy" in report:
        report["accuracy"] = report["accuracy"]["precision"]
    return report


def _as_text(classes: list[Line], averages: list[Line], digits: int) -> str:
    width = max(digits, *(len(name) for name, _ in classes + averages))

    def line(name: str, cells: Any) -> str:
        return f"{name:>{width}} " + "".join(f" {cell:>9}" for cell in cells) + "\n"

    def cells(values: list[Any], blanks: int = 0) -> list[Any]:
        return [*[""] * blanks, *(f"{score:.{digits}f}" for score in values[blanks:3]), values[3]]

    above = [line(name, cells(values)) for name, values in classes]
    below = [line(name, cells(values, 2 if name == "accuracy" else 0)) for name, values in averages]
    return "\n".join([line("", _HEADINGS), "".join(above), "".join(below)])
