"""How an estimate varies from sample to sample, from the effect that each unit has on it.

A row's effect is its weight times its influence, and the variance is the sum of squared effects:
for AUC this is DeLong's. A cluster's effect is the sum of its rows': for AUC this is Obuchowski's.
"""

from typing import NamedTuple

import numpy as np

from fastclf.engine.types import BoolArray, FloatArray, IntArray
from fastclf.measures.steps import finite

ROUNDING = 1e-12  # relatively


class Noise(NamedTuple):
    """Of an estimate or a difference, in each segment. A variance of NaN means too little data.

    `skew` is the third cumulant over the variance: how much the variance would grow if the true
    value were higher by 1. `reach` is how far one unit, of a kind that the sample may by chance
    lack, would move the value down and up. `shift` is how much bias adds to each margin.
    """

    variance: FloatArray
    skew: FloatArray
    reach: FloatArray  # 2 x segments
    freedom: FloatArray  # how well the variance is itself known
    shift: FloatArray  # 2 x segments
    undefined: FloatArray  # resamples that gave no value

    @classmethod
    def of(
        cls,
        variance: FloatArray,
        skew: FloatArray | float = 0.0,
        reach: FloatArray | float = 0.0,
        freedom: FloatArray | float = np.inf,
        shift: FloatArray | float = 0.0,
    ) -> "Noise":
        zero, zeros = np.zeros(len(variance)), np.zeros((2, len(variance)))
        return cls(
            variance,
            finite(zero + skew),
            finite(zeros + reach),
            zero + freedom,
            zeros + shift,
            zero,
        )

    def take(self, segments: IntArray) -> "Noise":
        return Noise._make(field[..., segments] for field in self)

    def is_flat(self, estimate: FloatArray) -> BoolArray:
        """Where the sample shows no spread."""
        return self.variance <= np.square(ROUNDING * estimate)


class Sizes(NamedTuple):
    """Of independent units: rows, clusters or groups."""

    number: FloatArray
    effective: FloatArray  # as many of equal weight would be as informative (Kish)


def unbiasing(number: FloatArray) -> FloatArray:
    return number / np.fmax(number - 1, 1)


def welch(variances: FloatArray, freedoms: FloatArray) -> FloatArray:
    """The degrees of freedom of a sum of independent variances; the fewest, if they are all 0."""
    freedoms = np.fmax(freedoms, 1)
    joint = 1 / (np.square(variances / variances.sum(axis=0)) / freedoms).sum(axis=0)
    return np.where(np.isnan(joint), freedoms.min(axis=0), joint)


def less(own: Noise, other: Noise, times: FloatArray | float, correlation: FloatArray) -> Noise:
    """Of one estimate less a positive multiple of another."""
    parts = np.array([own.variance, other.variance * times**2])
    apart = parts.sum(axis=0)
    return Noise(
        np.maximum(apart - 2 * correlation * np.sqrt(parts).prod(axis=0), 0),
        finite((own.skew * parts[0] - other.skew * times * parts[1]) / apart),
        np.maximum(own.reach, other.reach[::-1] * times),
        np.where(
            correlation == 0,
            welch(parts, np.array([own.freedom, other.freedom])),
            np.minimum(own.freedom, other.freedom),
        ),
        own.shift + other.shift[::-1] * times,
        np.maximum(own.undefined, other.undefined),
    )
