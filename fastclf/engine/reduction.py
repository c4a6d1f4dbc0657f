"""How an answer is put together from blocks, be they in cache, on disk or on other machines."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastclf.engine import threads
from fastclf.engine.table import Table
from fastclf.engine.types import Array

Columns = Sequence[Array]


class Partial(NamedTuple):
    """Equally long columns for the cells from `first` on. A cell is a segment or a bin of one."""

    first: int
    columns: Columns


class Reduction(ABC):
    """Reduces each block, then merges neighbours' results. Equal reductions run only once."""

    @abstractmethod
    def partial(self, table: Table) -> Partial: ...

    @abstractmethod
    def merge(self, parts: Sequence[Partial]) -> Partial: ...


class Cellwise(Reduction):
    """A reduction to a fixed number of cells, of which neighbouring blocks may share some."""

    blank: ClassVar[Sequence[Any]] = ()  # each column's value in a cell that no block reached

    @abstractmethod
    def combine(self, earlier: Columns, later: Columns) -> Columns: ...

    def merge(self, parts: Sequence[Partial]) -> Partial:
        return merge_cells(parts, self.combine, self.blank)


def merge_cells(
    parts: Sequence[Partial],
    combine: Callable[[Columns, Columns], Columns],
    blanks: Sequence[Any] = (),
) -> Partial:
    """Lay consecutive partials end to end, combining the cells in which they overlap."""
    origin = parts[0].first
    size = max(first + len(columns[0]) for first, columns in parts) - origin
    merged = [np.empty(size, column.dtype) for column in parts[0].columns]
    for column, blank in zip(merged, blanks, strict=False):
        column.fill(blank)
    filled = 0
    for first, columns in parts:
        start, stop = first - origin, first - origin + len(columns[0])
        shared = max(min(filled, stop) - start, 0)
        if shared:
            seen = [column[start : start + shared] for column in merged]
            both = combine(seen, [column[:shared] for column in columns])
            for view, values in zip(seen, both, strict=True):
                view[:] = values
        if start + shared < stop:
            for column, values in zip(merged, columns, strict=True):
                column[start + shared : stop] = values[shared:]
            filled = stop
    return Partial(origin, merged)


@dataclass(frozen=True)
class Fold(Cellwise):
    """Columns of one value a piece, from `function(table, *arguments)`, joined by a ufunc."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    join: np.ufunc = np.add

    def partial(self, table: Table) -> Partial:
        return Partial(table.first, self.function(table, *self.arguments))

    def combine(self, earlier: Columns, later: Columns) -> Columns:
        return list(map(self.join, earlier, later))


@dataclass(frozen=True)
class Collect(Reduction):
    """Columns of any length, from `function(table)`, one block after another."""

    function: Callable[[Table], Columns]

    def partial(self, table: Table) -> Partial:
        return Partial(0, self.function(table))

    def merge(self, parts: Sequence[Partial]) -> Partial:
        by_column = list(zip(*(part.columns for part in parts), strict=True))
        rows = sum(len(column) for part in parts for column in part.columns[:1])
        return Partial(0, threads.run(np.concatenate, by_column, rows))


def merge_each(
    reductions: Sequence[Reduction], found: Sequence[Sequence[Partial]]
) -> list[Partial]:
    """Merge `found[run][reduction]` over the runs."""
    if len(found) == 1:
        return list(found[0])
    return [r.merge(parts) for r, parts in zip(reductions, zip(*found, strict=True), strict=True)]
