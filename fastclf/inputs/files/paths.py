"""Which files a path means, and what their folders' names say of them."""

import contextlib
import glob
import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from fastclf.errors import InputError, MissingFileError
from fastclf.inputs.key_values import with_integers


def expand(path: str) -> list[Path]:
    """Folders and globs leave out what Spark and Hive write beside the data, unless it is named."""
    path = os.path.expanduser(path)
    if os.path.exists(path) and not os.path.isdir(path):
        return [Path(path)]
    found = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    files: list[Path] = []
    for match in map(Path, found):
        files += sorted(match.rglob("*")) if match.is_dir() else [match]
    if any("_delta_log" in file.parts for file in files):
        raise InputError(f"{path!r} is a Delta table. Evaluate polars.scan_delta of it instead.")
    named = set(Path(path).parts)
    shown = (f for f in files if all(part in named or part[0] not in "._" for part in f.parts))
    if not (files := [file for file in dict.fromkeys(shown) if not file.is_dir()]):
        raise MissingFileError(f"No file is at {path!r}. Check the path.")
    return files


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
