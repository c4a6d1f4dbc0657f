"""Files as a source of rows."""

from collections import deque
from dataclasses import replace
from typing import Any

import polars as pl

from fastclf.inputs import labels
from fastclf.inputs.files.dataset import Dataset
from fastclf.inputs.request import Request
from fastclf.inputs.sources import Reading, Source, check_counts, start_reading, unlisted_markers


class Files(Source):
    rereads = True

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset, dataset.name)
        self.files = dataset.files

    def prepare(self, request: Request) -> Request:
        request, dataset = replace(request, untyped=self.data.untyped), self.data
        markers = [name for name in unlisted_markers(request) if dataset.has(name, request.columns)]
        if markers:
            columns = [*request.columns, *markers]
            check_counts(dataset.read(columns, [], pl.LazyFrame.collect), markers, request)
        if request.untyped:
            return request
        schema = dataset.read(request.columns, request.numbers, pl.LazyFrame.collect_schema)
        return labels.match_dtype(request, schema)

    def plan(self, request: Request) -> pl.LazyFrame:
        """The way to read the files that serves to their end."""

        def tried(frame: pl.LazyFrame) -> pl.LazyFrame:
            if self.data.untyped or self.data.format == "json lines":
                deque(frame.collect_batches(), maxlen=0)
            return frame

        return self._read(request, tried)

    def read(self, request: Request, most: int) -> Reading:
        reading = self._read(request, lambda frame: start_reading(frame, most))
        return reading if reading.rest is None else start_reading(self.plan(request), 0)

    def table(self, request: Request, further: str) -> pl.DataFrame:
        columns = [*dict.fromkeys([*request.columns, further])]
        return self.data.read(columns, request.numbers, pl.LazyFrame.collect)

    def _read(self, request: Request, use: Any) -> Any:
        label = None if request.label in (*request.by, *request.numbers) else request.label
        return self.data.read(request.columns, request.numbers, use, label)
