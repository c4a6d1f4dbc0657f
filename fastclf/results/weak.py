"""Search all segments or slices for those where a model is weak, and list each weakness once."""

import functools
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fastclf.backends.abilities import Ability
from fastclf.engine import threads
from fastclf.engine.regroup import segment_of_each_row, subset
from fastclf.engine.types import BoolArray
from fastclf.errors import InputError, unknown
from fastclf.inference import bounds
from fastclf.inference.noise import Noise
from fastclf.measures import Measure
from fastclf.output.progress import progress
from fastclf.results import uncertainty
from fastclf.results.evidence import Evidence, Shortfall
from fastclf.results.state import State

ALPHA = 0.05  # for the whole search
CROSS_PENALTY = 8.0  # in z^2: a cross must explain the rows some 50 times better than its parent
LEAST_NEW = 0.15  # the share of a finding's rows that no other finding may hold

_COLUMNS = {"n": pl.Int64, "positives": pl.Int64} | dict.fromkeys(
    ("estimate", "reference_estimate", "difference", "lower", "upper", "p_adjusted"), pl.Float64
)


class _Slice(NamedTuple):
    level: int
    segment: int


def check_searchable(measure: Measure) -> None:
    if measure.recipe.influence is None:
        raise InputError(
            f"A search needs a metric with a closed-form variance, and {measure.name!r} has none. "
            "Try 'roc_auc', 'log_loss' or a rate such as 'recall@0.5'."
        )
    if measure.metric.ideal is not None:
        raise InputError(f"{measure.name!r} has no worse direction to search in. Try 'log_loss'.")


def weak_segments(
    state: State, measure: Measure, baseline: Any = None, min_rows: int = 1, top: int = 10
) -> pl.DataFrame:
    """The segments where a model is worse than in all rows, or than `baseline` in that segment.

    Rows lead with the segment's keys and the model. The strongest evidence comes first.
    """
    check_searchable(measure)
    if reason := uncertainty.why_no_intervals(state, measure):
        raise InputError(reason)
    if baseline is not None and baseline not in state.models:
        raise unknown("baseline", baseline, map(str, state.models))
    first = [] if baseline is None else [state.models.index(baseline)]
    models = [model for model in range(len(state.models)) if model not in first]
    searches = [_Search(state, Evidence(state, measure, [*first, m]), min_rows) for m in models]
    tests = max(sum(search.tests for search in searches), 1)
    found = [
        (*search.row(one, tests), one, state.models[model])
        for model, search in zip(models, searches, strict=True)
        for one in search.findings(tests, top)
    ]
    found = sorted(found, key=lambda row: (row[1][-1], -row[0]))[:top]
    keys = [state.levels[level].keys.slice(segment, 1) for _, _, (level, segment), _ in found]
    names = pl.Series(
        state.request.model_column, [row[3] for row in found], pl.Series(state.models).dtype
    )
    values = pl.DataFrame([row[1] for row in found], _COLUMNS, orient="row")
    leading = pl.concat([state.levels[0].keys.clear(), *keys])
    return pl.DataFrame([*leading, *[names] * state.request.adds_model_column, *values])


class _Search:
    """One model's shortfall in every slice, and the choice among those that are weak."""

    def __init__(self, state: State, evidence: Evidence, min_rows: int) -> None:
        self.state, self.evidence = state, evidence
        self._noise = functools.cache(self._level_noise)
        self._rows = functools.lru_cache(32)(self._find_rows)
        self._parents = functools.cache(self._find_parents)
        self._segments = functools.cache(lambda n: segment_of_each_row(state.levels[n].rankings[0]))
        with progress("Searching", len(state.levels), "slicings") as advance:

            def screen(level: int) -> Shortfall:
                found = evidence.screen(evidence.of(state.levels[level].rankings))
                advance(1)
                return found

            count = len(state.levels)
            self.shortfalls = threads.run(screen, range(count), count * state.findings.used)
        tested = [
            (f.sizes.sum(axis=0) >= min_rows) & ~np.isnan(f.estimate) for f in self.shortfalls
        ]
        self.tests = sum(map(np.count_nonzero, tested))
        self.z = [evidence.z(f) * mask for f, mask in zip(self.shortfalls, tested, strict=True)]

    def findings(self, tests: int, top: int) -> list[_Slice]:
        critical = -NormalDist().inv_cdf(ALPHA / 2 / tests)
        can_overlap = len(self.state.levels) > 1 and Ability.SEARCH in self.state.abilities.can
        listed: list[_Slice] = []
        for one in self._candidates(critical):
            if can_overlap and not self._adds_to(listed, one, critical):
                continue
            if not self._p_value(one) * tests < ALPHA:
                continue
            listed.append(one)
            if can_overlap:
                listed = [f for f in listed if f == one or self._stands(f, one, listed, critical)]
            if len(listed) == top:
                break
        return listed

    def row(self, one: _Slice, tests: int) -> tuple[float, tuple[Any, ...]]:
        """A finding's strength, and its `_COLUMNS`. The interval holds for the whole search."""
        found, noise, gap = self._shortfall(one), self._noise_of(one), self._gap(one)
        down, up = bounds.difference_margins(noise, 1 - ALPHA / tests)[:, 0]
        low, high = self.evidence.measure.range
        lower, upper = max(gap - down, low - high), min(gap + up, high - low)
        sizes = int(found.sizes.sum()), int(found.sizes[0, 0])
        values = found.estimate[0], found.reference[0], gap, lower, upper
        return abs(gap) / math.sqrt(noise.variance[0]), (
            *sizes,
            *values,
            self._p_value(one) * tests,
        )

    def _candidates(self, critical: float) -> list[_Slice]:
        """The slices that pass the screen, best explanation first."""
        found = []
        for level, z in enumerate(self.z):
            crossed = max(len(self._columns(level)) - len(self.state.request.by) - 1, 0)
            segments = np.flatnonzero(z > critical)
            merits = np.minimum(z[segments], 1e100) ** 2 - CROSS_PENALTY * crossed
            found += [
                (-m, _Slice(level, s)) for m, s in zip(merits, segments.tolist(), strict=True)
            ]
        return [one for _, one in sorted(found)]

    def _stands(self, old: _Slice, new: _Slice, listed: Sequence[_Slice], critical: float) -> bool:
        """Whether a finding still adds something, now that another is listed."""
        if not self._shared(old, new):
            return True
        gap = abs(self._gap(old))
        rivals = [f for f in listed if abs(self._gap(f)) > gap or self._holds(f, old)]
        return self._adds_to(rivals, old, critical)

    def _adds_to(self, listed: Sequence[_Slice], one: _Slice, critical: float) -> bool:
        """Whether it is worse than each finding that holds it, and weak outside the others."""
        holders = [other for other in listed if self._holds(other, one)]
        if not all(self._is_worse(one, holder, critical) for holder in holders):
            return False
        rows, others = self._rows(one), (other for other in listed if other not in holders)
        new = functools.reduce(np.greater, map(self._rows, others), rows)
        share = np.count_nonzero(new) / np.count_nonzero(rows)
        if share == 1 or share < LEAST_NEW:
            return bool(share == 1)
        z = self.evidence.z(self.evidence.screen([subset(r, new) for r in self.evidence.pool]))[0]
        return bool(z > critical and z / self._spread(one) > critical)

    def _is_worse(self, one: _Slice, holder: _Slice, critical: float) -> bool:
        nested = self._shortfall(one).variance[0] - self._shortfall(holder).variance[0]
        gap = self.evidence.sign * (self._gap(one) - self._gap(holder))
        return bool(nested > 0 and gap > critical * self._spread(holder) * math.sqrt(nested))

    def _spread(self, one: _Slice) -> float:
        """A slice's own standard error over the screening one."""
        own = abs(self._gap(one)) / math.sqrt(self._noise_of(one).variance[0])
        return float(self.z[one.level][one.segment] / own)

    def _holds(self, outer: _Slice, inner: _Slice) -> bool:
        """Whether `outer` has nearly all of `inner`'s rows, and is no mere twin of it."""
        if outer in self._parents(inner):
            return True
        small, large = (self._shortfall(one).sizes.sum() for one in (inner, outer))
        most = 1 - LEAST_NEW
        return bool(small < most * large and self._shared(outer, inner) > most * small)

    def _shared(self, a: _Slice, b: _Slice) -> int:
        return int(np.count_nonzero(self._rows(a) & self._rows(b))) if a.level != b.level else 0

    def _find_rows(self, one: _Slice) -> BoolArray:
        """By input row. A cross is what its parents share, which spares reading its own level."""
        parts = self._parents(one)
        covered = {name for part in parts for name in self._columns(part.level)}
        parts = parts if covered == self._columns(one.level) else [one]
        return functools.reduce(
            np.logical_and, (self._segments(p.level) == p.segment for p in parts)
        )

    def _find_parents(self, one: _Slice) -> list[_Slice]:
        """The slices that this one is a cross of."""
        values, found = self.state.slice_values, []
        for level, keys in enumerate(values):
            if self._columns(level) < self._columns(one.level):
                own = values[one.level].slice(one.segment, 1)
                matches = (column.eq_missing(own[column.name]).to_numpy() for column in keys)
                found.append(_Slice(level, int(functools.reduce(np.logical_and, matches).argmax())))
        return found

    def _columns(self, level: int) -> set[str]:
        return set(self.state.request.groupings[level])

    def _shortfall(self, one: _Slice) -> Shortfall:
        return Shortfall(*(values[..., [one.segment]] for values in self.shortfalls[one.level]))

    def _gap(self, one: _Slice) -> float:
        found = self.shortfalls[one.level]
        return float(found.estimate[one.segment] - found.reference[one.segment])

    def _p_value(self, one: _Slice) -> float:
        return float(bounds.p_value(np.array([self._gap(one)]), self._noise_of(one))[0])

    def _noise_of(self, one: _Slice) -> Noise:
        return self._noise(one.level).take(np.array([one.segment]))

    def _level_noise(self, level: int) -> Noise:
        rankings = self.evidence.of(self.state.levels[level].rankings)
        return self.evidence.noise(rankings, self.shortfalls[level])
