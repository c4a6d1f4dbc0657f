"""Run recipes on a ranking."""

from collections.abc import Sequence
from itertools import accumulate, compress

import numpy as np

from fastclf.engine import threads
from fastclf.engine.jit import kernel
from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Columns, Reduction
from fastclf.engine.types import FloatArray
from fastclf.errors import InputError
from fastclf.measures.means import Mean, mean
from fastclf.measures.registry import Recipe


def reduce_each(reductions: Sequence[Reduction], ranking: Ranking) -> list[Columns]:
    """Each reduction's result, from one pass in which equal reductions run once."""
    distinct = list(dict.fromkeys(reductions))
    bound = [reduction.bound_to(ranking) for reduction in distinct]
    found = dict(zip(distinct, ranking.partials(bound), strict=True))
    return [found[reduction].columns for reduction in reductions]


def compute(recipes: Sequence[Recipe], ranking: Ranking) -> FloatArray:
    """Each recipe's value in each segment, NaN where undefined."""
    over_groups = np.array([recipe.group_weights is not None for recipe in recipes])
    if not over_groups.any():
        return _by_segment(recipes, ranking)
    values = np.empty((len(recipes), ranking.segments))
    values[over_groups] = [m.value for m in group_means([*compress(recipes, over_groups)], ranking)]
    if not over_groups.all():
        values[~over_groups] = _by_segment([*compress(recipes, ~over_groups)], ranking)
    return values


def by_group(recipes: Sequence[Recipe], ranking: Ranking) -> list[tuple[FloatArray, FloatArray]]:
    """Each recipe's value and weight in each of `ranking.groups`."""
    if ranking.groups is None:
        raise InputError("This metric is a mean over users or queries. Pass group= to evaluate.")
    groups = ranking.groups.ranking
    weighings = {recipe.group_weights for recipe in recipes}
    weights = {weigh: weigh(groups) for weigh in weighings if weigh}
    found = zip(recipes, _by_segment(recipes, groups), strict=True)
    return [(values, weights[r.group_weights]) for r, values in found if r.group_weights]


def group_means(recipes: Sequence[Recipe], ranking: Ranking) -> list[Mean]:
    found = by_group(recipes, ranking)
    return [mean(*each, ranking.groups.segments, ranking.segments) for each in found]


def _by_segment(recipes: Sequence[Recipe], ranking: Ranking) -> FloatArray:
    bound = {r: r.bound_to(ranking) for r in dict.fromkeys(recipe.reduction for recipe in recipes)}
    reductions = [bound[recipe.reduction] for recipe in recipes]
    values, batches = np.empty((len(recipes), ranking.segments)), ranking.batches()
    starts = [0, *accumulate(batch.segments for batch in batches)]

    def fill(index: int) -> None:
        found = reduce_each(reductions, batches[index])
        for row, recipe, columns in zip(values, recipes, found, strict=True):
            row[starts[index] : starts[index + 1]] = recipe.finish(columns, batches[index])

    # Even batches each take a thread. Otherwise the threads share the blocks of each.
    are_even = max(batch.rows for batch in batches) * 8 < ranking.rows
    threads.run(fill, range(len(batches)), ranking.rows if are_even else 0)
    return values


@kernel
def divide(above: FloatArray, below: FloatArray) -> FloatArray:
    """A quotient in which 0 / 0 is NaN, without the cost of silencing NumPy's warning."""
    quotient = np.empty(len(above))
    for i in range(len(above)):
        quotient[i] = above[i] / below[i]
    return quotient


def ratio(columns: Columns, _: Ranking) -> FloatArray:
    """The finish of a metric whose reduction sums a numerator and a denominator."""
    return divide(columns[0], columns[1])
