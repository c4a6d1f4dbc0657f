"""Which files a path means, and what their folders' names say of them."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from fastclf.errors import InputError, MissingFileError
from fastclf.inputs.key_values import with_integers

_BACKUPS = (".bak", ".backup", ".old", ".orig", ".tmp", ".swp", ".crc", "~")
_COPY = r"(?i)( \(\d+\)| (- )?copy( \(?\d+\)?)?)(?=\.)"  # as browsers and file managers name one
_TABLES = {  # whose folders keep files that have been removed from the table
    "_delta_log": "a Delta table. Evaluate polars.scan_delta of it",
    "metadata/*.metadata.json": "an Iceberg table. Evaluate polars.scan_iceberg of it",
    ".hoodie": "a Hudi table. Evaluate a snapshot of it",
}


def expand(*paths: str) -> list[Path]:
    """The files that paths, folders and globs mean. Each is listed once, whatever links to it."""
    files = [file for path in paths for file in _expand(os.path.expanduser(path))]
    # Of a file's several paths, one through `month=3` tells more than one through `latest`.
    by_keys = sorted(files, key=lambda file: -str(file.parent).count("="))
    chosen = {os.path.realpath(file): file for file in reversed(by_keys)}
    return [chosen[real] for real in dict.fromkeys(map(os.path.realpath, files))]


def _expand(path: str) -> list[Path]:
    """Folders and globs leave out what tools write beside the data, unless it is named."""
    if path == "-" or (os.path.exists(path) and not os.path.isdir(path)):
        return [Path(path)]
    found = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    files = [file for match in found for file in _walk(Path(match))]
    _refuse_tables(path, files)
    named = set(Path(path).parts)
    files = [f for f in files if all(part in named or not _is_hidden(part) for part in f.parts)]
    files = [file for file in files if not file.name.lower().endswith(_BACKUPS)] or files
    if not files:
        raise MissingFileError(f"No file is at {path!r}. Check the path.")
    listed = set(files)
    for file in files:
        originals = {file.with_suffix(""), file.with_name(re.sub(_COPY, "", file.name) or "_")}
        if original := min((originals - {file}) & listed, default=None):
            raise InputError(
                f"{str(file)!r} may be a copy of {original.name!r} beside it. Use a narrower glob, "
                "or if both hold rows of their own, list the files."
            )
    return files


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_", "~$"))


def _walk(path: Path, above: Sequence[Path] = ()) -> Iterator[Path]:
    """Links are followed, except back to a folder that is `above`."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:
        for child in sorted(path.iterdir()):
            if not _is_hidden(child.name):
                yield from _walk(child, [*above, real])


def _refuse_tables(path: str, files: Sequence[Path]) -> None:
    parents = {file.parent for file in files}
    for folder in {up for parent in map(Path.resolve, parents) for up in [parent, *parent.parents]}:
        for marker, table in _TABLES.items():
            if any(folder.glob(marker)):
                raise InputError(f"{path!r} reads from {table} instead.")


def hive_keys(files: Sequence[Path]) -> pl.DataFrame:
    """A row for each file, from folders such as `month=3`. Plain integers and dates convert."""
    rows = []
    for file in files:
        pairs = (map(unquote, part.split("=", 1)) for part in file.parent.parts if "=" in part)
        rows.append({k: None if v == "__HIVE_DEFAULT_PARTITION__" else v for k, v in pairs})
    names = dict.fromkeys(name for row in rows for name in row)
    keys = pl.DataFrame(
        {name: pl.Series([row.get(name) for row in rows], dtype=pl.String) for name in names}
    )
    for series in (keys := with_integers(keys)):
        with contextlib.suppress(pl.exceptions.PolarsError):
            keys = keys.with_columns(series.str.to_date("%Y-%m-%d"))
    return keys
