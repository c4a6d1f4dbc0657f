"""Fixed score bands, and how far each segment's scores have drifted from a reference's."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fastclf.engine.keys import Scale
from fastclf.engine.ranking import Ranking
from fastclf.errors import InputError, InputTypeError
from fastclf.measures import bands as banding
from fastclf.measures.bins import Bins, Extras, no_extras
from fastclf.measures.lines import Lines
from fastclf.measures.probability import expected
from fastclf.results import frames, references
from fastclf.results.bins import optional_bin_count
from fastclf.results.frames import Placed
from fastclf.results.references import References
from fastclf.results.state import State

Within = str | Iterable[str] | None

_COLUMNS = 16  # for each bin, with the working arrays


class _Binned(NamedTuple):
    """One model at one level, in its references' bins. There are none if it has no reference."""

    level: int
    model: int
    scale: Scale
    references: References
    bins: Bins | None


def stability(
    state: State, over: str, reference: Any, bins: int | None = None, within: Within = None
) -> pl.DataFrame:
    sections = []
    for found in _against_references(state, over, reference, bins, within, no_extras):
        if found.bins is None:
            psi = np.full(len(found.references.against), np.nan)
        else:
            psi = banding.psi_parts(found.bins, *found.references).sum(axis=1)
        sections.append(Placed(found.level, found.model, Lines({"psi": psi})))
    return frames.assemble(state, sections)


def bands(
    state: State,
    edges: Iterable[Any] | None = None,
    over: str | None = None,
    reference: Any = None,
    bins: int | None = None,
    within: Within = None,
) -> pl.DataFrame:
    if edges is not None and all(option is None for option in (over, reference, bins, within)):
        return _at_edges(state, _inner_edges(edges))
    if edges is not None or over is None:
        raise InputError("bands takes either edges, or over and reference with bins and within.")
    sections = []
    for found in _against_references(state, over, reference, bins, within, expected):
        if found.bins is not None:
            shown, starts = banding.occupied(found.bins, found.references.against, found.scale)
            columns, segments = banding.table(
                found.bins, shown, starts, found.scale, state.whole, state.request.labelled
            )
            psi = banding.psi_parts(found.bins, *found.references)[shown]
            lines = Lines({**columns, "psi": psi}, segments)
            sections.append(Placed(found.level, found.model, lines))
    return frames.assemble(state, sections)


def _against_references(
    state: State, over: str, reference: Any, bins: int | None, within: Within, extras: Extras
) -> Iterator[_Binned]:
    if dropped := state.findings.scored:
        raise InputError(
            f"{dropped:,} scored rows were dropped for another missing value, which would show "
            "as drift. Evaluate again with one score, and leave label out, and amount and group."
        )
    count = optional_bin_count(state, bins, _COLUMNS)
    for level, pairing in enumerate(references.resolve(state, over, reference, within)):
        for model, ranking in enumerate(state.levels[level].rankings):
            found = None
            if pairing.against.max() >= 0:
                found = banding.at_quantiles(ranking, *pairing.locate(ranking), count, extras)
            yield _Binned(level, model, ranking.scale, pairing, found)


def _inner_edges(edges: Iterable[Any]) -> list[Any]:
    """Without infinite ones, since the outer bands are open-ended anyway."""
    if isinstance(edges, str) or not isinstance(edges, Iterable):
        raise InputTypeError(f"edges takes a list of scores, not {edges!r}.")
    inner = [edge for edge in edges if edge not in (-np.inf, np.inf)]
    if not inner or len(set(map(str, inner))) < len(inner):
        raise InputError(f"edges must list one or more distinct scores, not {inner}.")
    return inner


def _at_edges(state: State, edges: list[Any]) -> pl.DataFrame:
    frames.check_fits(state, len(edges) + 1, _COLUMNS, "Ask for fewer edges or segments.")

    def lines(ranking: Ranking) -> Lines:
        bins, starts = banding.at_edges(ranking, edges, expected)
        shown = np.ones(bins.pos.shape, np.bool_)
        return banding.table(
            bins, shown, starts, ranking.scale, state.whole, state.request.labelled
        )

    return frames.each(state, lines)
