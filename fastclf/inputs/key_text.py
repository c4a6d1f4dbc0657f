"""Keys as a command line or a rules file spells them: `ts:month`, and `country,device` to cross."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from fastclf.errors import unknown
from fastclf.inputs.request import Key, names

PERIODS = {"day": "1d", "week": "1w", "month": "1mo", "quarter": "1q", "year": "1y"}

IsColumn = Callable[[str], bool]
"""Asked only of text that has two readings. A real column's name always wins."""


def by(texts: Any, is_column: IsColumn) -> list[str | pl.Expr]:
    return list(_keys(names(texts, "by"), is_column).values())


def slices(items: Any, is_column: IsColumn) -> list[tuple[str | pl.Expr, ...]]:
    """Each item is text, or a list of the texts to cross."""
    crosses = [_crossed(item, is_column) for item in ([items] if isinstance(items, str) else items)]
    keys = _keys([*dict.fromkeys(text for cross in crosses for text in cross)], is_column)
    for text, key in keys.items():
        if isinstance(key, pl.Expr):  # as names, or over 20 periods would be cut into ranges
            keys[text] = key.dt.date().cast(pl.String).cast(pl.Categorical)
    return [tuple(keys[text] for text in cross) for cross in crosses]


def features(items: Any, is_column: IsColumn) -> list[str | pl.Expr]:
    """Here a comma only separates."""
    return [key for cross in slices(items, is_column) for key in cross]


def spelling(key: Key) -> str:
    """The text that gives this key."""
    column = key.columns[0]
    used = (period for period in PERIODS if str(_starts(column, period)) in str(key.expression))
    return next((f"{column}:{period}" for period in used), key.name)


def _crossed(item: Any, is_column: IsColumn) -> Sequence[str]:
    if isinstance(item, str) and "," in item and not is_column(item):
        item = [part.strip() for part in item.split(",")]
    return names(item, "slices")


def _keys(texts: Sequence[str], is_column: IsColumn) -> dict[str, str | pl.Expr]:
    """A period takes its column's name, unless that column is used in another way too."""
    periods = {}
    for text in texts:
        column, _, period = text.rpartition(":")
        if not column or is_column(text):
            continue
        if period in PERIODS:
            periods[text] = column, period
        elif is_column(column):
            raise unknown(f"period of {column!r}:", period, PERIODS)
    uses = Counter(periods[text][0] if text in periods else text for text in texts)
    keys: dict[str, str | pl.Expr] = {text: text for text in texts}
    for text, (column, period) in periods.items():
        keys[text] = _starts(column, period).alias(column if uses[column] == 1 else text)
    return keys


def _starts(column: str, period: str) -> pl.Expr:
    return pl.col(column).dt.truncate(PERIODS[period])
