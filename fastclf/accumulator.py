"""Collect batches in a training or validation loop, and evaluate them exactly at its end."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from fastclf.backends.driver import Placement
from fastclf.backends.scratch import Extent, Scratch
from fastclf.engine import room
from fastclf.errors import InputError, InputTypeError, listing
from fastclf.evaluation import Evaluation
from fastclf.inputs import arrays, labels
from fastclf.inputs.columns import Column, as_column, as_series
from fastclf.inputs.forked import check_polars_runs
from fastclf.inputs.intake import examine
from fastclf.inputs.matrix import as_matrix
from fastclf.inputs.request import Request, check_columns
from fastclf.inputs.sources import Reading, Source
from fastclf.results.building import build

HeldColumns = dict[str, Column]
Spilled = tuple[Scratch, Extent]

_SHARE = 4  # the rows held are this small a part of the limit, since sorting them takes the rest
_SMALL = 1 << 26  # bytes that are held without asking how much memory there is


class Accumulator:
    """Keeps a copy of each batch, on disk past `memory_limit`. Options are `evaluate_arrays`'s.

    >>> import fastclf as fc
    >>> acc = fc.Accumulator()
    >>> acc.update([0, 1], [0.1, 0.35])
    >>> acc.update([0, 1], [0.4, 0.8])
    >>> acc.evaluate().scalars("roc_auc")
    {'roc_auc': 0.75}
    """

    def __init__(
        self,
        *,
        pos_label: Any = None,
        classes: Iterable[Any] | None = None,
        higher_is_positive: bool | Mapping[str, bool] = True,
        from_logits: bool = False,
        missing: str = "raise",
        overall: bool = False,
        memory_limit: str | int | None = None,
    ) -> None:
        self._options: dict[str, Any] = {
            "pos_label": pos_label,
            "classes": arrays.as_classes(classes),
            "higher_is_positive": higher_is_positive,
            "from_logits": from_logits,
            "missing": missing,
            "overall": overall,
        }
        self._limit = None if memory_limit is None else room.parse_size(memory_limit)
        self.reset()

    def reset(self) -> None:
        """Forget all batches. Evaluations already made stay as they are."""
        self._shape: _Shape | None = None
        self._labels: Counter[Any] = Counter()
        self._spilled: list[Spilled] = []
        self._held: list[HeldColumns] = []
        self._bytes = 0
        self._scratch: Scratch | None = None

    def update(
        self,
        y_true: Any,
        y_score: Any,
        sample_weight: Any = None,
        by: Any = None,
        group: Any = None,
        amount: Any = None,
    ) -> None:
        """Add one batch. If it is refused, nothing changes."""
        check_polars_runs()
        given, roles = arrays.as_columns(y_true, y_score, sample_weight, by, group, amount)
        known = self._shape if self._shape and self._shape.has(roles) else None
        request = known.request if known else Request(**roles, **self._options)
        batch = {name: _copy(values, name, request) for name, values in given.items()}
        findings = examine(batch, request)
        if findings.faults:
            raise findings.faults[0].error()
        if findings.rows:
            shape = (
                known
                if known and known.fits(batch)
                else _Shape(known.roles if known else roles, request, batch)
            )
            self._add(shape, findings.labels, [], [batch])

    def merge(self, other: "Accumulator") -> "Accumulator":
        """Add the batches of `other`, which stays as it is. Returns this accumulator."""
        if not isinstance(other, Accumulator):
            raise InputTypeError(f"merge takes an Accumulator, not {type(other).__name__}.")
        if differing := [k for k, value in self._options.items() if other._options[k] != value]:
            raise InputError(f"The accumulators differ in {listing(differing)}. Make them alike.")
        if other._shape is not None:
            self._add(other._shape, other._labels, other._spilled, other._held)
        return self

    def evaluate(self) -> Evaluation:
        """Of all batches so far. More can be added afterwards."""
        if self._shape is None:
            raise InputError("The accumulator has no rows. Call update first.")
        check_polars_runs()
        source: Source
        if self._spilled:
            source, limit = _Stored(self._spilled, self._held, self._shape.schema), self._limit
        else:
            source, limit = Source(_joined(self._held), "batches"), None
        return Evaluation(build(source, self._shape.request, Placement(limit)))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle cannot share a scratch file, so it holds those rows too."""
        held = [scratch.get(handle) for scratch, handle in self._spilled] + self._held
        loaded = {"_spilled": [], "_held": held, "_bytes": _size(held), "_scratch": None}
        return vars(self) | loaded

    def _add(
        self,
        shape: "_Shape",
        seen: Counter[Any],
        spilled: Sequence[Spilled],
        held: Sequence[HeldColumns],
    ) -> None:
        shape = shape if self._shape is None else self._shape.joined(shape)
        seen = self._labels + seen
        if len(seen) > len(self._labels):
            labels.check(seen, shape.request)
        size = self._bytes + _size(held)
        if size > (self._limit // _SHARE if self._limit else _SMALL) and self._is_full(size):
            self._scratch = self._scratch or Scratch()
            handle = self._scratch.put(_joined([*self._held, *held]))  # may fail, so it comes first
            spilled, held, size = [*spilled, (self._scratch, handle)], [], 0
            self._held = []
        self._shape, self._labels, self._bytes = shape, seen, size
        self._spilled += spilled
        self._held += held

    def _is_full(self, size: int) -> bool:
        if self._limit:
            return True
        return size // _SMALL > self._bytes // _SMALL and size * _SHARE > room.available()


class _Shape:
    """What the batches have in common: their columns, and a dtype that holds each."""

    def __init__(self, roles: Mapping[str, Any], request: Request, example: HeldColumns) -> None:
        self.roles, self.request = roles, request
        self._example = {name: column[:0] for name, column in example.items()}

    @property
    def schema(self) -> pl.Schema:
        return pl.DataFrame(self._example).schema

    def has(self, roles: Mapping[str, Any]) -> bool:
        """The same arrays, though dictionaries of them may be in another order."""
        return roles == self.roles or all(
            set(value) == set(roles[role]) if isinstance(value, tuple) else value == roles[role]
            for role, value in self.roles.items()
        )

    def fits(self, batch: HeldColumns) -> bool:
        return all(_same_dtype(column, batch[name]) for name, column in self._example.items())

    def joined(self, other: "_Shape") -> "_Shape":
        if other is self:
            return self
        if not self.has(other.roles):
            raise InputError(
                f"This batch has {listing(other._example)}, but earlier ones had "
                f"{listing(self._example)}. Pass the same arrays each time."
            )
        for name, ours in self.schema.items():
            theirs = other.schema[name]
            if len({_kind(ours), _kind(theirs)} - {pl.Null}) > 1:
                raise InputError(f"{name!r} holds {theirs} here, but {ours} in earlier batches.")
        return _Shape(self.roles, self.request, _joined([self._example, other._example]))


class _Stored(Source):
    """Batches of which some are on disk."""

    rereads = True

    def __init__(self, spilled: list[Spilled], held: list[HeldColumns], schema: pl.Schema) -> None:
        super().__init__(None, "batches")
        self._spilled, self._held, self._schema = list(spilled), list(held), schema

    def read(self, request: Request, most: int) -> Reading:
        check_columns(request.columns, self._schema.names())
        return Reading(deque(), self._frames())

    def _frames(self) -> Iterator[pl.DataFrame]:
        for scratch, handle in self._spilled:
            yield pl.DataFrame(scratch.get(handle)).cast(self._schema)
        if self._held:
            yield pl.DataFrame(_joined(self._held)).cast(self._schema)


def _copy(values: Any, name: str, request: Request) -> Column:
    """In memory of its own, since loops reuse their buffers."""
    if request.has_matrix and name in request.scores:
        return as_matrix(values, request).copy()
    if getattr(values, "ndim", 1) == 0:  # a last batch of one row, squeezed
        values = values.reshape(1)
    is_pandas_key = hasattr(values, "iloc") and name in request.key_inputs
    column = (
        as_series(values, name)
        if is_pandas_key
        else as_column(values, name, graded=name in request.scores)
    )
    return column.gather(np.arange(len(column))) if isinstance(column, pl.Series) else column.copy()


def _same_dtype(a: Column, b: Column) -> bool:
    return type(a) is type(b) and bool(a.dtype == b.dtype)


def _kind(dtype: pl.DataType) -> Any:
    """Numbers of any dtype can share a column, and so can matrices of them."""
    if isinstance(dtype, pl.Array):
        return pl.Array
    return pl.Float64 if dtype.is_numeric() or dtype == pl.Boolean else dtype


def _size(batches: Sequence[HeldColumns]) -> int:
    columns = (column for batch in batches for column in batch.values())
    return sum(int(c.estimated_size()) if isinstance(c, pl.Series) else c.nbytes for c in columns)


def _joined(batches: Sequence[HeldColumns]) -> HeldColumns:
    joined: HeldColumns = {}
    for name, first in batches[0].items():
        parts = [batch[name] for batch in batches]
        if isinstance(first, np.ndarray) and all(_same_dtype(part, first) for part in parts):
            joined[name] = np.concatenate(parts)
        else:
            frames = (pl.DataFrame({name: part}) for part in parts)
            joined[name] = pl.concat(frames, how="vertical_relaxed", rechunk=True).to_series()
    return joined
