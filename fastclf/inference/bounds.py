"""From an estimate and its noise to an interval and a p-value, and on to adjusted p-values.

Every bound is a score test's: the value at some distance from the estimate is ruled out if it is
too many standard errors away, by the variance that the estimate would have *if that value were
true*. That variance is the greater of two: the sample's own, moved along its skew; and that of
enough unseen units to cover the distance. For a plain rate this is Wilson's interval.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from fastclf.engine.types import FloatArray
from fastclf.inference.noise import Noise
from fastclf.measures.steps import finite

Bounds = tuple[FloatArray, FloatArray]
SIDES = np.array([[-1.0], [1.0]])  # down, and up
_HALVINGS = 36


def critical(level: float, freedom: FloatArray | float = math.inf) -> FloatArray:
    """Student's two-sided quantile, which is slow enough to take once for each distinct value."""
    distinct, index = np.unique(_whole(freedom), return_inverse=True)
    quantiles: FloatArray = special.stdtrit(distinct, (1 + level) / 2)
    return quantiles[index]


def _whole(freedom: FloatArray | float) -> FloatArray:
    return np.fmax(np.floor(freedom + 1e-6), 1)


def _margin(
    variance: FloatArray | float, growth: FloatArray, room: FloatArray | float, q: FloatArray
) -> FloatArray:
    """The d with d^2 = q^2 (variance + growth d) (1 - d / room): no variance is left at an end."""
    a, b = 1 / q**2 + growth / room, growth - variance / room
    return np.where(room > 0, (b + np.sqrt(b * b + 4 * a * variance)) / (2 * a), 0)


def wilson(share: FloatArray, pull: FloatArray) -> Bounds:
    """Wilson's interval, where `pull` is the squared quantile over the effective sample size."""
    centre = (share + pull / 2) / (1 + pull)
    margin = np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return centre - margin, centre + margin


def margins(noise: Noise, level: float, room: FloatArray) -> FloatArray:
    """How far an estimate's interval goes down and up, given the `room` that its range leaves."""
    growth = np.maximum(SIDES * noise.skew + noise.variance / room, noise.variance / room[::-1])
    seen = _margin(noise.variance, finite(growth), room, critical(level, noise.freedom))
    return np.maximum(seen, _margin(0, noise.reach, room, critical(level)))


def scaled_margins(noise: Noise, level: float, room: FloatArray) -> FloatArray:
    """Those of an interval that is symmetric in the logit, or the log if the range has no top."""
    spread = critical(level, noise.freedom) * np.sqrt(noise.variance) * (1 / room).sum(axis=0)
    return finite(1 / (1 / room + (1 / room).sum(axis=0) / np.expm1(spread)))


def difference_margins(noise: Noise, level: float) -> FloatArray:
    """Skew only widens these: a lopsided sample of differences is no proof of a thin tail."""
    growth = np.maximum(SIDES * noise.skew, 0)
    seen = _margin(noise.variance, growth, math.inf, critical(level, noise.freedom))
    found: FloatArray = np.maximum(seen, critical(level) ** 2 * noise.reach)
    return found + noise.shift


def p_value(difference: FloatArray, noise: Noise) -> FloatArray:
    """One less the level at which `difference_margins` just reaches 0."""
    toward_zero = (difference < 0).astype(np.intp), np.arange(len(difference))
    distance = np.maximum(np.abs(difference) - noise.shift[toward_zero], 0) * (difference != 0)
    variance = noise.variance + distance * np.maximum(SIDES * noise.skew, 0)[toward_zero]
    seen = special.stdtr(_whole(noise.freedom), -distance / np.sqrt(variance))
    unseen = special.ndtr(-np.sqrt(distance / noise.reach[toward_zero]))
    return np.where(distance == 0, 1, 2 * np.maximum(seen, unseen))


def ratio(
    above: FloatArray, below: FloatArray, noise_at: Callable[[FloatArray], Noise], level: float
) -> FloatArray:
    """Fieller's bounds: the r at which `above - r * below`, with `noise_at(r)`, is just not 0.

    They are found by halving the angle whose tangent is r, so the upper one may be infinite.
    """
    ends = []
    for side, far in enumerate((0, math.pi / 2)):
        inside, outside = np.arctan2(above, below), np.full(len(above), far)
        for _ in range(_HALVINGS):
            middle = (inside + outside) / 2
            times = np.tan(middle)
            margin = difference_margins(noise_at(times), level)[side]
            holds = np.abs(above - times * below) <= margin
            inside, outside = np.where(holds, middle, inside), np.where(holds, outside, middle)
        ends.append(np.where(outside == math.pi / 2, math.inf, np.tan(outside)))
    return np.array(ends)


def adjust(p_values: FloatArray, method: str) -> FloatArray:
    """Holm's or Benjamini and Hochberg's correction, over the values that are not NaN."""
    count = int(np.count_nonzero(~np.isnan(p_values)))
    order, ranks = p_values.argsort()[:count], np.arange(1, count + 1)
    if method == "holm":
        scaled = np.maximum.accumulate(p_values[order] * (count + 1 - ranks))
    else:
        scaled = np.minimum.accumulate((p_values[order] * count / ranks)[::-1])[::-1]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum(scaled, 1)
    return adjusted
