"""A saved `metrics()` table, in any exact format that `fastclf evaluate` writes."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import IO, Any

import polars as pl

from fastclf.errors import InputError, InputTypeError, listing
from fastclf.inputs.columns import as_series
from fastclf.inputs.saved_keys import alike, restored
from fastclf.output import text


class NotSavedError(LookupError):
    """The saved table has nothing for a rule, which therefore fails."""


class Saved:
    def __init__(self, source: Any) -> None:
        if isinstance(source, str | PathLike):
            table = read(Path(source))
        elif type(source).__name__ == "DataFrame":  # of Polars or pandas
            table = pl.DataFrame([as_series(source[name], name) for name in source.columns])
        else:
            raise InputTypeError(
                f"against takes a metrics() table or its path, not {type(source).__name__}."
            )
        models = [i for i, name in enumerate(table.columns) if name in ("model", "class")]
        if not models:
            raise InputError(
                "The saved table has no `model` or `class` column. Save the result of metrics(), "
                "or of `fastclf evaluate`."
            )
        self._table, self._leading = table, table.columns[: models[-1] + 1]

    def beside(self, cases: pl.DataFrame, metric: str) -> pl.DataFrame:
        """The cases of both sides, with the metric's `saved` value."""
        ours = cases["case"].struct.unnest()
        table = self._rows(ours.columns)
        if metric not in table.columns:
            raise NotSavedError(f"the saved table has no column {metric!r}")
        mine, theirs = zip(*(alike(key, table[key.name]) for key in ours), strict=True)
        saved = pl.DataFrame(theirs).to_struct("case").to_frame()
        if (repeats := saved.filter(saved["case"].is_duplicated())).height:
            raise InputError(f"The saved table has several rows for {repeats.item(0, 0)}.")
        sizes = {"saved_rows": "n", "saved_positives": "positives"}
        numbers = {new: _numbers(table, old) for new, old in {"saved": metric, **sizes}.items()}
        both = cases.with_columns(pl.DataFrame(mine).to_struct("case")).join(
            saved.with_columns(**numbers),
            "case",
            "full",
            nulls_equal=True,
            coalesce=True,
            maintain_order="left_right",
        )
        # A segment that has gone is as large as it was.
        sized = (pl.coalesce(name, f"saved_{name}") for name in ("rows", "positives"))
        return both.with_columns(sized).drop(*sizes)

    def _rows(self, names: Sequence[str]) -> pl.DataFrame:
        """Those for cases that these columns tell apart: the segments' rows, or the pooled ones."""
        table, is_pooled = self._table, len(names) == 1
        if "overall" in table.columns and "overall" not in names:
            table = table.filter(restored(table["overall"], pl.Boolean()) == is_pooled)
        keys = [name for name in self._leading if name not in names]
        if absent := [name for name in names if name not in table.columns]:
            raise NotSavedError(f"the saved table has no column {absent[0]!r}")
        if keys and not is_pooled:
            raise NotSavedError(f"the saved table is split by {listing(keys)} too")
        if any(table[key].count() for key in keys):
            raise NotSavedError("the saved table has no pooled rows, which overall adds")
        return table


def read(path: Path) -> pl.DataFrame:
    """Columns are text, unless the format has types."""
    if path.suffix.lower() not in _READERS:
        raise InputError(
            f"Cannot read {str(path)!r} as a saved table. Text and Markdown tables are rounded, so "
            f"save it as one of {', '.join(_READERS)}."
        )
    try:
        with path.open("rb") as file:
            table = _READERS[path.suffix.lower()](file)
    except Exception as error:  # each library has its own, and JSON may have any shape
        reason = str(error).partition("\n")[0]
        raise InputError(f"Cannot read {str(path)!r} as a saved table: {reason}") from error
    names = text.unescaped(pl.Series(table.columns, dtype=pl.String))
    return table.rename(dict(zip(table.columns, names, strict=True)))


def _read_json(file: IO[bytes]) -> pl.DataFrame:
    records = json.load(file)
    return _as_text([*records[0]], ([record[name] for name in records[0]] for record in records))


def _read_workbook(file: IO[bytes]) -> pl.DataFrame:
    from python_calamine import CalamineWorkbook

    book = CalamineWorkbook.from_filelike(file)
    header, *rows = book.get_sheet_by_index(0, load_merged_cells=False).iter_rows()
    return _as_text(header, rows).select(pl.all().replace("", None))


def _as_text(header: Iterable[Any], rows: Iterable[Iterable[Any]]) -> pl.DataFrame:
    def spelt(cell: Any) -> str | None:
        if cell is None or isinstance(cell, str):
            return cell
        return str(cell).lower() if isinstance(cell, bool) else str(cell).removesuffix(".0")

    schema = dict.fromkeys(map(str, header), pl.String)
    return pl.DataFrame([[*map(spelt, row)] for row in rows], schema, orient="row")


_READERS: dict[str, Callable[[IO[bytes]], pl.DataFrame]] = {
    ".parquet": pl.read_parquet,
    ".csv": partial(pl.read_csv, infer_schema=False),
    ".tsv": partial(pl.read_csv, infer_schema=False, separator="\t"),
    ".json": _read_json,
    ".xlsx": _read_workbook,
}


def _numbers(table: pl.DataFrame, name: str) -> pl.Expr | pl.Series:
    if name not in table.columns:
        return pl.lit(None, pl.Float64)
    return table[name].cast(pl.Float64, strict=False).fill_nan(None)
