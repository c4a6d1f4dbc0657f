"""A spreadsheet, as the CSV that its one relevant sheet would be saved as, with no digit lost."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from fastclf.errors import InputError, listing, unknown
from fastclf.inputs.files import header
from fastclf.inputs.files.contents import Contents


def as_text(path: Path, wanted: Sequence[str], sheet: str | None) -> Contents:
    try:
        with CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise unknown("sheet", sheet, book.sheet_names)
            names = book.sheet_names if sheet is None else [sheet]
            merges = path.suffix.lower() != ".ods"  # which the library cannot list for that format
            sheets = {n: _rows(book.get_sheet_by_name(n, load_merged_cells=merges)) for n in names}
    except CalamineError as error:
        raise InputError(f"Cannot read {path.name!r} as a spreadsheet: {error}") from error
    merits = {
        name: max((header.matches(map(str, row), wanted) for row in rows[:100]), default=-1)
        for name, rows in sheets.items()
    }
    if len(complete := [name for name, merit in merits.items() if merit == len(wanted)]) > 1:
        raise InputError(
            f"The sheets {listing(complete)} all have these columns. Pass sheet= to choose."
        )
    rows, copy = sheets[max(merits, key=merits.__getitem__)], Contents()
    with copy.writer() as out:
        csv.writer(out, delimiter="\t").writerows(map(_cell, row) for row in rows)
    return copy


def _rows(sheet: CalamineSheet) -> list[list[Any]]:
    """A cell merged down several rows holds its value for each of them."""
    rows = sheet.to_python(skip_empty_area=False)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    return rows


def _cell(value: Any) -> Any:
    """A spreadsheet has no integers, so a key of 7 arrives as 7.0."""
    return (
        int(value) if type(value) is float and value.is_integer() and abs(value) < 1e16 else value
    )
