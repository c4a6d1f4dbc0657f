"""Find the header of a delimited file, and how the rows under it are laid out."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from fastclf.errors import InputError
from fastclf.inputs.files.contents import LONGEST_LINE, Contents
from fastclf.inputs.files.header import fold, locate, matches
from fastclf.inputs.files.spelling import is_number
from fastclf.inputs.files.table import Wanted

_HEAD_CHARACTERS, _HEAD_ROWS = 1 << 20, 100  # in which the header must be
_NUMBERING = r"(id|idx|index|key|row|no|nr|num|number|#)$"


class Head(NamedTuple):
    """The top of a delimited file. A row may have `width` fields, but fills only those named."""

    separator: str
    lines: list[str]  # down to the end of the header
    names: list[str]
    rows: list[list[str]]
    width: int
    row_names: bool = False

    def cells(self, place: int) -> list[str]:
        return [cell for row in self.rows if place < len(row) and (cell := row[place].strip())]

    @property
    def pads(self) -> bool:
        """Whether a short row surely lacks its last fields, and no others."""
        return self.separator != " " and not self.row_names


def split(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t", strict=strict)


def is_blank(fields: Iterable[str]) -> bool:
    return not "".join(fields).strip()


def read_head(contents: Contents, wanted: Wanted) -> Head | None:
    """The header is the first row that, under some separator, names the most wanted columns."""
    with contents.text() as text:
        start = text.read(_HEAD_CHARACTERS) + text.readline(LONGEST_LINE)
    lines = io.StringIO(start, newline="").readlines()[: 4 * _HEAD_ROWS]
    if not any(map(str.strip, lines)):
        return None
    if "\0" in lines[0]:
        raise UnicodeError
    if len(lines[0]) > LONGEST_LINE:
        raise InputError(f"There is no line break in its first {len(lines[0]):,} characters.")
    candidates = []
    for separator in ",;\t| ":
        reader, rows, ends = split(lines, separator), [], []
        with contextlib.suppress(csv.Error):  # what looks like an open quote, under this separator
            for row in itertools.islice(reader, 2 * _HEAD_ROWS):
                rows.append(row)
                ends.append(reader.line_num)
        for i, row in enumerate(rows[:_HEAD_ROWS]):
            merit = matches(row, wanted.names), len(row) > 1 and separator != " ", len(row), -i
            head = Head(separator, lines[: ends[i]], row, rows[i + 1 :], len(row))
            candidates.append((merit, head))
    if not candidates:
        raise InputError("No header row was found. Check for a quote that is never closed.")
    head = max(candidates, key=lambda candidate: candidate[0])[1]
    head = head._replace(rows=[row for row in head.rows if not is_blank(row)])
    if head.rows and all(len(row) == head.width + 1 for row in head.rows):
        head = _with_one_more_field(head, wanted)
    names = list(head.names)
    while head.separator in ", " and names and not names[-1].strip():
        names.pop()  # or a trailing comma would make room for a stray decimal one
    return head._replace(names=names)


def _with_one_more_field(head: Head, wanted: Wanted) -> Head:
    """Rows that are all wider than the header start with R's row names, or end in a separator.

    Where neither surely holds, `head` stays as it is, and its rows are refused as too wide.
    """
    places = {n: locate(n, head.names) for n in wanted.names if matches(head.names, [n])}
    numbers = [places[name] for name in wanted.numbers if name in places]
    label = [places[name] for name in [wanted.label] if name in places]

    def all_match(pattern: str, place: int) -> bool:
        cells = head.cells(place)
        return bool(cells) and all(re.fullmatch(pattern, cell) for cell in cells)

    def fits(shift: int) -> bool:
        numeric = all(any(map(is_number, head.cells(place + shift))) for place in numbers)
        return numeric and not any(
            re.fullmatch(r"\d*[.,]\d*[1-9]\d*", cell)
            for i in label
            for cell in head.cells(i + shift)
        )

    if head.separator == "," and any(
        all_match(r"-?\d+", place) and all_match(r"\d+", place + 1) for place in numbers
    ):
        return head  # a decimal comma may have split a number in two
    trailing = not head.cells(head.width) and fits(0)
    row_names = len(set(head.cells(0))) == len(head.rows) and fits(1)
    if trailing and row_names:  # R numbers its rows, but so may a column with a name such as id
        if not all_match(r"\d+", 0) or re.search(_NUMBERING, fold(head.names[0])):
            return head
        trailing = False
    if row_names:
        return head._replace(names=["", *head.names], width=head.width + 1, row_names=True)
    return head._replace(width=head.width + trailing)
