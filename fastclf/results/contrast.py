"""One segment against another."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from fastclf.engine.types import IntArray
from fastclf.measures.lines import Entries, Labels, Lines
from fastclf.results import references, uncertainty
from fastclf.results.frames import Placed
from fastclf.results.state import State
from fastclf.results.uncertainty import Ask


def contrast(
    state: State,
    ask: Ask,
    over: str,
    reference: Any,
    within: str | Iterable[str] | None = None,
    ratio: bool = False,
    adjust: str = "holm",
) -> pl.DataFrame:
    """A row for each segment that is no part of a reference, model and metric."""
    from fastclf.inference import lines

    uncertainty.check_adjust(adjust)
    state = state.segmented()
    by_level = references.resolve(state, over, reference, within)
    study, sections = uncertainty.studies(state, ask, columns=14, fixed_cuts=True), []
    for number, (level, found) in enumerate(zip(state.levels, by_level, strict=True)):
        shown = np.flatnonzero(found.part_of < 0)
        for model, ranking in enumerate(level.rankings):
            pooled, against = found.locate(ranking)
            own = study([ranking])
            other = own if pooled is ranking else study([pooled])
            for index in range(len(ask.measures)):
                every = lines.contrast(own, other, against, index, ratio).columns
                columns = {name: _take(cell, shown) for name, cell in every.items()}
                sections.append(Placed(number, model, Lines(columns, shown)))
    return uncertainty.tests(state, sections, adjust)


def _take(cell: Entries, rows: IntArray) -> Entries:
    if isinstance(cell, Labels):
        return Labels(cell.names, cell.indices[rows])
    return cell[rows] if isinstance(cell, np.ndarray) else cell
