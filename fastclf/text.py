"""Result frames as text, in which whatever users wrote stays mere text."""

import json
import re
from typing import Any

import polars as pl

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"


def printable(text: str) -> str:
    """With control characters spelt out, so that none can drive a terminal or break a line."""
    return re.sub("[\0-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def markdown(text: str) -> str:
    inert = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return inert.replace("&", "&amp;").replace("<", "&lt;")


def cell(value: Any, column: str = "", exact: bool = False, digits: int = 4) -> str:
    """For people to read. Scores and keys are `exact`, since they will be typed back in."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if exact or column in ("threshold", "min_score", "max_score", "score"):
        return str(value)
    if isinstance(value, int):
        return f"{value:,}"
    if not isinstance(value, float):
        return str(value)
    if column in ("n", "positives", "tp", "fp", "fn", "tn") and value >= 1:
        return f"{value:,.2f}".rstrip("0").rstrip(".")
    if column in ("p_value", "p_adjusted"):
        return f"{value:.3g}" if value else "<1e-300"
    return f"{value:,.{digits}f}" if 1e-3 <= abs(value) < 1e9 or not value else f"{value:.3g}"


def cells(frame: pl.DataFrame, digits: int = 4) -> list[list[str]]:
    keys = next((i for i, name in enumerate(frame.columns) if name in ("model", "class")), 0)
    return [
        [cell(value, name, i < keys, digits) for i, (name, value) in enumerate(row.items())]
        for row in frame.iter_rows(named=True)
    ]


def as_markdown(frame: pl.DataFrame) -> str:
    rule = ["---:" if dtype.is_numeric() else "---" for dtype in frame.dtypes]
    header, *body = ([markdown(text) for text in row] for row in [frame.columns, *cells(frame)])
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *body])


def as_json(frame: pl.DataFrame) -> str:
    """JSON has no infinity, and null means undefined, so an infinite value is written as text."""
    infinite = [s.name for s in frame if s.dtype.is_float() and s.is_infinite().any()]
    if not infinite:
        return frame.write_json() + "\n"
    rows = json.loads(frame.write_json())
    for name in infinite:
        for i in frame[name].is_infinite().arg_true():
            rows[i][name] = str(frame[name][i])
    return json.dumps(rows, ensure_ascii=False) + "\n"


def without_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, headers too."""
    columns = []
    for series in frame:
        if series.dtype.is_nested() or series.dtype in (pl.Binary, pl.Duration):
            series = pl.Series(
                series.name, [v if v is None else str(v) for v in series.to_list()], pl.String
            )
        if series.dtype in (pl.String, pl.Categorical, pl.Enum):
            series = series.cast(pl.String).str.replace(_FORMULA, "'$1")
        columns.append(series.alias(re.sub(_FORMULA, r"'\1", series.name)))
    return pl.DataFrame(columns)
