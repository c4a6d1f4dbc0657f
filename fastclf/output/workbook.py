"""A frame as an Excel sheet, in which no text becomes a formula, a link or a number."""

import io
from decimal import Decimal
from typing import Any

import polars as pl
import xlsxwriter

from fastclf.errors import InputError
from fastclf.output import text

MOST_ROWS, MOST_COLUMNS, LONGEST_TEXT = 1_048_575, 16_384, 32_767
_LONGEST_NUMBER = 10**15  # Excel keeps 15 digits, and would alter a longer id


class _Exact(float):
    """XlsxWriter formats numbers to 16 digits, at which a threshold can pass its own score."""

    def __format__(self, _: str) -> str:
        return repr(self)


def as_workbook(frame: pl.DataFrame) -> bytes:
    if frame.height > MOST_ROWS or frame.width > MOST_COLUMNS:
        raise InputError(
            f"A sheet holds {MOST_ROWS:,} rows and {MOST_COLUMNS:,} columns, but the result has "
            f"{frame.height:,} and {frame.width:,}. Write CSV or Parquet instead."
        )
    out = io.BytesIO()
    with xlsxwriter.Workbook(out, {"in_memory": True}) as book:
        sheet = book.add_worksheet("fastclf")
        for column, series in enumerate(map(text.plain, frame)):
            values = series.cast(pl.String) if series.dtype.is_temporal() else series
            for row, value in enumerate([series.name, *values]):
                if value is not None:
                    _write(sheet, row, column, value)
        sheet.set_row(0, None, book.add_format({"bold": True}))
        sheet.freeze_panes(1, 0)
        sheet.autofit()
    return out.getvalue()


def _write(sheet: Any, row: int, column: int, value: Any) -> None:
    limit = float("inf") if isinstance(value, float) else _LONGEST_NUMBER
    if isinstance(value, bool):
        sheet.write_boolean(row, column, value)
    elif isinstance(value, int | float | Decimal) and -limit < value < limit:
        sheet.write_number(row, column, _Exact(value) if isinstance(value, float) else value)
    elif len(spelt := str(value)) > LONGEST_TEXT:
        raise InputError(
            f"A cell holds {LONGEST_TEXT:,} characters, but {spelt[:20]!r}... has {len(spelt):,}. "
            "Write CSV or Parquet instead."
        )
    elif spelt.startswith("<r>") and spelt.endswith("</r>"):  # XlsxWriter would take it for XML
        sheet.write_rich_string(row, column, spelt[0], spelt[1], spelt[2:])
    else:
        sheet.write_string(row, column, spelt)
