"""Metrics, segments and scores, as a reader would say them."""

import re

import polars as pl
import wcwidth

from fastclf.output import text

_NAMES = {"roc_auc": "AUC", "gini": "Gini", "brier": "Brier score", "youden": "Youden's J"}
_CAPITALS = re.compile(r"\b(auc|ece|[ft][np]r|fdr|f\d+|gauc|ks|map|mcc|mrr|ndcg|npv|psi)\b")


def metric(name: str) -> str:
    """A metric's name within a sentence.

    >>> metric("roc_auc"), metric("lift@top=0.1"), metric("recall@fpr=0.01")
    ('AUC', 'lift in the top 10%', 'recall at FPR 0.01')
    """
    head, _, point = (part.strip() for part in name.partition("@"))
    kind, _, amount = (part.strip() for part in point.rpartition("="))
    if kind == "top":
        return f"{metric(head)} in the top {100 * float(amount):g}%"
    if kind == "k":
        return f"{metric(head)} in the top {amount}"
    if point:
        return (
            f"{metric(head)} at {metric(kind)} {amount}" if kind else f"{metric(head)} at {point}"
        )
    spaced = re.sub(r"_|\.(?!\d)", " ", head)
    return _NAMES.get(head) or _CAPITALS.sub(lambda word: word[0].upper(), spaced)


def heading(words: str) -> str:
    return words[:1].upper() + words[1:]


def segments(keys: pl.DataFrame) -> list[str]:
    """A name for each row of keys, such as `north, 2025-01` or `north, device: phone`."""
    columns = [[value(cell) for cell in key.to_list()] for key in keys]
    if keys.columns[-2:] == ["slice", "value"]:
        columns[-2:] = [[": ".join(pair) for pair in zip(*columns[-2:], strict=True)]]
    return [", ".join(row) for row in zip(*columns, strict=True)]


def value(key: object) -> str:
    if key is None:
        return "(missing)"
    return text.printable(re.sub(r" 00:00:00([+-]\d\d:\d\d)?$", "", str(key))) or '""'


def scores(series: pl.Series) -> pl.Series:
    """Exact, so that they can be typed back in. Whole points read 418 even in a float column."""
    spelt = series.cast(pl.String)
    return spelt.str.strip_suffix(".0") if series.dtype.is_float() else spelt


def wrapped(name: str, pixels: int) -> list[str]:
    """Lines that fit `pixels` in a chart's labels, counting East Asian letters as two."""
    lines = wcwidth.wrap(name.replace("_", "_ "), max(pixels // 7, 8))  # to break after a "_"
    return [line.replace("_ ", "_") for line in lines] or [name]
