"""A sample sort over batches, as pure steps that a local loop or Dask can run.

    batch --make_run--> run --census--> plan --route--> slices --settle--> part

A run is a sorted batch with its ties merged, so constant scores shrink to nothing. A *lane* is one
model at one level. A part is a range of one lane's (segment, score) order, small enough to sort.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fastclf.backends.memory import sort_batch
from fastclf.engine.block import Block, Ledger
from fastclf.engine.collapse import Flat, collapse
from fastclf.engine.keys import Scale
from fastclf.engine.ranking import rank
from fastclf.engine.rows import COPIES, NO_WEIGHTS, Codes, Sample
from fastclf.engine.types import Array, FloatArray, IntArray
from fastclf.errors import InputError
from fastclf.inputs import segments
from fastclf.inputs.intake import Findings, intake
from fastclf.inputs.request import Request
from fastclf.inputs.scores import Dictionary

PROBES_A_PART = 256  # which makes parts equal to within about 6%


class Census(NamedTuple):
    """What the planner needs to know of some runs. It grows with segments, not with rows.

    By lane: the `scales`, each segment's positive and negative observations (`sizes`), and a
    random sample of (segment, key) pairs (`probes`).
    """

    findings: Findings
    keys: pl.DataFrame = pl.DataFrame()
    scales: Sequence[Scale] = ()
    sizes: Sequence[FloatArray] = ()
    probes: Sequence[IntArray] = ()


@dataclasses.dataclass
class Run:
    census: Census
    lanes: Sequence[Flat] = ()

    def __sizeof__(self) -> int:  # Dask spills by this
        return sum(column.nbytes for lane in self.lanes for column in lane)


@dataclasses.dataclass
class Part:
    blocks: list[Block]
    ledger: Ledger

    def __sizeof__(self) -> int:
        return sum(block.nbytes for block in self.blocks)


def make_run(data: Any, request: Request, part_rows: int, number: int) -> Run:
    batch = intake(data, request)
    if not batch.samples:
        return Run(Census(batch.findings))
    if any(isinstance(sample.scale, Dictionary) for sample in batch.samples):
        raise InputError(
            "Scores of more than 18 digits can only be evaluated in memory. "
            "Cast them to Float64 or to a Decimal with fewer places."
        )
    levels, random = sort_batch(batch, request), np.random.default_rng(number)
    keys, rankings = levels[0].keys, [r for level in levels for r in level.rankings]
    lanes, probes = [], []
    for ranking in rankings:
        flat = collapse(ranking)
        size = len(flat.keys)
        picked = random.integers(0, size, random.binomial(size, min(PROBES_A_PART / part_rows, 1)))
        probes.append(np.array([flat.segments[picked], flat.keys[picked]]))
        copies = flat.copies if request.weight is not None else NO_WEIGHTS  # else the weights
        numbers = flat.segments if ranking.segments > 1 else flat.segments[:0]
        lanes.append(Flat(numbers, flat.keys, flat.tags.astype(np.uint8) & 1, flat.weights, copies))
    scales, sizes = [r.scale for r in rankings], [np.array(r.sizes) for r in rankings]
    return Run(Census(batch.findings, keys, scales, sizes, probes), lanes)


def merge(request: Request, *censuses: Census) -> Census:
    """The census of consecutive runs."""
    findings = sum((census.findings for census in censuses), Findings())
    filled = [census for census in censuses if census.scales]
    if not filled:
        return Census(findings)
    for census in filled:
        for name, a, b in zip(request.scores, filled[0].scales, census.scales, strict=False):
            if a != b:
                raise InputError(
                    f"{name!r} is {a.dtype} in some partitions and {b.dtype} in others. "
                    "Cast it to one dtype."
                )
    keys, numbers = _union([census.keys for census in filled], request)
    sizes, probes = [], []
    for lane in range(len(filled[0].scales)):
        pooled = lane >= len(request.scores)
        sizes.append(np.zeros((2, 1 if pooled else max(keys.height, 1))))
        found = []
        for census, number in zip(filled, numbers, strict=True):
            number = np.zeros(1, np.int64) if pooled else number
            sizes[lane][:, number] += census.sizes[lane]
            found.append([number[census.probes[lane][0]], census.probes[lane][1]])
        probes.append(np.hstack(found))
    return Census(findings, keys, filled[0].scales, sizes, probes)


def _union(tables: list[pl.DataFrame], request: Request) -> tuple[pl.DataFrame, list[IntArray]]:
    """All the tables' segments in order, and the numbers that each table's get among them."""
    if not request.by:
        return tables[0], [np.zeros(1, np.int64)] * len(tables)
    numbers, keys = segments.groups(pl.concat(tables, how="vertical_relaxed"), request.untyped)
    return keys, np.split(numbers, np.cumsum([table.height for table in tables[:-1]], dtype=int))


@dataclasses.dataclass
class Plan:
    """Where to cut each lane: a part holds the rows from one (segment, key) up to the next."""

    request: Request
    keys: pl.DataFrame
    scales: Sequence[Scale]
    cuts: list[IntArray]

    @classmethod
    def of(cls, census: Census, request: Request, part_rows: int) -> "Plan":
        every = min(PROBES_A_PART, part_rows)
        ordered = (probes[:, np.lexsort(probes[::-1])] for probes in census.probes)
        cuts = [np.unique(probes[:, every::every], axis=1) for probes in ordered]
        return cls(request, census.keys, census.scales, cuts)

    @property
    def lanes(self) -> list[int]:
        """The lane of each part."""
        return [lane for lane, cuts in enumerate(self.cuts) for _ in range(cuts.shape[1] + 1)]

    def route(self, run: Run) -> Iterator[tuple[int, Flat]]:
        """Slices of `run`, with the job's segment numbers, and the part that each belongs to."""
        if not run.lanes:
            return
        _, (_, numbers) = _union([self.keys, run.census.keys], self.request)
        part = itertools.count()
        for lane, (flat, cuts) in enumerate(zip(run.lanes, self.cuts, strict=True)):
            if self.request.by and lane < len(self.request.scores):
                local = flat.segments if len(flat.segments) else np.zeros(len(flat.keys), np.uint8)
                flat = flat._replace(segments=numbers.astype(np.uint32)[local])
            bounds = [0, *(_find(flat, *cut) for cut in cuts.T.tolist()), len(flat.keys)]
            for (start, stop), number in zip(itertools.pairwise(bounds), part, strict=False):
                if start < stop:
                    yield number, flat.cut(start, stop)


def _find(flat: Flat, segment: int, key: int) -> int:
    start, stop = 0, len(flat.keys)
    if len(flat.segments):
        start, stop = flat.segments.searchsorted(np.array([segment, segment + 1], np.uint32))
    return int(start + flat.keys[start:stop].searchsorted(key))


def settle(slices: Sequence[Flat], scale: Scale, sampled: bool) -> Part | None:
    """Sort one part. `sampled` says that weights are sampling weights, not frequencies."""
    if not slices:
        return None
    numbers, keys, labels = (np.concatenate([flat[i] for flat in slices]) for i in range(3))
    weights, copies = (_ones_where_absent(slices, name) for name in ("weights", "copies"))
    codes = Codes(numbers, int(numbers.min()), int(numbers.max())) if len(numbers) else Codes()
    ranking = rank(
        Sample(
            labels,
            keys,
            scale.of_keys,
            weights,
            codes,
            {COPIES: copies} if sampled and len(copies) else {},
            not sampled,
        )
    )
    return Part(ranking.blocks, Ledger(ranking.codes + codes.low, np.array(ranking.totals)))


def _ones_where_absent(slices: Sequence[Flat], name: str) -> Array:
    columns = [getattr(flat, name) for flat in slices]
    if not any(map(len, columns)):
        return NO_WEIGHTS
    pairs = zip(columns, slices, strict=True)
    return np.concatenate([c if len(c) else np.ones(len(flat.keys)) for c, flat in pairs])
