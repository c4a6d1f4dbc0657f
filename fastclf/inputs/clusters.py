"""The cluster column, which is only named when an interval is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastclf.engine.ranking import MemoryRanking
from fastclf.engine.rows import Sample
from fastclf.engine.types import Array
from fastclf.errors import InputError
from fastclf.inputs import segments
from fastclf.inputs.columns import as_series, missing_rows
from fastclf.inputs.faults import Fault
from fastclf.inputs.intake import intake
from fastclf.inputs.request import Request, check_columns
from fastclf.inputs.sources import Source


@dataclass(frozen=True)
class Clusters:
    """`rankings` are given if the source reads again, to check that its rows have stayed."""

    source: Source
    request: Request
    rows: int
    origin: Array | None
    rankings: Sequence[MemoryRanking] = ()

    def __call__(self, cluster: Any) -> Array:
        """Each evaluated row's cluster, numbered in the order of the clusters' values."""
        name = cluster if isinstance(cluster, str) else "cluster"
        series = as_series(self._column(name) if isinstance(cluster, str) else cluster, name)
        if len(series) != self.rows:
            raise InputError(
                f"cluster has {len(series):,} values, but the data {self.rows:,} rows."
            )
        if (nulls := missing_rows(series)) is not None:
            rows = np.flatnonzero(nulls)
            rows = rows if self.origin is None else np.intersect1d(rows, self.origin)
            if len(rows):
                remedy = "Give every row a cluster."
                raise Fault(name, "is null or NaN", remedy, len(rows), int(rows[0]), None).error()
        series = series if self.origin is None else series[self.origin]
        return segments.groups(series.to_frame())[0].astype(np.uint32)

    def _column(self, name: str) -> Any:
        table = self.source.table(self.request, name)
        check_columns([name], list(table.columns))
        if self.rankings:
            samples = intake(table, replace(self.request, by=())).samples
            if len(samples) != len(self.rankings) or not all(map(_same, samples, self.rankings)):
                raise InputError(
                    f"The data came back changed or reordered when {name!r} was read. "
                    "Collect it into a DataFrame, and evaluate that."
                )
        return table[name]


def _same(sample: Sample, ranking: MemoryRanking) -> bool:
    keys = sample.scale.encode(sample.scores)
    return len(keys) == ranking.rows and all(
        np.array_equal(keys[rows := block.input_rows], block.keys)
        and np.array_equal(sample.labels[rows], block.labels)
        for block in ranking.blocks
    )
