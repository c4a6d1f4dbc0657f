"""Which reader a file gets."""

from pathlib import Path

import polars as pl

from fastclf.errors import InputError, listing
from fastclf.inputs.files import documents
from fastclf.inputs.files.contents import COMPRESSED, Contents
from fastclf.inputs.files.delimited import Delimited
from fastclf.inputs.files.table import FileTable, Wanted

_MOST_COPIES = 100  # each is an open file
_SUFFIXES = {
    "parquet": (".parquet", ".pq", ".parq"),
    "ipc": (".arrow", ".ipc", ".feather"),
    "ipc stream": (".arrows",),
    "json": (".jsonl", ".ndjson", ".json"),
    "workbook": (".xlsx", ".xlsm", ".xls", ".ods"),
    "arff": (".arff",),
}


def format_of(name: str) -> str:
    """By the extension. All else is delimited text."""
    path = Path(name.lower())
    suffix = Path(path.stem).suffix if path.suffix in COMPRESSED else path.suffix
    return next((form for form, suffixes in _SUFFIXES.items() if suffix in suffixes), "text")


def common_format(files: list[Path], name: str) -> str:
    forms = sorted({format_of(file.name) for file in files})
    if len(forms) > 1:
        raise InputError(f"{name!r} mixes formats ({listing(forms)}). Use a narrower glob.")
    return forms[0]


def open_workbook(path: Path, wanted: Wanted, sheet: str | None) -> FileTable | None:
    from fastclf.inputs.files import workbook

    return Delimited.of(workbook.as_text(path, wanted.names, sheet), wanted)


def open_table(
    contents: Contents, name: str, wanted: Wanted, encoding: str | None, files: int
) -> FileTable | None:
    """One of so many `files`. None if it is empty, as Spark writes an empty partition."""
    with contents.bytes() as stream:
        if not stream.read(1):
            return None
    match form := format_of(name):
        case "parquet" | "ipc":
            scan = pl.scan_parquet if form == "parquet" else pl.scan_ipc
            return FileTable(scan(contents.for_polars(), glob=False, hive_partitioning=False))
        case "ipc stream":
            return FileTable(pl.read_ipc_stream(contents.for_polars()).lazy())
        case "workbook":
            raise InputError("The zip archive holds a spreadsheet. Unpack it first.")
    contents = contents.decoded(encoding) if encoding else contents
    if form == "json":
        return documents.open_json(contents, wanted)
    if contents.is_gzipped and files <= _MOST_COPIES:  # to inflate it once, not for each pass
        contents = contents.inflated()
    return Delimited.of(documents.arff_as_text(contents) if form == "arff" else contents, wanted)
