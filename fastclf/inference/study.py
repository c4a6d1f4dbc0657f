"""Fit each metric on each model, and measure how much the estimates and their differences vary."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Columns
from fastclf.engine.table import Confusion, Table
from fastclf.engine.types import FloatArray
from fastclf.inference import noise as noises
from fastclf.inference.bootstrap import Moments, bootstrap, resampling_kind
from fastclf.inference.joins import Clustering, Joins, Side
from fastclf.inference.noise import Noise, Sizes
from fastclf.inference.settings import Settings
from fastclf.measures import Measure
from fastclf.measures.best import apply
from fastclf.measures.points import RateBound
from fastclf.measures.registry import reduce_each

ROUNDING = 1e-12  # relatively
BIAS_FACTOR = 2.0
"""Resampling shows about half of a maximum's bias: 0.59 in cube-root theory, 0.52 simulated."""

_TWIN_ROWS = 100  # fewer rows could well come out in the same order by chance


@dataclass(frozen=True)
class Fit:
    """One measure on one model."""

    measure: Measure
    ranking: Ranking
    columns: Columns

    @cached_property
    def estimate(self) -> FloatArray:
        return self.measure.recipe.finish(self.columns, self.ranking)

    @cached_property
    def side(self) -> Side:
        assert self.measure.recipe.influence is not None
        return Side(self.ranking, self.measure.recipe.influence(self.columns, self.ranking))

    @cached_property
    def sums(self) -> FloatArray:
        return noises.row_sums(self.side)

    @property
    def room(self) -> FloatArray:
        """How far the range goes below the estimate, and above."""
        low, high = self.measure.range
        return np.maximum([self.estimate - low, high - self.estimate], 0)


class Study:
    """One model; or several on the same rows, of which the first is the baseline."""

    def __init__(
        self,
        measures: Sequence[Measure],
        models: Sequence[Ranking],
        settings: Settings,
        joins: Joins,
        clustering: Clustering | None = None,
    ) -> None:
        self.models, self.settings = models, settings
        self.joins, self.clustering = joins, clustering
        self.methods = [settings.method_for(measure) for measure in measures]
        self.fits: list[list[Fit]] = []  # by model, then by measure
        for ranking in models:
            found = reduce_each([measure.recipe.reduction for measure in measures], ranking)
            self.fits.append([Fit(m, ranking, c) for m, c in zip(measures, found, strict=True)])

    @cached_property
    def sizes(self) -> Sizes:
        if self.clustering is None:
            return noises.row_sizes(self.models[0])
        return noises.cluster_sizes(self.clustering, self.models[0])

    def noise(self, model: int, index: int) -> Noise:
        """Of a measure's estimate, or with several models of its difference from the baseline's."""
        fit, first = self.fits[model][index], self.fits[0][index]
        baseline = first if model else None
        with np.errstate(all="ignore"):
            if fit.measure.recipe.influence:
                noise = self._closed_form(fit, baseline)
            else:
                noise = Noise.of(
                    *np.zeros((2, fit.ranking.segments)), 0 * fit.room, 0 * fit.estimate
                )
            if self.methods[index] == "bootstrap":
                noise = self._resampled(noise, fit, self._moments[model, index])
            noise = noise._replace(reach=self._reach(noise, fit, baseline))
            return noise._replace(variance=np.where(self._enough(fit), noise.variance, np.nan))

    def _closed_form(self, fit: Fit, baseline: Fit | None) -> Noise:
        sides = [each.side for each in (fit, baseline) if each]
        sums = noises.row_sums(fit.side, baseline.side, self.joins) if baseline else fit.sums
        noise = noises.of_rows(
            sums, fit.ranking, self.sizes, fit.measure.metric.closed_form == "delong"
        )
        if self.clustering is not None:
            noise = noises.of_clusters(sums, noise, self.clustering, sides, self.sizes)
        if fit.measure.metric.biased:
            bias = _peak_bias(fit, self.sizes) - (
                _peak_bias(baseline, self.sizes) if baseline else 0
            )
            noise = noise._replace(bias=bias)
        return noise

    @cached_property
    def _moments(self) -> dict[tuple[int, int], Moments]:
        """By model and measure, for those that are resampled."""
        kinds, found = defaultdict(list), {}
        for index, fit in enumerate(self.fits[0]):
            if self.methods[index] == "bootstrap":
                kinds[resampling_kind(fit.measure)].append(index)
        for indices in kinds.values():
            measures = [self.fits[0][i].measure for i in indices]
            estimates = np.array([[fits[i].estimate for i in indices] for fits in self.fits])
            moments = np.array(
                bootstrap(measures, self.models, estimates, self.settings, self.clustering)
            )
            for row, column in np.ndindex(moments.shape[1:3]):
                found[row + (len(self.models) > 1), indices[column]] = Moments(
                    *moments[:, row, column]
                )
        return found

    def _resampled(self, noise: Noise, fit: Fit, moments: Moments) -> Noise:
        defined, resamples = moments.defined, self.settings.resamples
        return noise._replace(
            # A metric that most resamples lack is too fragile for the rest to speak for it.
            variance=np.where(2 * defined > resamples, moments.variance, np.nan),
            freedom=1 / (1 / (self._size(fit, self.sizes.effective) - 1) + 1 / (defined - 1)),
            bias=BIAS_FACTOR * moments.mean * fit.measure.metric.biased,
            undefined=resamples - defined,
        )

    def _size(self, fit: Fit, by_class: FloatArray) -> FloatArray:
        """Of the smallest class that the metric needs, or of all rows if it needs neither."""
        needs = _needed_classes(fit.measure)
        if needs:
            return by_class[needs].min(axis=0)
        return by_class.sum(axis=0) if self.clustering is None else by_class.max(axis=0)

    def _enough(self, fit: Fit) -> FloatArray:
        count, effective = (self._size(fit, sizes) for sizes in self.sizes)
        least = 3 if self.settings.method == "auto" else 2
        return (count >= least) & (effective >= 1.5)  # or one heavy row is all of a class

    def _reach(self, noise: Noise, fit: Fit, baseline: Fit | None) -> FloatArray:
        """Where no row shows what an unseen one could do, assume the worst."""
        size, measure = self._size(fit, self.sizes.effective), fit.measure
        blind = is_flat(noise, fit) | (noise.reach * size <= ROUNDING) & bool(
            measure.recipe.influence
        )
        if baseline is None:
            return np.where(blind, np.maximum(noise.reach, fit.room / size), noise.reach)
        blind = blind.all(axis=0) | (measure.metric.family == "confusion")
        if not blind.any():
            return noise.reach
        if self._are_twins(fit, baseline):
            return np.zeros_like(noise.reach)
        # A row could do its best for one model and its worst for the other.
        worst = np.maximum(*(self._own_reach(each, size).sum(axis=0) for each in (fit, baseline)))
        return np.where(blind, np.maximum(noise.reach, worst), noise.reach)

    def _own_reach(self, fit: Fit, size: FloatArray) -> FloatArray:
        if not fit.measure.recipe.influence:
            return fit.room / size
        found = noises.reach(fit.sums, fit.ranking)
        return np.where(found * size > ROUNDING, found, noises.finite(fit.room / size))

    def _are_twins(self, fit: Fit, baseline: Fit) -> bool:
        """Whether the two are one model to this metric: alike on each of many rows."""
        gaps = np.abs(fit.estimate - baseline.estimate)
        if np.sum(fit.ranking.sizes) < _TWIN_ROWS or (gaps > ROUNDING * abs(fit.estimate)).any():
            return False
        position = _ranks if fit.measure.order_only else _scores
        sides = Side(fit.ranking, position), Side(baseline.ranking, position)
        return not self.joins.paired(_count_unequal, *sides).any()


def is_flat(noise: Noise, fit: Fit) -> FloatArray:
    """Where the sample shows no spread."""
    return noise.variance <= np.square(ROUNDING * fit.estimate)


def _needed_classes(measure: Measure) -> list[int]:
    """0 for positives and 1 for negatives, if the metric is undefined without them."""
    if measure.metric.family != "confusion" or isinstance(measure.recipe.reduction, RateBound):
        return [0, 1]
    lacking = Confusion(*np.array([[0.0, 1], [1, 0], [0, 2], [2, 0]]))
    return np.flatnonzero(np.isnan(apply(measure.metric.define, lacking))).tolist()


def _peak_bias(fit: Fit, sizes: Sizes) -> FloatArray:
    """How far noise lifts the widest gap between the two classes' distributions.

    Near its peak the gap is a Brownian motion on a parabola, which adds 0.996 (noise^4 / bend)^(1/3)
    (Groeneboom), and at most a Brownian bridge's 0.869 noise. The cube root makes a binormal guess
    at the bend good enough. Few steps show less of the noise, by Siegmund's 0.583.
    """
    from scipy.special import ndtri

    noise = np.sqrt((1 / sizes.effective).sum(axis=0))
    half_gap = ndtri((1 + fit.estimate) / 2)
    bend = 2 * half_gap * math.sqrt(2 * math.pi) * np.exp(half_gap**2 / 2)
    lift = np.minimum(0.996 * np.cbrt(noise**4 / bend), 0.869 * noise)
    return np.fmax(lift - 0.583 * noise / np.sqrt(fit.ranking.steps), 0)


def _ranks(table: Table) -> tuple[FloatArray, FloatArray]:
    above = table.confusion.tp + table.confusion.fp
    return above, above


def _scores(table: Table) -> tuple[FloatArray, FloatArray]:
    scores = table.scale.numbers(table.steps.keys)
    return scores, scores


def _count_unequal(block, values: FloatArray) -> FloatArray:
    from fastclf.engine.block import class_sums

    return class_sums(block.ends, block.tags, (np.abs(values[:, 0]) > ROUNDING).astype(np.float64))


def Options(*settings):  # noqa: N802
    """Until the command line has moved to `Settings`."""
    return Settings(*settings[:4])
