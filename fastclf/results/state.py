"""The sorted state: all that a question, a chart, the report or the gate may know of the rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fastclf.backends import driver
from fastclf.backends.abilities import Abilities
from fastclf.backends.levels import Level
from fastclf.engine.ranking import Ranking
from fastclf.engine.types import FloatArray, IntArray
from fastclf.errors import InputError, listing
from fastclf.inference.joins import Joins
from fastclf.inputs.intake import Findings
from fastclf.inputs.request import Request
from fastclf.inputs.sources import Source
from fastclf.measures import Measure, compute, resolve

DEFAULT_METRICS = ("roc_auc", "gini", "average_precision", "ks", "lift@top=0.1")


@dataclass(frozen=True)
class State:
    """`levels` each split all the rows: there is one for each slicing, or else just one.

    `pool` has all rows as one segment, if `overall` asks for that. Segments are numbered through
    the levels, as the rows of `keys` are.
    """

    request: Request
    findings: Findings
    levels: Sequence[Level]
    pool: Level | None
    abilities: Abilities
    origin: str
    files: Sequence[Path]
    joins: Joins
    memory_limit: int | None

    @classmethod
    def of(cls, source: Source, request: Request, placement: driver.Placement) -> "State":
        """Read, check and sort the source's rows."""
        request = source.prepare(request)
        findings, levels, abilities, joins = driver.sort(source, request, placement)
        pool = levels[1] if len(levels) > 1 else None
        for ranking, pooled in zip(levels[0].rankings, pool.rankings if pool else (), strict=False):
            ranking.parent = pooled
        rest = source.name, source.files, joins, placement.memory_limit
        return cls(request, findings, levels[:1], pool, abilities, *rest)

    @property
    def models(self) -> Sequence[Any]:
        return self.request.classes or self.request.scores

    @property
    def key_names(self) -> list[str]:
        return self.levels[0].keys.columns

    @property
    def keys(self) -> pl.DataFrame:
        return pl.concat([level.keys for level in self.levels])

    @property
    def shown_levels(self) -> Sequence[Level]:
        """The levels that a result has rows for."""
        return self.levels if self.pool is None else [*self.levels, self.pool]

    @property
    def whole(self) -> bool:
        """Whether every weight is a whole number of observations."""
        return self.request.weight is None and not self.findings.fractional

    @property
    def cells(self) -> int:
        """Segments times models."""
        return sum(level.segments for level in self.shown_levels) * len(self.models)

    @property
    def headline(self) -> str:
        request = self.request
        parts = [f"{self.findings.used:,} rows", f"{request.model_column}: {listing(self.models)}"]
        if self.key_names:
            parts.append(f"{self.keys.height:,} segments by {listing(self.key_names)}")
        if request.weight is not None:
            parts.append(f"weighted by {request.weight!r}")
        return "Evaluation of " + "; ".join(parts)

    def measures(self, names: Sequence[str]) -> list[Measure]:
        """The metrics named, or the default ones, if these rows can give them."""
        measures = list({m.name: m for m in map(resolve, names or DEFAULT_METRICS)}.values())
        for measure in measures:
            self.require_labels(repr(measure.name))
            if measure.metric.family == "probability":
                self.check_probabilities(measure.name)
            if measure.metric.family == "amount" and self.request.amount is None:
                raise InputError(f"{measure.name!r} needs a column of amounts. Pass amount=.")
        return measures

    def require_labels(self, use: str) -> None:
        if not self.request.labelled:
            raise InputError(
                f"{use} needs labels, and this evaluation has none. Pass label=. "
                "Without it, only stability and bands can be asked."
            )

    def why_no_probabilities(self, use: str = "Calibration") -> str | None:
        return self.findings.why_no_probabilities(self.request, use)

    def check_probabilities(self, use: str) -> None:
        self.findings.check_probabilities(self.request, use)

    def sizes(self) -> FloatArray:
        """Observations, as models x (positive, negative) x segments."""
        return np.concatenate([[r.sizes for r in level.rankings] for level in self.levels], axis=2)

    def values(self, measure: Measure) -> FloatArray:
        """One metric, as models x segments. NaN is undefined."""
        found = [[compute([measure.recipe], r)[0] for r in level.rankings] for level in self.levels]
        return np.concatenate(found, axis=1)

    def segmented(self) -> "State":
        """Without the pooled rows."""
        return replace(self, request=replace(self.request, overall=False), pool=None)

    def pooled(self) -> "State":
        """As if there were no keys."""
        level, key = self.pool or self.levels[0], self.request.model_column
        if key in level.keys.columns and level.keys[key].n_unique() > 1:
            raise InputError(
                f"Pooling the segments would mix the rows of different values of {key!r}. "
                "Give each its own score column, or pass overall=True if they are mere segments."
            )
        if level.keys.width:
            level = Level(pl.DataFrame(), [ranking.pool() for ranking in level.rankings])
        request = replace(self.request, by=(), overall=False)
        return replace(self, request=request, levels=[level], pool=None)

    def only(self, segments: IntArray) -> "State":
        """Some of the segments, by rising number, and any pooled rows."""
        levels, first = [], 0
        for level in self.levels:
            own = segments[(segments >= first) & (segments < first + level.segments)] - first
            first += level.segments
            if len(own) == level.segments:
                levels.append(level)
            elif len(own):
                levels.append(Level(level.keys[own], [_view(r, own) for r in level.rankings]))
        return replace(self, levels=levels)


def _view(ranking: Ranking, segments: IntArray) -> Ranking:
    view = ranking.only(segments)
    view.parent = ranking
    return view
