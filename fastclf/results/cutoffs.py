"""Thresholds that were chosen elsewhere, matched to this evaluation's segments and models."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from fastclf.engine.keys import Scale
from fastclf.engine.types import IntArray
from fastclf.errors import InputError, listing
from fastclf.inputs import segments
from fastclf.inputs.columns import as_series
from fastclf.inputs.request import check_columns
from fastclf.inputs.saved_keys import alike
from fastclf.measures.cuts import Cutoff
from fastclf.results.state import State


def matched(state: State, table: Any) -> Iterator[tuple[int, int, Cutoff]]:
    """The cutoff of each shown level and model, from a Polars or pandas frame of thresholds.

    A null threshold selects nobody. A segment that the frame lacks has no matrix.
    """
    check_columns(["threshold"], list(table.columns))
    model_column = state.request.model_column
    names = [n for n in dict.fromkeys([*state.key_names, model_column]) if n in table.columns]
    if state.request.slices and "slice" not in names:  # then `value` is an objective's, no key
        names = [name for name in names if name != "value"]
    thresholds = as_series(table["threshold"], "threshold")
    theirs = [as_series(table[name], name) for name in names]
    keyed = any(name in state.key_names for name in names)
    pooled = pl.repeat(False, len(thresholds), eager=True)
    if "overall" in table.columns and "overall" not in names:
        pooled = as_series(table["overall"], "overall").cast(pl.String).str.to_lowercase() == "true"

    for model, model_name in enumerate(state.models):
        found = False
        for number, level in enumerate(state.shown_levels):
            # Pooled thresholds serve pooled rows, and all rows if no key tells segments apart.
            wants_pooled = level is state.pool if keyed else pooled.any()
            usable = (pooled == wants_pooled).arg_true()
            ours = [_key(level.keys, name, model_column, model_name) for name in names]
            rows = _rows(ours, [column[usable] for column in theirs], level.segments, len(usable))
            own = thresholds[usable].gather(pl.Series(rows).replace(-1, None))
            cutoff = _cutoff(level.rankings[model].scale, own)
            found |= bool((rows >= 0).any())
            yield number, model, Cutoff(cutoff.keys, np.where(rows < 0, np.nan, cutoff.shares))
        if not found:
            raise InputError(
                f"No row of at matches {model_column} {model_name!r} in {listing(names)}. "
                "Drop the columns that are not meant to match."
            )


def _key(keys: pl.DataFrame, name: str, model_column: str, model_name: Any) -> pl.Series:
    """A column that results have for these keys. Pooled rows have null keys."""
    if name in keys.columns:
        return keys[name]
    value = model_name if name == model_column else None
    return pl.Series(name, [value]).new_from_index(0, max(keys.height, 1))


def _rows(ours: list[pl.Series], theirs: list[pl.Series], count: int, offered: int) -> IntArray:
    """For each of our `count` rows of keys, the one of theirs that equals it, or -1."""
    numbers = np.zeros(count + offered, np.int64)
    if ours:
        numbers = segments.groups(pl.DataFrame(list(map(_stacked, ours, theirs))))[0]
    wanted, given = numbers[:count], numbers[count:]
    if (np.bincount(given, minlength=len(numbers))[wanted] > 1).any():
        raise InputError(
            "at has several thresholds for one segment and model. Filter it to one, or evaluate "
            "by the keys that tell them apart."
        )
    row_of = np.full(len(numbers), -1)
    row_of[given] = np.arange(offered)
    return row_of[wanted]


def _stacked(ours: pl.Series, theirs: pl.Series) -> pl.Series:
    """In one dtype. A table that was saved and read again may have text for dates or grades."""
    kinds = [(s.dtype.is_numeric(), s.dtype.is_temporal()) for s in (ours, theirs)]
    if theirs.dtype == pl.String:
        ours, theirs = alike(ours, theirs)
    elif ours.dtype != theirs.dtype and (kinds[0] != kinds[1] or not any(kinds[0])):
        ours, theirs = ours.cast(pl.String), theirs.cast(pl.String)
    return pl.concat([ours.to_frame(), theirs.to_frame()], how="vertical_relaxed").to_series()


def _cutoff(scale: Scale, thresholds: pl.Series) -> Cutoff:
    """A key and a share for each threshold. Floats may all differ, so they are encoded at once."""
    if thresholds.dtype.is_float():
        thresholds = thresholds.fill_nan(None)  # pandas' null
        if scale.dtype.kind == "f":
            with np.errstate(over="ignore"):
                keys = scale.encode(thresholds.to_numpy().astype(scale.dtype))
            return Cutoff.through(keys, thresholds.is_not_null().to_numpy())
    numbers, distinct = segments.groups(thresholds.to_frame())
    cutoff = Cutoff.at(scale, distinct.to_series().to_list())
    return Cutoff(cutoff.keys[numbers], cutoff.shares[numbers])
