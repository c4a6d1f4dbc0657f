"""Which rows the slices of different slicings share. The rows must be in memory."""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastclf.engine.subsets import segment_of_each_row
from fastclf.engine.types import Array, BoolArray, IntArray
from fastclf.results.state import State


class Slice(NamedTuple):
    level: int
    segment: int


class Overlaps:
    """Each answer is kept, since a search sets hundreds of slices against the same few."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._columns = [set(names) for names in state.request.groupings[: len(state.levels)]]
        self.parents = functools.cache(self._parents)
        self.shared = functools.cache(self._shared)
        self._coarser = functools.cache(self._find_coarser)
        self._numbers = functools.cache(self._find_numbers)
        self._segments = functools.cache(lambda n: segment_of_each_row(state.levels[n].rankings[0]))
        self._members = functools.lru_cache(16)(lambda one: np.flatnonzero(self.rows(one)))
        self._within = functools.lru_cache(512)(self._segments_within)

    def rows(self, one: Slice) -> BoolArray:
        """Whether each input row is in the slice."""
        masks = (self._segments(level) == segment for level, segment in self._factors(one))
        return functools.reduce(np.logical_and, masks)

    def _shared(self, finding: Slice, other: Slice) -> int:
        """How many rows are in both. It takes time for the rows of `finding` alone."""
        masks = (self._within(finding, level) == segment for level, segment in self._factors(other))
        return int(np.count_nonzero(functools.reduce(np.logical_and, masks)))

    def _parents(self, one: Slice) -> list[Slice]:
        """The slices that this one is a cross of."""
        values = self._state.slice_values
        own = values[one.level].row(one.segment, named=True)
        return [
            Slice(level, self._numbers(level)[repr([own[name] for name in values[level].columns])])
            for level in self._coarser(one.level)
        ]

    def _factors(self, one: Slice) -> list[Slice]:
        """A cross is what its parents share, which spares reading its own level."""
        covered = {name for level in self._coarser(one.level) for name in self._columns[level]}
        return self.parents(one) if covered == self._columns[one.level] else [one]

    def _find_coarser(self, level: int) -> list[int]:
        return [other for other, names in enumerate(self._columns) if names < self._columns[level]]

    def _find_numbers(self, level: int) -> dict[Any, int]:
        """Each segment by the text of its keys, in which NaN equals itself."""
        rows = self._state.slice_values[level].iter_rows()
        return {repr(list(row)): segment for segment, row in enumerate(rows)}

    def _segments_within(self, finding: Slice, level: int) -> Array:
        members: IntArray = self._members(finding)
        return self._segments(level)[members]
