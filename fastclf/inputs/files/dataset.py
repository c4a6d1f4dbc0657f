"""A path, glob or folder, as one LazyFrame of the columns that are needed."""

import contextlib
import shutil
import sys
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import polars as pl

from fastclf.errors import InputError, listing
from fastclf.inputs.files import delimited, header, paths
from fastclf.inputs.files.spelling import parse_numbers

T = TypeVar("T")

_FORMATS = {
    "parquet": (".parquet", ".pq", ".parq"),
    "ipc": (".arrow", ".ipc", ".feather"),
    "ipc stream": (".arrows",),
    "json lines": (".jsonl", ".ndjson", ".json"),
    "workbook": (".xlsx", ".xlsm", ".xls", ".ods"),
}


def _format(path: Path) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return next((name for name, suffixes in _FORMATS.items() if suffix in suffixes), "text")


class Dataset:
    """The format follows the extension; anything else, and `-` for stdin, is delimited text."""

    def __init__(self, path: str, encoding: str | None = None, sheet: str | None = None) -> None:
        self.name = "standard input" if path == "-" else path
        self.files = [] if path == "-" else paths.expand(path)
        self._encoding, self._sheet = encoding, sheet
        formats = sorted({_format(file) for file in self.files}) or ["text"]
        if len(formats) > 1:
            raise InputError(f"{path!r} mixes formats ({listing(formats)}). Use a narrower glob.")
        self.format = formats[0]
        if sheet is not None and self.format != "workbook":
            raise InputError(f"{self.name!r} is not a workbook, so it has no sheet {sheet!r}.")
        self._sources: list[delimited.Bytes] = []
        self._scratch = contextlib.ExitStack()
        weakref.finalize(self, self._scratch.close)

    @property
    def untyped(self) -> bool:
        """Whether the format has no types of its own, so that labels and keys arrive as text."""
        return self.format in ("text", "workbook")

    def read(
        self,
        texts: Sequence[str],
        numbers: Sequence[str],
        use: Callable[[pl.LazyFrame], T],
        label: str | None = None,
    ) -> T:
        """`use` the columns; and again, read with more care, if the quick way trips on the file."""
        texts = [name for name in texts if name not in numbers]
        *quick, careful = range(3 if self.untyped else 2 if self.format == "json lines" else 1)
        with self._explained():
            for care in quick:
                with contextlib.suppress(delimited.UntidyError, pl.exceptions.ComputeError):
                    return use(self._scan(texts, numbers, care, label))
            return use(self._scan(texts, numbers, careful))

    def has(self, name: str, beside: Sequence[str]) -> bool:
        """Whether there is such a column as well as those known to be there."""
        with self._explained():
            self._scan(beside, [], care=1)
        with contextlib.suppress(InputError):
            self._scan(list(dict.fromkeys([name, *beside])), [], care=1)
            return True
        return False

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (
            pl.exceptions.PolarsError,
            UnicodeError,
            LookupError,
            EOFError,
            zlib.error,
        ) as error:
            if isinstance(error, IndexError | KeyError):
                raise
            reason = str(error).partition("\n")[0]
            if isinstance(error, UnicodeError) or "invalid utf-8" in reason:
                reason = (
                    f"it is not {self._encoding or 'UTF-8'} text. Name its encoding, as in "
                    "encoding='cp1252' or 'utf-16'. Other formats need their file extension."
                )
            elif "CSV malformed" in reason:
                reason = 'a quote is never closed. Put values that hold a " in quotes, doubled.'
            elif self.format == "json lines":
                reason = f"each line must be one JSON object, with null for NaN ({reason})."
            raise InputError(f"Cannot read {self.name!r}: {reason}") from error

    def _scan(
        self, texts: Sequence[str], numbers: Sequence[str], care: int, label: str | None = None
    ) -> pl.LazyFrame:
        """Files are matched one by one, so their columns may differ in order, case and width."""
        wanted, folders = [*texts, *numbers], paths.hive_keys(self.files)
        is_text = self.untyped or self.format == "json lines"
        scans, semicolons = [], False
        for i, source in enumerate(self._plain_text(wanted) if is_text else self.files):
            with self._naming(i):
                if self.untyped:
                    head = delimited.read_head(source, wanted)
                    names, semicolons = head.names, semicolons or head.separator == ";"
                else:
                    frame = self._open(source, wanted, care)
                    names = frame.collect_schema().names()
                # A file's own column comes before a folder of the same name.
                keys = {
                    name: pl.lit(folders[i, j], dtype=folders.dtypes[j])
                    for name in texts
                    if header.matches(folders.columns, [name]) and not header.matches(names, [name])
                    for j in [header.locate(name, folders.columns)]
                }
                places = {name: header.locate(name, names) for name in wanted if name not in keys}
                if self.untyped:
                    frame = delimited.scan(source, head, places, numbers, label, care)
                else:
                    frame = frame.select(pl.nth(at).alias(name) for name, at in places.items())
            scans.append(frame.with_columns(key.alias(name) for name, key in keys.items()))
        whole = pl.concat(scans, how="diagonal_relaxed")
        return parse_numbers(whole, numbers, semicolons) if care == 2 else whole

    @contextlib.contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if len(self.files) < 2:
                raise
            raise InputError(f"In {str(self.files[index])!r}: {error}") from error

    def _open(self, source: Any, wanted: Sequence[str], care: int) -> pl.LazyFrame:
        if self.format == "ipc stream":
            return pl.read_ipc_stream(source).lazy()
        if self.format != "json lines":
            scan = pl.scan_parquet if self.format == "parquet" else pl.scan_ipc
            return scan(source, glob=False, hive_partitioning=False)
        frame = pl.scan_ndjson(source, infer_schema_length=None if care else 100)
        known = [name for name, dtype in frame.collect_schema().items() if dtype != pl.Null]
        if not care and header.matches(known, wanted) < len(wanted):
            raise delimited.UntidyError  # a field may first appear further down
        return frame

    def _plain_text(self, wanted: Sequence[str]) -> list[delimited.Bytes]:
        """Each file as UTF-8 that can be read more than once, through a private copy if need be."""
        if not self._sources:
            files: Sequence[Path | None] = self.files
            self._sources = [self._as_text(file, wanted) for file in files or [None]]
        return self._sources

    def _as_text(self, file: Path | None, wanted: Sequence[str]) -> delimited.Bytes:
        if file and self.format == "workbook":
            from fastclf.inputs.files import workbook

            return self._copy(lambda out: workbook.as_csv(file, wanted, self._sheet, out))
        source: delimited.Bytes
        if file and file.is_file():
            source = file
        else:  # a pipe
            with file.open("rb") if file else contextlib.nullcontext(sys.stdin.buffer) as pipe:
                source = self._copy(lambda out: shutil.copyfileobj(pipe, out))
        encoding = self._encoding
        if not encoding and self.format == "json lines" and delimited.has_bom(source):
            encoding = "utf-8-sig"  # Polars skips the mark in CSV only
        if encoding is None:
            return source
        return self._copy(lambda out: delimited.as_utf8(source, encoding, out))

    def _copy(self, write: Callable[[IO[bytes]], None]) -> IO[bytes]:
        out = self._scratch.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        write(out)
        out.seek(0)
        return out
