"""CSV and its kin, read as fast as each file allows."""

import contextlib
import csv
import gzip
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import polars as pl

from fastclf.errors import InputError
from fastclf.inputs.files import header
from fastclf.inputs.files.spelling import shows_decimal_point

Bytes = Path | IO[bytes]

_HEAD_CHARACTERS, _HEAD_ROWS = 1 << 20, 100  # in which the header must be
_OVERFLOW = "beyond the header"


class UntidyError(Exception):
    """The file needs a more careful reading than the one under way."""


class Head(NamedTuple):
    separator: str
    line_end: str
    lines: int  # down to the end of the header
    names: list[str]
    rows: list[list[str]]

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows if len(row) > column]


@contextlib.contextmanager
def _text(source: Bytes, encoding: str) -> Iterator[IO[str]]:
    is_path = isinstance(source, Path)
    with open(
        source if isinstance(source, Path) else source.fileno(), "rb", closefd=is_path
    ) as raw:
        raw.seek(0)
        plain = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        with io.TextIOWrapper(plain, encoding, newline="") as text:
            yield text


def has_bom(source: Bytes) -> bool:
    with _text(source, "utf-8") as text:
        return text.read(1) == "\ufeff"


def as_utf8(source: Bytes, encoding: str, out: IO[bytes]) -> None:
    with _text(source, encoding) as text:
        while chunk := text.read(1 << 20):
            out.write(chunk.encode())


def read_head(source: Bytes, wanted: Sequence[str]) -> Head:
    """The header is the first row that, under some separator, names the most wanted columns."""
    with _text(source, "utf-8-sig") as text:
        lines = text.readlines(_HEAD_CHARACTERS)[: 4 * _HEAD_ROWS]
    if not any(map(str.strip, lines)):
        raise InputError("The file is empty.")
    line_end = "\r" if lines[0].endswith("\r") else "\n"
    candidates = []
    for separator in ",;\t|":
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")
        rows = []
        with contextlib.suppress(csv.Error):  # what looks like an open quote, under this separator
            for row in itertools.islice(reader, _HEAD_ROWS):
                rows.append((row, reader.line_num))
        for i, (row, line) in enumerate(rows):
            merit = header.matches(row, wanted), len(row), -line
            candidates.append(
                (merit, Head(separator, line_end, line, row, [r for r, _ in rows[i + 1 :]]))
            )
    if not candidates:
        raise InputError("No header row was found. Check for a quote that is never closed.")
    head = max(candidates, key=lambda candidate: candidate[0])[1]
    while head.separator == "," and head.names and not head.names[-1].strip():
        head.names.pop()  # or a trailing comma would make room for a stray decimal one
    return head


def scan(
    source: Bytes,
    head: Head,
    places: Mapping[str, int],
    numbers: Sequence[str],
    label: str | None,
    care: int,
) -> pl.LazyFrame:
    """The columns at `places`, under those names, read with more or less `care`:

    0. Only those columns, with numbers as Polars parses them. A null number is an `UntidyError`.
    1. Every column, to tell empty rows from rows with missing values.
    2. As 1, with numbers left as text.
    """
    schema: dict[str, type[pl.DataType]] = {str(i): pl.String for i in range(len(head.names))}
    for name in numbers if care < 2 else ():
        whole = all(cell.strip().lstrip("-").isdigit() for cell in head.cells(places[name]) if cell)
        schema[str(places[name])] = pl.Int64 if whole and not care else pl.Float64
    pointed = any(shows_decimal_point(c) for name in numbers for c in head.cells(places[name]))
    if head.separator == ";" and pl.Float64 in schema.values() and not pointed:
        raise UntidyError  # between semicolons, 1.200 may well be 1200
    if (
        not care
        and label
        and label in places
        and all(c in ("0", "1") for c in head.cells(places[label]))
    ):
        schema[str(places[label])] = pl.Int8  # far quicker to read and to compare than text
    if not isinstance(source, Path):
        source.seek(0)
    frame = pl.scan_csv(
        source,
        has_header=False,
        separator=head.separator,
        eol_char=head.line_end,
        skip_lines=head.lines,
        schema=schema | {_OVERFLOW: pl.String},
        missing_columns="insert",
        extra_columns="ignore",
        truncate_ragged_lines=True,
        raise_if_empty=False,
        glob=False,
    )
    if care:
        blank = pl.col(pl.String).str.strip_chars().fill_null("") == ""
        frame = frame.filter(~pl.all_horizontal(blank, pl.exclude(pl.String).is_null()))
    frame = frame.select(_OVERFLOW, **{name: pl.col(str(i)) for name, i in places.items()})

    def check(batch: pl.DataFrame) -> pl.DataFrame:
        _check_width(batch[_OVERFLOW], head)
        if care == 0 and any(batch[name].has_nulls() for name in numbers):
            raise UntidyError
        if care == 1 and any(_may_be_rounded(batch[name]) for name in numbers):
            raise UntidyError
        return batch

    return frame.map_batches(check, streamable=True, projection_pushdown=False).drop(_OVERFLOW)


def _may_be_rounded(values: pl.Series) -> bool:
    return bool((values.is_finite() & (values.abs() >= 2.0**53)).any())


def _check_width(overflow: pl.Series, head: Head) -> None:
    extra = overflow.drop_nulls().str.strip_chars()
    if len(extra := extra.filter(extra != "")):
        raise InputError(
            f"A row has more than the header's {len(head.names)} fields: {extra[0]!r} is left "
            f"over. Put quotes around values that hold {head.separator!r}, such as decimal commas, "
            "with no space before the opening quote."
        )
