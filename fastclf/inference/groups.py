"""Means over users or queries: ratio estimators, whose units are the groups or their clusters."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from fastclf.engine.table import Table
from fastclf.engine.types import Array, FloatArray, IntArray
from fastclf.errors import InputError
from fastclf.inference import effects
from fastclf.inference.fits import Fit
from fastclf.inference.joins import Cells, Clustering, Side, add_up
from fastclf.inference.noise import Noise, Sizes, unbiasing
from fastclf.measures.means import Mean, mean
from fastclf.measures.steps import finite


@dataclass(frozen=True)
class GroupFit(Fit):
    """`values` and `weights` are by group. A value of NaN is skipped."""

    values: FloatArray
    weights: FloatArray

    @cached_property
    def _mean(self) -> Mean:
        return mean(self.values, self.weights, self.ranking.groups.segments, self.ranking.segments)

    @cached_property
    def estimate(self) -> FloatArray:
        return self._mean.value

    @cached_property
    def used(self) -> IntArray:
        return np.flatnonzero((self.ranking.groups.segments >= 0) & ~np.isnan(self.values))

    @cached_property
    def segments(self) -> IntArray:
        """Of the groups used, as the next three are."""
        segments: IntArray = self.ranking.groups.segments[self.used]
        return segments

    @cached_property
    def _shares(self) -> FloatArray:
        return self.weights[self.used] / self._mean.weight[self.segments]

    @cached_property
    def _effects(self) -> FloatArray:
        return self._shares * (self.values[self.used] - self.estimate[self.segments])

    @cached_property
    def clusters(self) -> Array:
        clustering = self.units.clustering
        return self.used if clustering is None else _clusters(clustering, [self])[0]

    def _cells(self, values: FloatArray, clusters: Array) -> Cells:
        return Cells(self.segments, clusters, values, np.zeros(len(values)))

    def _sums(self, values: FloatArray, *powers: int) -> FloatArray:
        """Over each segment's units: powers of `values`, signed if positive and else absolute."""
        cells = self._cells(values, self.clusters)
        segments, _, values, _ = cells if self.units.clustering is None else add_up(cells)
        terms = (values**power if power >= 0 else np.abs(values**-power) for power in powers)
        return np.array(
            [np.bincount(segments, t, self.ranking.segments) for t in terms], np.float64
        )

    @cached_property
    def sizes(self) -> Sizes:
        number, squares = self._sums(self._shares, 0, 2)
        return Sizes(number, finite(1 / squares))

    def noise(self, baseline: Self | None) -> Noise:
        """An unseen group is like those seen, but may fall on either side."""
        gaps = self._effects if baseline is None else self._effects - baseline._effects
        (squares, cubes, magnitudes), (number, effective) = self._sums(gaps, 2, 3, -3), self.sizes
        variance = squares * unbiasing(number)
        return Noise.of(variance, cubes / squares, magnitudes / squares, effective - 1)

    def shared_units(self, reference: Self) -> Sequence[Array]:
        """The units of both sides' groups. A user who is on both sides is one."""
        if self.units.clustering is not None:
            return _clusters(self.units.clustering, [self, reference])
        return [fit.ranking.groups.ids()[fit.used] for fit in (self, reference)]

    def correlation(self, reference: Self, against: IntArray) -> FloatArray:
        sides = zip((self, reference), self.shared_units(reference), strict=True)
        cells = [add_up(fit._cells(fit._effects, units)) for fit, units in sides]
        return effects.correlation(effects.products(against, cells))


def _clusters(clustering: Clustering, fits: Sequence[GroupFit]) -> list[Array]:
    """For each fit, a number for the cluster of each group that it uses."""
    sides = [Side(fit.ranking.groups.ranking, _nothing) for fit in fits]
    firsts = np.cumsum([0, *(side.ranking.segments for side in sides)])
    spanned, numbers = clustering.fold(partial(_number_clusters, firsts), sides)
    if split := np.count_nonzero(spanned > 1):
        raise InputError(
            f"{fits[0].measure.name!r} needs each group to lie within one cluster, but {split:,} "
            "do not. Leave cluster out: the groups are already independent units."
        )
    found = zip(fits, firsts, strict=False)
    return [numbers[first + fit.used].astype(np.int64) for fit, first in found]


def _nothing(table: Table) -> tuple[FloatArray, FloatArray]:
    zeros = np.zeros(len(table.steps.keys))
    return zeros, zeros


def _number_clusters(firsts: IntArray, sides: Sequence[Cells]) -> FloatArray:
    """For all sides' groups: how many clusters each has, and its cluster's first group."""
    groups = np.concatenate([s.segments + first for s, first in zip(sides, firsts, strict=False)])
    clusters = np.concatenate([side.clusters for side in sides])
    _, earliest, index = np.unique(clusters, return_index=True, return_inverse=True)
    terms = None, groups[earliest][index]
    return np.array([np.bincount(groups, term, firsts[-1]) for term in terms], np.float64)
