"""Questions about all the classes together, by the highest score in each row."""

from collections.abc import Iterator
from numbers import Integral

import numpy as np
import polars as pl

from fastclf.engine.reduction import Collect, Columns
from fastclf.engine.table import Table
from fastclf.engine.types import Array, FloatArray
from fastclf.errors import InputError
from fastclf.inputs.decisions import Verdicts
from fastclf.measures.lines import Labels, Lines
from fastclf.results import frames
from fastclf.results.frames import Placed
from fastclf.results.state import State


def matrix(state: State) -> pl.DataFrame:
    classes, sections = state.request.classes, []
    tallies = list(_tallies(state, "matrix"))
    frames.check_fits(state, len(classes), 5, "Use fewer segments, or top_k_accuracy.")
    for number, segments, verdicts, weights in tallies:
        shape = state.shown_levels[number].segments, len(classes), len(classes)
        cells = np.ravel_multi_index((segments, verdicts.true, verdicts.winner), shape)
        n = np.bincount(cells, weights, np.prod(shape))
        segments, true, winner = np.indices(shape, np.uint32).reshape(3, -1)
        lines = Lines(
            {"actual": Labels(classes, true), "predicted": Labels(classes, winner), "n": n},
            segments,
        )
        sections.append(Placed(number, None, lines))
    return frames.assemble(state, sections)


def top_k_accuracy(state: State, k: int = 1) -> pl.DataFrame:
    if not isinstance(k, Integral) or isinstance(k, bool) or k < 1:
        raise InputError(f"k must be a whole number of 1 or more, not {k!r}.")
    places, sections = min(k, len(state.models)), []
    for number, segments, verdicts, weights in _tallies(state, "top_k_accuracy"):
        chance = np.clip((places - verdicts.above) / (verdicts.tied + 1), 0, 1)
        value = np.bincount(segments, weights * chance) / np.bincount(segments, weights)
        sections.append(Placed(number, None, Lines({"value": value})))
    return frames.assemble(state, sections)


def _tallies(state: State, use: str) -> Iterator[tuple[int, Array, Verdicts, FloatArray]]:
    """For each level: its number, and the segment and weight of each distinct verdict."""
    if not state.verdicts:
        raise InputError(f"{use} needs the scores of all classes in each row. Pass classes=.")
    for number, ranking in enumerate(state.verdicts):
        segments, packed, weights = ranking.reduce(Collect(_distinct))
        yield number, segments, Verdicts.unpack(packed, len(state.models)), weights


def _distinct(table: Table) -> Columns:
    ends, keys, _, weights = table.steps
    return table.segment_numbers(ends), keys, weights
