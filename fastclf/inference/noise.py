"""How an estimate varies from sample to sample, from the effect that each unit has on it.

A row's effect is its weight times its influence, and the variance is the sum of squared effects:
for AUC this is DeLong's. A cluster's effect is the sum of its rows': for AUC this is Obuchowski's.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fastclf.engine.block import Block
from fastclf.engine.collapse import is_counted, merge_ties
from fastclf.engine.jit import kernel
from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Fold
from fastclf.engine.rows import label_of
from fastclf.engine.table import Table
from fastclf.engine.types import Array, FloatArray
from fastclf.inference.joins import Cells, Clustering, Joins, Side, by_row
from fastclf.measures.registry import Influence


class Noise(NamedTuple):
    """Of an estimate or a difference, in each segment. A variance of NaN means too little data.

    `skew` is the third cumulant over the variance: how much the variance would grow if the true
    value were higher by 1. `reach` is how far one unit, of a kind that the sample may by chance
    lack, would move the value down and up.
    """

    variance: FloatArray
    skew: FloatArray
    reach: FloatArray  # 2 x segments
    freedom: FloatArray  # how well the variance is itself known
    bias: FloatArray  # how far noise may have pushed the value up
    undefined: FloatArray  # resamples that gave no value

    @classmethod
    def of(
        cls, variance: FloatArray, skew: FloatArray, reach: FloatArray, freedom: FloatArray
    ) -> "Noise":
        return cls(variance, finite(skew), finite(reach), freedom, *np.zeros((2, len(variance))))


class Sizes(NamedTuple):
    """The independent units that have positives, and negatives, each as 2 x segments."""

    count: FloatArray
    effective: FloatArray  # as many of equal weight would be as informative (Kish)


def finite(values: FloatArray) -> FloatArray:
    return np.where(np.isfinite(values), values, 0)


def welch(variances: FloatArray, freedoms: FloatArray) -> FloatArray:
    """The degrees of freedom of a sum of independent variances; the fewest, if they are all 0."""
    freedoms = np.fmax(freedoms, 1)
    joint = 1 / (np.square(variances / variances.sum(axis=0)) / freedoms).sum(axis=0)
    return np.where(np.isnan(joint), freedoms.min(axis=0), joint)


@kernel
def _power_sums(
    ends: Array, tags: Array, weights: FloatArray, copies: FloatArray, values: FloatArray
) -> FloatArray:
    """Sums of squares and cubes, as 3 kinds x 2 powers x 2 classes x pieces.

    The kinds are the rows' effects, and those that they would have with the other label: down
    and up. A row of several copies is so many rows of equal weight.
    """
    sums, start = np.empty((12, len(ends))), np.uint32(0)
    piece = np.empty(12)
    for s in range(len(ends)):
        piece[:] = 0
        for i in range(start, ends[s]):
            label, count = label_of(tags[i]), copies[i] if len(copies) else 1.0
            unit = weights[i] / count if len(weights) else 1.0
            own, other = unit * values[i, 1 - label], unit * values[i, label]
            size = abs(other) if abs(other) < np.inf else 0.0
            at, flipped = 1 - label, 5 - label + 4 * (other > 0)
            piece[at] += count * own * own
            piece[at + 2] += count * own * own * own
            piece[flipped] += count * size * size
            piece[flipped + 2] += count * size * size * size
        for k in range(12):
            sums[k, s] = piece[k]
        start = ends[s]
    return sums


def _block_sums(block: Block, values: FloatArray) -> FloatArray:
    return _power_sums(block.ends, block.tags, block.weights, block.copies, values)


def _own_sums(influence: Influence, table: Table) -> FloatArray:
    """Tied rows of one class count as so many equal ones, which is all that parts keep of them."""
    block = table.block if is_counted(table.block) else merge_ties(table.block)
    return _block_sums(block, by_row(table, influence, block))


def row_sums(side: Side, baseline: Side | None = None, joins: Joins | None = None) -> FloatArray:
    """The `_power_sums` of one model's effects, or of their differences from a baseline's."""
    if baseline is None:
        sums = np.array(side.ranking.reduce(Fold(partial(_own_sums, side.influence))))
    else:
        assert joins is not None
        sums = joins.paired(_block_sums, side, baseline)
    return sums.reshape(3, 2, 2, -1)


def reach(sums: FloatArray, ranking: Ranking) -> FloatArray:
    """The typical effect among those that matter, if rows had the other label.

    The rare row that a small sample lacks, such as a positive that only one model ranks badly,
    is like some row of the other class. It would have its own class's weight.
    """
    weights = np.divide(ranking.totals, ranking.sizes)
    change = np.nan_to_num(weights[::-1] / weights, nan=1.0)
    squares, cubes = (finite(sums[1:, k] * change ** (k + 2)).sum(axis=1) for k in (0, 1))
    return finite(cubes / squares)


def of_rows(sums: FloatArray, ranking: Ranking, sizes: Sizes, delong: bool) -> Noise:
    squares, cubes = sums[0]
    variances = squares * _unbiasing(sizes.count) if delong else squares
    skew = cubes.sum(axis=0) / squares.sum(axis=0)
    freedom = welch(variances, sizes.effective - 1)
    return Noise.of(variances.sum(axis=0), skew, reach(sums, ranking), freedom)


def _unbiasing(count: FloatArray) -> FloatArray:
    return count / np.fmax(count - 1, 1)


def _shares(totals: FloatArray, table: Table) -> tuple[FloatArray, FloatArray]:
    ones = np.ones(len(table.steps.keys))
    positives, negatives = (table.spread(total[table.segments]) for total in totals)
    return ones / positives, ones / negatives


def _share_side(ranking: Ranking) -> Side:
    """Effects that are each row's share of its class's weight."""
    return Side(ranking, partial(_shares, np.array(ranking.totals)))


def row_sizes(ranking: Ranking) -> Sizes:
    count = np.array(ranking.sizes)
    return Sizes(
        count, count if ranking.counted else finite(1 / row_sums(_share_side(ranking))[0, 0])
    )


def _cell_sums(segments: int, sides: Sequence[Cells]) -> FloatArray:
    """Of the first side's effects, less any second's."""
    numbers, _, pos, neg = sides[0]
    for other in sides[1:]:
        pos, neg = pos - other.pos, neg - other.neg
    both = pos + neg
    terms = pos * pos, neg * neg, both * both, both * both * both, pos != 0, neg != 0, None
    return np.array([np.bincount(numbers, term, segments) for term in terms], np.float64)


def _cluster_sums(clustering: Clustering, sides: Sequence[Side]) -> FloatArray:
    return clustering.fold(partial(_cell_sums, sides[0].ranking.segments), sides)


def cluster_sizes(clustering: Clustering, ranking: Ranking) -> Sizes:
    sums = _cluster_sums(clustering, [_share_side(ranking)])
    return Sizes(sums[4:6], finite(1 / sums[:2]))


def of_clusters(
    sums: FloatArray, rows: Noise, clustering: Clustering, sides: Sequence[Side], sizes: Sizes
) -> Noise:
    """`sums` and `rows` are what the same effects give if rows are independent."""
    pos, neg, squares, cubes, _, _, clusters = _cluster_sums(clustering, sides)
    by_class = np.array([pos, neg])
    across = (squares - pos - neg) * _unbiasing(clusters)
    variance = np.maximum((by_class * _unbiasing(sizes.count)).sum(axis=0) + across, 0)
    freedom = np.minimum(welch(by_class, sizes.effective - 1), sizes.effective.max(axis=0) - 1)
    design_effect = np.fmax(finite(squares / sums[0, 0].sum(axis=0)), 1)
    return Noise.of(variance, cubes / squares, rows.reach * design_effect, freedom)
