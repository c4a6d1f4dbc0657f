"""How far each segment's scores have drifted from a reference segment's."""

from typing import Any

import numpy as np
import polars as pl

from fastclf.engine.types import IntArray
from fastclf.errors import InputError, listing, unknown
from fastclf.inputs import key_values, segments
from fastclf.measures import tables
from fastclf.results import frames
from fastclf.results.bins import bin_count
from fastclf.results.frames import Section
from fastclf.results.state import State


def stability(state: State, over: str, reference: Any, bins: int = 10) -> pl.DataFrame:
    count, sections = bin_count(state, bins, 16), []
    for number, (keys, rankings) in enumerate(state.levels):
        against = references(keys, over, reference)
        for model, ranking in enumerate(rankings):
            sections.append(Section(number, model, tables.stability(ranking, against, count)))
    return frames.assemble(state, sections)


def references(keys: pl.DataFrame, over: str, reference: Any) -> IntArray:
    """For each segment, the one with the same other keys and `over == reference`, or -1."""
    if not keys.width:
        raise InputError(f"stability compares the values of a key. Evaluate with by={over!r}.")
    if over not in keys.columns:
        raise unknown("key", over, keys.columns)
    matches = np.flatnonzero(key_values.matching(keys[over], reference))
    if not len(matches):
        values = listing(keys[over].unique(maintain_order=True).head(11))
        raise InputError(f"reference={reference!r} is not a value of {over!r}, which has {values}.")
    groups = (
        segments.groups(keys.drop(over))[0] if keys.width > 1 else np.zeros(keys.height, np.int64)
    )
    of_group = np.full(groups.max() + 1, -1)
    of_group[groups[matches]] = matches
    return of_group[groups]
