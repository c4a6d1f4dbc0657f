"""The sorted models of an evaluation, and how their results are laid out as one tidy frame."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fastclf.engine.jit import kernel
from fastclf.engine.keys import Scale
from fastclf.engine.ranking import Ranked, Ranking
from fastclf.engine.types import Array, IntArray
from fastclf.errors import InputError
from fastclf.inputs.intake import Findings
from fastclf.inputs.request import Request, check_no_clash
from fastclf.inputs.scores import score_series
from fastclf.measures.lines import Cell, Labels, Lines, Scores, Whole


class Piece(NamedTuple):
    """Rows of one model, for the segments (level 0) or for all of them pooled (level 1)."""

    level: int
    model: int
    lines: Lines


@dataclass(frozen=True)
class Layout:
    """`levels[level][model]` is a sorted model; `keys` has one row for each segment."""

    request: Request
    findings: Findings
    keys: pl.DataFrame
    levels: Sequence[Sequence[Ranked]]

    @property
    def models(self) -> Sequence[Any]:
        return self.request.classes or self.request.scores

    @property
    def whole(self) -> bool:
        """Whether every weight is a whole number of observations."""
        return self.request.weight is None and not self.findings.fractional

    @property
    def cells(self) -> int:
        return sum(ranked.segments for level in self.levels for ranked in level)

    @property
    def overhead(self) -> int:
        """How many more 8-byte columns a result takes for its keys, and for putting it in order."""
        return len(self.request.by) + (4 if self.request.by and len(self.models) > 1 else 0)

    def segmented(self) -> "Layout":
        """Without the pooled level."""
        return replace(self, request=replace(self.request, overall=False), levels=self.levels[:1])

    def pooled(self) -> "Layout":
        """As if there were no keys. Without `overall`, this takes one more sort."""
        level, key = self.levels[-1], self.request.model_column
        if key in self.request.by and not self.request.overall and self.keys[key].n_unique() > 1:
            raise InputError(
                f"Pooling the segments would mix the rows of different values of {key!r}. "
                "Give each its own score column, or pass overall=True if they are mere segments."
            )
        if self.request.by and not self.request.overall:
            level = [ranked.pooled() for ranked in level if isinstance(ranked, Ranking)]
            if not level:
                raise InputError("Pooling segments that are kept in parts needs overall=True.")
        request = replace(self.request, by=(), overall=False)
        return Layout(request, self.findings, pl.DataFrame(), [level])

    def only(self, segments: IntArray) -> "Layout":
        """Some of the segments, by rising number, and any pooled level."""
        if len(segments) >= self.keys.height:
            return self
        levels = [[ranked.only(segments) for ranked in self.levels[0]], *self.levels[1:]]
        return replace(self, keys=self.keys[segments], levels=levels)

    def each(self, lines: Callable[[Ranked], Lines | Sequence[Lines]]) -> pl.DataFrame:
        """The frame of `lines` of every model, at every level."""
        pieces = []
        for level, models in enumerate(self.levels):
            for model, ranked in enumerate(models):
                found = lines(ranked)
                sets = [found] if isinstance(found, Lines) else found
                pieces += [Piece(level, model, one) for one in sets]
        return self.frame(pieces)

    def frame(self, pieces: Iterable[Piece]) -> pl.DataFrame:
        """Rows sort by level and keys, and otherwise stay in the order given."""
        pieces = list(pieces)
        check_no_clash(self.request.by, pieces[0].lines.columns)
        levels = sorted({piece.level for piece in pieces})
        return _concat([self._level(i, [p for p in pieces if p.level == i]) for i in levels])

    def _level(self, level: int, pieces: list[Piece]) -> pl.DataFrame:
        frame, keys = _concat([self._body(piece) for piece in pieces]), self.keys
        if not keys.width:
            return frame
        if level:
            return keys.clear(frame.height).hstack(frame)
        if len(pieces) == 1:
            segments = pieces[0].lines.segments
        else:
            every = np.arange(keys.height, dtype=np.uint32)
            each = [every if p.lines.segments is None else p.lines.segments for p in pieces]
            order, segments = _by_segment(
                np.concatenate(each, dtype=np.uint32, casting="unsafe"), keys.height
            )
            frame = frame[order]
        return (keys if segments is None else keys[segments]).hstack(frame)

    def _body(self, piece: Piece) -> pl.DataFrame:
        request, scale = self.request, self.levels[piece.level][piece.model].scale
        cells = piece.lines.columns
        texts = {name: cell for name, cell in cells.items() if isinstance(cell, str)}
        series = [_series(name, cell, scale) for name, cell in cells.items() if name not in texts]
        leading: dict[str, Any] = {}
        if request.adds_model_column:
            leading[request.model_column] = self.models[piece.model]
        if request.overall:
            leading["overall"] = bool(piece.level) or not request.by
        height = len(series[0])
        for name, value in (leading | texts).items():
            series.append(pl.Series(name, [value]).new_from_index(0, height))
        by_name = {column.name: column for column in series}
        return pl.DataFrame([by_name[name] for name in (*leading, *cells)])


@kernel
def _by_segment(segments: Array, count: int) -> tuple[Array, Array]:
    """A stable counting sort: the order of the rows, and their segments in that order."""
    starts = np.zeros(count + 1, np.uint32)
    for segment in segments:
        starts[segment + 1] += 1
    for segment in range(count):
        starts[segment + 1] += starts[segment]
    order, ordered = np.empty_like(segments), np.empty_like(segments)
    for row, segment in enumerate(segments):
        order[starts[segment]], ordered[starts[segment]] = row, segment
        starts[segment] += 1
    return order, ordered


def _series(name: str, cell: Cell, scale: Scale) -> pl.Series:
    if isinstance(cell, Scores):
        series = score_series(scale, cell.values).alias(name)
        if cell.real is None or cell.real.all():
            return series
        return pl.select(pl.when(pl.Series(cell.real)).then(series)).to_series()
    if isinstance(cell, Labels):
        return pl.Series(name, cell.names).gather(cell.indices.astype(np.uint32))
    if isinstance(cell, Whole):
        if np.isnan(cell.values).any():
            return nullable(name, cell.values).cast(pl.Int64)
        return pl.Series(name, cell.values.astype(np.int64))
    assert not isinstance(cell, str)
    return nullable(name, cell)


def nullable(name: str, values: Array) -> pl.Series:
    """With null for NaN. Most results have none, and finding that out is the cheaper step."""
    has_nan = values.dtype.kind == "f" and len(values) and np.isnan(values.min())
    return pl.Series(name, values, nan_to_null=bool(has_nan))


def _concat(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """Models of different dtypes share a threshold column, which must still hold their scores."""
    if len(frames) == 1:
        return frames[0]
    joined = pl.concat(frames, how="vertical_relaxed")
    for frame in frames:
        for name, dtype in frame.schema.items():
            if dtype != (common := joined.schema[name]) and not dtype.is_float():
                back = frame[name].cast(common).cast(dtype, strict=False)
                if not back.equals(frame[name]):
                    raise InputError(
                        f"One {name!r} column cannot hold both {dtype} and {common} scores "
                        "exactly. Cast the score columns to one dtype, or evaluate them apart."
                    )
    return joined
