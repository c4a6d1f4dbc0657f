"""Closed-form variances: the sum of each row's squared influence. For AUC this is DeLong's."""

from typing import NamedTuple

import numpy as np

from fastclf.engine.block import class_sums
from fastclf.engine.jit import kernel, prefetch
from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Collect, Columns, Fold
from fastclf.engine.table import Table
from fastclf.engine.types import Array, FloatArray
from fastclf.measures import Measure
from fastclf.measures.registry import Influence


class Noise(NamedTuple):
    """How an estimate or a difference varies from sample to sample, in each segment."""

    std_error: FloatArray
    freedom: FloatArray  # how well `std_error` is itself known, in degrees of freedom
    bias: FloatArray | float = 0.0
    undefined: FloatArray | None = None  # resamples that gave no value


def _effects(table: Table, influence: Influence) -> FloatArray:
    with np.errstate(all="ignore"):
        effects = table.by_row(*influence(table))
        return effects * table.block.weights if len(table.block.weights) else effects


@kernel
def _exchange(tags: Array, effects: FloatArray, by_input_row: FloatArray, store: bool) -> None:
    """Store a block's effects by input row, or subtract those stored. Each row is a cache miss."""
    for i in range(len(tags)):
        prefetch(by_input_row, tags[min(i + 32, len(tags) - 1)] >> 1)
        if store:
            by_input_row[tags[i] >> 1] = effects[i]
        else:
            effects[i] -= by_input_row[tags[i] >> 1]


def effects_by_input_row(influence: Influence, ranking: Ranking) -> FloatArray:
    """What a second model's effects are paired with."""
    effects = np.empty(ranking.input_rows)

    def store(table: Table) -> Columns:
        _exchange(table.block.tags, _effects(table, influence), effects, True)
        return ()

    ranking.reduce(Collect(store))
    return effects


def _squares(table: Table, effects: FloatArray) -> FloatArray:
    """A row that stands for c observations has c times the effect of each, and c such squares."""
    ends, tags, copies = table.block.ends, table.block.tags, table.block.copies
    with np.errstate(all="ignore"):
        squares = np.square(effects)
    return class_sums(ends, tags, squares / copies if len(copies) else squares)


def closed_form(
    measure: Measure,
    influence: Influence,
    ranking: Ranking,
    sizes: FloatArray,
    baseline: FloatArray | None,
) -> Noise:
    """`sizes` are the effective sizes. With `baseline` effects, the noise is the difference's."""

    def of_block(table: Table) -> FloatArray:
        effects = _effects(table, influence)
        if baseline is not None:
            _exchange(table.block.tags, effects, baseline, False)
        return _squares(table, effects)

    variances = np.array(ranking.reduce(Fold(of_block)))
    if measure.metric.closed_form == "delong":
        rows = np.array(ranking.sizes)
        variances *= rows / (rows - 1)
    total = variances.sum(axis=0)
    welch = 1 / (np.square(variances / total) / (sizes - 1)).sum(axis=0)
    return Noise(np.sqrt(total), welch)


def effective_sizes(ranking: Ranking) -> FloatArray:
    """How many equally weighted positives, and negatives, would be as informative (Kish)."""
    if ranking.counted:
        return np.array(ranking.sizes)

    def share(table: Table) -> tuple[FloatArray, FloatArray]:
        ones, (positives, negatives) = np.ones(len(table.steps.keys)), table.totals
        return ones / table.spread(positives), ones / table.spread(negatives)

    squares = np.array(ranking.reduce(Fold(lambda table: _squares(table, _effects(table, share)))))
    return np.where(squares > 0, 1 / squares, 0)
