"""Fixed score bands, and how far each segment's scores have drifted from a reference's."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl

from fastclf.engine.ranking import Ranking
from fastclf.errors import InputError, InputTypeError, listing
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


def stability(
    state: State, over: str, reference: Any, bins: int | None = None, within: Within = None
) -> pl.DataFrame:
    count, sections = optional_bin_count(state, bins, _COLUMNS), []
    for level, model, ranking, pairing in _with_references(state, over, reference, within):
        psi = np.full(ranking.segments, np.nan)
        if pairing.against.max() >= 0:
            found = _binned(ranking, pairing, count, no_extras)
            psi = banding.psi_parts(found, *pairing).sum(axis=1)
        sections.append(Placed(level, model, Lines({"psi": psi})))
    return frames.assemble(state, sections)


def bands(
    state: State,
    edges: Iterable[Any] | None = None,
    over: str | None = None,
    reference: Any = None,
    bins: int | None = None,
    within: Within = None,
) -> pl.DataFrame:
    if edges is not None and bins is not None:
        raise InputError("bands takes edges or a number of bins, not both.")
    if over is None and (edges is None or reference is not None or within is not None):
        raise InputError("bands takes edges, or over and reference, or all three.")
    count = optional_bin_count(state, bins, _COLUMNS) if edges is None else None
    inner = None if edges is None else _inner_edges(state, edges)

    def lines(ranking: Ranking, pairing: References | None = None) -> Lines:
        if inner is not None:
            found, starts = banding.at_edges(ranking, inner, expected)
            shown = np.ones(found.pos.shape, np.bool_)
        else:
            assert pairing is not None
            found = _binned(ranking, pairing, count, expected)
            shown, starts = banding.occupied(found, pairing.against, ranking.scale)
        labelled = state.request.labelled
        table = banding.table(found, shown, starts, ranking.scale, state.whole, labelled)
        if pairing is None:
            return table
        psi = banding.psi_parts(found, *pairing)[shown]
        return Lines({**table.columns, "psi": psi}, table.segments)

    if over is None:
        return frames.each(state, lines)
    sections = [
        Placed(level, model, lines(ranking, pairing))
        for level, model, ranking, pairing in _with_references(state, over, reference, within)
        if inner is not None or pairing.against.max() >= 0
    ]
    return frames.assemble(state, sections)


def _binned(ranking: Ranking, pairing: References, count: int | None, extras: Extras) -> Bins:
    """Each segment in its reference's bins. Declared grades need no look at the reference."""
    if count is None and ranking.scale.grades:
        return banding.at_grades(ranking, extras)
    return banding.at_quantiles(ranking, *pairing.locate(ranking, with_groups=False), count, extras)


def _with_references(
    state: State, over: str, reference: Any, within: Within
) -> Iterator[tuple[int, int, Ranking, References]]:
    """Each level's number, then each model's, with its ranking and its segments' references."""
    if dropped := state.findings.scored:
        raise InputError(
            f"{dropped:,} scored rows were dropped for a missing value in "
            f"{listing(sorted(state.findings.gaps))}, which would show as drift or hide it. Fill "
            "it in, or evaluate without it: for drift, you can leave label out."
        )
    for level, pairing in enumerate(references.resolve(state, over, reference, within)):
        for model, ranking in enumerate(state.levels[level].rankings):
            yield level, model, ranking, pairing


def _inner_edges(state: State, edges: Iterable[Any]) -> list[Any]:
    """Without null or infinite ones, since the outer bands are open-ended anyway."""
    if isinstance(edges, str) or not isinstance(edges, Iterable):
        raise InputTypeError(f"edges takes a list of scores, not {edges!r}.")
    inner = [edge for edge in edges if edge not in (None, -np.inf, np.inf)]
    if not inner or len(set(map(str, inner))) < len(inner):
        raise InputError(f"edges must list one or more distinct, finite scores, not {inner}.")
    frames.check_fits(state, len(inner) + 1, _COLUMNS, "Ask for fewer edges or segments.")
    return inner
