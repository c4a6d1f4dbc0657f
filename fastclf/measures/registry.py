"""What a metric is, and the one table that holds them all."""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from fastclf.engine import threads
from fastclf.engine.jit import kernel
from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Columns, Reduction
from fastclf.engine.table import Confusion, Table
from fastclf.engine.types import FloatArray
from fastclf.errors import InputError
from fastclf.measures.means import Mean, mean

F = TypeVar("F", bound=Callable[..., Any])
Family = Literal["ranking", "probability", "confusion", "amount", "group"]

Influence = Callable[[Table], tuple[FloatArray, FloatArray]]
"""How fast a metric moves as weight is added to each step's positives, and to its negatives."""


class Recipe(NamedTuple):
    """How to compute a metric: reduce the blocks, then finish to one value a segment.

    `influence`, given the same two arguments as `finish`, makes a closed-form variance possible.
    `bias` is how far below the value, and above, the truth may lie apart from noise: 2 x segments.
    With `group_weights`, the recipe is for one group, and a segment takes the weighted mean.
    """

    reduction: Reduction
    finish: Callable[[Columns, Ranking], FloatArray]
    influence: Callable[[Columns, Ranking], Influence] | None = None
    bias: Callable[[Columns, Ranking], FloatArray] | None = None
    group_weights: Callable[[Ranking], FloatArray] | None = None


@dataclass(frozen=True)
class Metric:
    """A registered metric.

    For the confusion family `define` is the formula. For the others it returns a `Recipe`, and its
    one parameter, if any, is what follows `@` in the name. `closed_form` names the method that its
    influence gives. `biased` marks a maximum or an absolute value, which noise pushes upward.
    A metric with an `ideal` is best at that value, so that neither higher nor lower is better.
    """

    name: str
    family: Family
    define: Callable[..., Any]
    aliases: tuple[str, ...] = ()
    range: tuple[float, float] = (0.0, 1.0)
    higher_is_better: bool = True
    closed_form: str = "delta"
    biased: bool = False
    ideal: float | None = None

    def merit(self, values: Any) -> Any:
        """Its values, turned so that the higher is always the better."""
        if self.ideal is not None:
            return -abs(values - self.ideal)
        return values if self.higher_is_better else -values

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.define) or "").partition("\n")[0]


class Measure(NamedTuple):
    """A metric with its argument or operating point, ready to run. `name` is as it was typed."""

    name: str
    metric: Metric
    recipe: Recipe
    range: tuple[float, float]
    order_only: bool  # whether any rising map of the scores would leave it unchanged


METRICS: dict[str, Metric] = {}
"""Every metric, under its name and each alias."""


def register(family: Family, name: str | None = None, **traits: Any) -> Callable[[F], F]:
    def decorate(define: F) -> F:
        metric = Metric(name or define.__name__, family, define, **traits)
        for spelling in (metric.name, *metric.aliases):
            _check_name(spelling)
        METRICS.update(dict.fromkeys((metric.name, *metric.aliases), metric))
        return define

    return decorate


def _check_name(name: str) -> None:
    """Users may define their own metric again, as in a notebook, but never one of ours."""
    if not name.isidentifier():
        raise InputError(f"{name!r} cannot name a metric. Pass name= with letters, digits and _.")
    if name in (
        *Confusion._fields,
        "threshold",
        "at",
        "n",
        "positives",
        "model",
        "class",
        "overall",
    ):
        raise InputError(f"{name!r} is the name of a result column. Choose another name.")
    ours = name in METRICS and METRICS[name].define.__module__.startswith("fastclf.")
    if ours or (re.fullmatch(r"f\d+", name) and "f1" in METRICS):
        raise InputError(f"{name!r} is a built-in metric. Choose another name.")


def confusion_metric(
    formula: Any = None,
    /,
    *,
    name: str | None = None,
    aliases: Sequence[str] = (),
    range: tuple[float, float] = (-math.inf, math.inf),
    higher_is_better: bool = True,
) -> Any:
    """Register a formula over a `Confusion` as a metric, to be called by name everywhere.

    The formula gets arrays and may divide by zero: a result that is not finite becomes null.
    Intervals stay inside `range`.

    >>> import fastclf as fc
    >>> @fc.confusion_metric(higher_is_better=False)
    ... def alerts_per_hit(c):
    ...     return (c.tp + c.fp) / c.tp
    >>> ev = fc.evaluate_arrays([1, 0, 1, 0], [0.9, 0.8, 0.7, 0.1])
    >>> ev.metrics("alerts_per_hit@0.5")["alerts_per_hit@0.5"].item()
    1.5
    """
    if isinstance(aliases, str) or not (formula is None or callable(formula)):
        raise InputError(
            "confusion_metric takes a function; give name= as text, aliases= as a list."
        )
    decorate = register(
        "confusion", name, aliases=tuple(aliases), range=range, higher_is_better=higher_is_better
    )
    return decorate if formula is None else decorate(formula)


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
