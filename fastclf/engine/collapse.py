"""Sorted rows as flat arrays, as they are or with each tie merged into one row a class."""

from typing import NamedTuple

import numpy as np

from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Collect, Columns
from fastclf.engine.table import Table
from fastclf.engine.types import Array, FloatArray, IntArray


class Flat(NamedTuple):
    """Like a `Block`, with each row's segment number. Absent columns are empty."""

    segments: Array
    keys: IntArray
    tags: Array
    weights: FloatArray
    copies: FloatArray

    def cut(self, start: int, stop: int) -> "Flat":
        columns: list[Array] = [column[start:stop] for column in self]
        return Flat(*columns)


def flatten(ranking: Ranking) -> Flat:
    return Flat(*ranking.reduce(Collect(_as_it_is)))


def collapse(ranking: Ranking) -> Flat:
    """The tags keep only their label. The result does not depend on the input's row order."""
    if ranking.steps.sum() == ranking.rows:
        return flatten(ranking)
    return Flat(*ranking.reduce(Collect(_merged)))


def _as_it_is(table: Table) -> Columns:
    block = table.block
    return table.segment_numbers(block.ends), block.keys, block.tags, block.weights, block.copies


def _merged(table: Table) -> Columns:
    block, (ends, keys, pos, neg) = table.block, table.steps
    weights = np.column_stack([neg, pos]).ravel()
    cells = np.flatnonzero(weights)
    if len(block.weights) and not block.frequencies:
        # Rows of unequal weight vary as much as (sum w)^2 / sum(w^2) equal ones (Kish).
        squares = np.square(block.weights / table.by_row(pos, neg))
        _, _, of_pos, of_neg = table.tally(squares / block.copies if len(block.copies) else squares)
        copies = 1 / np.column_stack([of_neg, of_pos]).ravel()[cells]
    else:
        copies = weights[cells]
    labels, steps = (cells & 1).astype(np.uint32), cells >> 1
    return table.segment_numbers(ends)[steps], keys[steps], labels, weights[cells], copies
