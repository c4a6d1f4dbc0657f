"""A path, glob or folder, as one LazyFrame of the columns that are needed."""

import contextlib
import glob
import os
import re
import shutil
import sys
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import polars as pl

from fastclf.errors import InputError, MissingFileError, listing
from fastclf.files import delimited, header

T = TypeVar("T")

_FORMATS = {
    "parquet": (".parquet", ".pq", ".parq"),
    "ipc": (".arrow", ".ipc", ".feather"),
    "ipc stream": (".arrows",),
    "json lines": (".jsonl", ".ndjson", ".json"),
    "workbook": (".xlsx", ".xlsm", ".xls", ".ods"),
}


def expand(path: str) -> list[Path]:
    """The files that `path` means. Folders leave out what Spark and Hive write beside the data."""
    path = os.path.expanduser(path)
    found = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    files: list[Path] = []
    for match in map(Path, found):
        inside = sorted(file for file in match.rglob("*") if file.is_file())
        shown = (f for f in inside if not any(p[0] in "._" for p in f.relative_to(match).parts))
        files += shown if match.is_dir() else [match]
    if not files:
        raise MissingFileError(f"No file is at {path!r}. Check the path.")
    return list(dict.fromkeys(files))


def _format(path: Path) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return next((name for name, suffixes in _FORMATS.items() if suffix in suffixes), "text")


class Dataset:
    """The format follows the extension; anything else, and `-` for stdin, is delimited text."""

    def __init__(self, path: str, encoding: str | None = None, sheet: str | None = None) -> None:
        self.name = "standard input" if path == "-" else path
        self.files = [] if path == "-" else expand(path)
        self._encoding, self._sheet = encoding, sheet
        formats = sorted({_format(file) for file in self.files}) or ["text"]
        if len(formats) > 1:
            raise InputError(f"{path!r} mixes formats ({listing(formats)}). Use a narrower glob.")
        self.format = formats[0]
        self._sources: list[delimited.Bytes] = []
        self._scratch = contextlib.ExitStack()
        weakref.finalize(self, self._scratch.close)

    @property
    def typed(self) -> bool:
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
        *quick, careful = range(3 if self.typed else 2 if self.format == "json lines" else 1)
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
                    "encoding='cp1252' or 'utf-16' (--encoding on the command line)."
                )
            raise InputError(f"Cannot read {self.name!r}: {reason}") from error

    def _scan(
        self, texts: Sequence[str], numbers: Sequence[str], care: int, label: str | None = None
    ) -> pl.LazyFrame:
        wanted = [*texts, *numbers]
        if self.typed:
            scans = [
                delimited.scan(s, texts, numbers, label, care) for s in self._plain_text(wanted)
            ]
            return pl.concat(scans, how="vertical_relaxed")
        if self.format == "json lines":
            sources: Any = self._plain_text(wanted)
            frame = pl.scan_ndjson(sources, infer_schema_length=None if care else 100)
        elif self.format == "ipc stream":
            frame = pl.concat(map(pl.read_ipc_stream, self.files)).lazy()
        else:
            frame = self._columnar()
        schema = frame.collect_schema()
        names = schema.names()
        known = [name for name in names if schema[name] != pl.Null]
        if self.format == "json lines" and not care and header.matches(known, wanted) < len(wanted):
            raise delimited.UntidyError  # a field may first appear further down
        return frame.select(pl.nth(header.locate(name, names)).alias(name) for name in wanted)

    def _columnar(self) -> pl.LazyFrame:
        scan = pl.scan_parquet if self.format == "parquet" else pl.scan_ipc
        folders = [part.partition("=") for file in self.files for part in file.parent.parts]
        keys = {key for key, equals, _ in folders if equals}
        if not keys:
            return scan(self.files, glob=False, hive_partitioning=False)
        inferred = scan(self.files, glob=False, hive_partitioning=True).collect_schema()
        padded = {key for key, _, value in folders if re.fullmatch(r"[-+]?0\d+", value)}
        schema = {
            key: pl.String if key in padded else inferred[key] for key in inferred if key in keys
        }
        return scan(self.files, glob=False, hive_partitioning=True, hive_schema=schema)

    def _plain_text(self, wanted: Sequence[str]) -> list[delimited.Bytes]:
        """Each file as UTF-8 that can be read more than once, through a private copy if need be."""
        if not self._sources:
            files: Sequence[Path | None] = self.files
            self._sources = [self._as_text(file, wanted) for file in files or [None]]
        return self._sources

    def _as_text(self, file: Path | None, wanted: Sequence[str]) -> delimited.Bytes:
        if file and self.format == "workbook":
            from fastclf.files import workbook

            return self._copy(lambda out: workbook.as_csv(file, wanted, self._sheet, out))
        source: delimited.Bytes
        if file and file.is_file():
            source = file
        else:  # a pipe
            with file.open("rb") if file else contextlib.nullcontext(sys.stdin.buffer) as pipe:
                source = self._copy(lambda out: shutil.copyfileobj(pipe, out))
        if (encoding := self._encoding) is None:
            return source
        return self._copy(lambda out: delimited.as_utf8(source, encoding, out))

    def _copy(self, write: Callable[[IO[bytes]], None]) -> IO[bytes]:
        out = self._scratch.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        write(out)
        out.seek(0)
        return out
