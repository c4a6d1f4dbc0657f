"""Results to stdout or to a file."""

import contextlib
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import click
import polars as pl
from wcwidth import wcswidth

from fastclf import atomic, text

MOST_ROWS = 1000  # in a table on a terminal
_BY_SUFFIX = {".csv": "csv", ".tsv": "tsv", ".json": "json", ".md": "markdown", ".txt": "table"}
_BY_SUFFIX |= {".parquet": "parquet"}


@contextlib.contextmanager
def _opened(path: Path | None) -> Iterator[IO[bytes]]:
    if path is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    else:
        with atomic.replacing(path) as out:
            yield out


def write_text(content: str, path: Path | None) -> None:
    with _opened(path) as out:
        out.write(content.encode())


def write_frame(frame: pl.DataFrame, form: str | None, path: Path | None) -> None:
    form = form or (_BY_SUFFIX.get(path.suffix.lower(), "csv") if path else "table")
    if form == "table":
        on_terminal = path is None and sys.stdout.isatty()
        shown = frame.head(MOST_ROWS) if on_terminal else frame
        write_text(
            as_table(shown, shutil.get_terminal_size().columns if on_terminal else None), path
        )
        if shown.height < frame.height:
            note = f"These are the first {shown.height:,} of {frame.height:,} rows. See --output."
            click.echo(note, err=True)
    elif form in ("json", "markdown"):
        write_text((text.as_json if form == "json" else text.as_markdown)(frame), path)
    else:
        with _opened(path) as out:
            if form == "parquet":
                frame.write_parquet(out)
            else:
                text.without_formulas(frame).write_csv(
                    out, separator="\t" if form == "tsv" else ","
                )


def as_table(frame: pl.DataFrame, width: int | None) -> str:
    """Aligned columns. What does not fit `width` continues below, after the keys again."""
    rows = [frame.columns, *text.cells(frame, digits=8 if frame.width < 10 else 4)]
    columns = []
    for dtype, column in zip(frame.dtypes, zip(*rows, strict=True), strict=True):
        texts = list(map(text.printable, column))
        sizes = list(map(wcswidth, texts))
        widest, right = max(sizes), dtype.is_numeric()
        pads = (" " * (widest - size) for size in sizes)
        header, *body = (p + t if right else t + p for t, p in zip(texts, pads, strict=True))
        columns.append([header, "-" * widest, *body])
    leading = [name in ("model", "class", "overall", "bin", "metric") for name in frame.columns]
    keys = max((i + 1 for i, lead in enumerate(leading) if lead), default=1)
    pages = [columns[:keys]]
    for column in columns[keys:]:
        full = width and sum(len(c[1]) + 2 for c in pages[-1]) + len(column[1]) > width
        if full and len(pages[-1]) > keys:
            pages.append(columns[:keys])
        pages[-1].append(column)
    return "\n".join(
        "".join("  ".join(line).rstrip() + "\n" for line in zip(*page, strict=True))
        for page in pages
    )
