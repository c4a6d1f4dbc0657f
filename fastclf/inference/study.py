"""Choose a method for each metric, and measure how much its estimate varies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from fastclf.engine.collapse import flatten
from fastclf.engine.ranking import MemoryRanking, Ranking
from fastclf.engine.reduction import Columns
from fastclf.engine.types import Array, FloatArray
from fastclf.errors import InputError, check_choice
from fastclf.inference import influence
from fastclf.inference.bootstrap import bootstrap
from fastclf.inference.influence import Noise
from fastclf.measures import Measure
from fastclf.measures.registry import Influence, reduce_each

MAX_RESAMPLES = 10_000_000


@dataclass(frozen=True)
class Options:
    """The options of `intervals` and `compare`. `clustered` says whether a cluster was given."""

    level: float = 0.95
    method: str = "auto"
    resamples: int = 1000
    seed: int = 0
    clustered: bool = False

    def __post_init__(self) -> None:
        check_choice("method", self.method, ["auto", "delong", "delta", "bootstrap"])
        if not isinstance(self.level, Real) or not 0 < self.level < 1:
            raise InputError(f"level must be between 0 and 1, such as 0.95, not {self.level!r}.")
        if not isinstance(self.resamples, Integral) or not 2 <= self.resamples <= MAX_RESAMPLES:
            raise InputError(
                f"resamples must be a whole number from 2 to {MAX_RESAMPLES:,}, "
                f"not {self.resamples!r}."
            )
        if not isinstance(self.seed, Integral) or not 0 <= self.seed < 2**64:
            raise InputError(f"seed must be a whole number of 0 or more, not {self.seed!r}.")

    def method_for(self, measure: Measure) -> str:
        closed = measure.metric.closed_form if measure.recipe.influence else None
        if self.method == "auto":
            return closed if closed and not self.clustered else "bootstrap"
        if self.method != "bootstrap" and self.clustered:
            raise InputError(f"method={self.method!r} assumes independent rows. Use 'bootstrap'.")
        if self.method not in ("bootstrap", closed):
            raise InputError(
                f"method={self.method!r} does not apply to {measure.name!r}. "
                f"Use 'auto', {f'{closed!r} ' if closed else ''}or 'bootstrap'."
            )
        return self.method


class Fit(NamedTuple):
    """One measure on one model."""

    measure: Measure
    ranking: Ranking
    columns: Columns
    estimate: FloatArray

    def influence(self) -> Influence:
        assert self.measure.recipe.influence is not None
        return self.measure.recipe.influence(self.columns, self.ranking)


class Study:
    """One model; or several on the same rows, of which the first is the baseline."""

    def __init__(
        self,
        measures: Sequence[Measure],
        models: Sequence[Ranking],
        options: Options,
        clusters: Array | None,
    ) -> None:
        self.models, self.options, self.clusters = models, options, clusters
        self.methods = [options.method_for(measure) for measure in measures]
        self.fits: list[list[Fit]] = []  # by model, then by measure
        for ranking in models:
            found = reduce_each([measure.recipe.reduction for measure in measures], ranking)
            pairs = zip(measures, found, strict=True)
            self.fits.append([Fit(m, ranking, c, m.recipe.finish(c, ranking)) for m, c in pairs])

    @cached_property
    def sizes(self) -> FloatArray:
        """The effective number of independent positives and negatives in each segment."""
        sizes = influence.effective_sizes(self.models[0])
        return sizes if self.clusters is None else np.minimum(sizes, self._clusters_by_class)

    @cached_property
    def _clusters_by_class(self) -> FloatArray:
        ranking = self.models[0]
        assert isinstance(ranking, MemoryRanking)
        assert self.clusters is not None
        rows = flatten(ranking)
        # [ segment: 31 bits | is negative: 1 bit | cluster: 32 bits ]
        cells = rows.segments.astype(np.int64) << 1 | ~rows.tags & 1
        pairs = np.sort(cells << 32 | self.clusters[rows.tags >> 1])
        distinct = pairs[np.diff(pairs, prepend=-1) != 0]
        counts = np.bincount(distinct >> 32, minlength=2 * ranking.segments)
        return counts.reshape(-1, 2).T.astype(np.float64)

    @cached_property
    def enough(self) -> Array:
        """Where there are positives and negatives enough to judge the noise."""
        counts = self.models[0].sizes if self.clusters is None else self._clusters_by_class
        enough: Array = np.min(counts, axis=0) >= (3 if self.options.method == "auto" else 2)
        return enough & (self.sizes.min(axis=0) >= 1.5)  # or one heavy row is all of a class

    def noises(self) -> list[list[Noise]]:
        """By model (less the baseline, if there is one), then by measure."""
        found: dict[int, list[Noise]] = {}
        for order_only in (True, False):
            measures = enumerate(zip(self.fits[0], self.methods, strict=True))
            group = [
                i
                for i, (fit, how) in measures
                if how == "bootstrap" and fit.measure.order_only == order_only
            ]
            found.update(zip(group, self._resample(group, order_only), strict=True))
        by_measure = [found.get(i) or self._closed_form(i) for i in range(len(self.methods))]
        return [list(noises) for noises in zip(*by_measure, strict=True)]

    def _closed_form(self, index: int) -> list[Noise]:
        fits, baseline = [fits[index] for fits in self.fits], None
        if len(fits) > 1:
            first = fits.pop(0)
            baseline = influence.effects_by_input_row(first.influence(), first.ranking)
        return [
            influence.closed_form(fit.measure, fit.influence(), fit.ranking, self.sizes, baseline)
            for fit in fits
        ]

    def _resample(self, indices: list[int], order_only: bool) -> list[list[Noise]]:
        if not indices:
            return []
        rankings = [ranking for ranking in self.models if isinstance(ranking, MemoryRanking)]
        estimates = np.array([[fits[i].estimate for i in indices] for fits in self.fits])
        estimates = estimates[1:] - estimates[0] if len(rankings) > 1 else estimates
        recipes = [self.fits[0][i].measure.recipe for i in indices]
        resamples, seed = self.options.resamples, self.options.seed
        defined, bias, std = bootstrap(
            recipes, rankings, estimates, resamples, seed, self.clusters, order_only
        )
        # A metric that most resamples lack is too fragile for the rest to speak for it.
        std[2 * defined <= resamples] = np.nan
        freedom = 1 / (1 / (self.sizes.min(axis=0) - 1) + 1 / (defined - 1))
        by_measure = (a.swapaxes(0, 1) for a in (std, freedom, bias, resamples - defined))
        return [list(map(Noise, *arrays)) for arrays in zip(*by_measure, strict=True)]
