"""Which source serves what a user passed as data."""

import os
from typing import Any

import polars as pl

from fastclf.inputs import frames
from fastclf.inputs.files import Dataset
from fastclf.inputs.files.source import Files
from fastclf.inputs.sources import Query, Source


def open_source(data: Any, encoding: str | None = None, sheet: str | None = None) -> Source:
    if isinstance(data, str | os.PathLike):
        return Files(Dataset(os.fspath(data), encoding, sheet))
    name = f"{type(data).__module__.partition('.')[0]} {type(data).__name__}"
    if isinstance(data, pl.LazyFrame):
        return Query(data, name)
    return Source(data if frames.is_dask(data) else frames.as_table(data), name)
