"""The sections on segments and slices: those that are surely weak, and the largest side by side."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from fastclf.plot import words
from fastclf.report import parts
from fastclf.report.parts import Cell, Finding, Row, Section, Table, listing, number
from fastclf.report.subject import Subject
from fastclf.results.estimates import estimates, merit
from fastclf.results.state import State
from fastclf.results.weak import weak_segments

THIN = 30  # a segment with fewer of either class is thin
WEAK, LARGEST, SLICINGS = 10, 20, 10  # how many are listed


def weak(subject: Subject) -> Iterator[Section]:
    state = subject.state
    if state.keys.height < 2 or not subject.ranked:
        return
    kind, metric = _kind(state), words.metric(subject.lead.name)
    section = Section("weakest", f"Weak {kind}s")
    with section.unless_refused():
        found = weak_segments(state, subject.lead, top=WEAK)
        rows, names = found.rows(named=True), words.segments(found.select(state.key_names))
        section.lead = (
            f"{'These have' if rows else 'None has'} a worse {metric} than all rows by more than "
            f"chance, allowing for a search of {state.keys.height:,} {kind}s."
        )
        if rows:
            section.lead += f" The strongest evidence comes first, and at most {WEAK} are listed."
            section.tables.append(_weak_table(subject, names, rows))
            section.findings.append(_weak_finding(subject, names, rows))
        else:
            claim = f"No {kind} is clearly weaker than the whole."
            section.findings.append(Finding("good", claim, _worst(subject) or section.lead))
    if section.tables and len(state.levels) > 1:
        section.notes.append("A slice that is weak only through one of these is left out.")
    if section.tables and subject.lead.order_only:
        section.notes.append(
            f"Splitting rows by something that a model relies on can lower {metric} by itself. "
            "Log loss has no such bias."
        )
    section.notes += _thin(state)
    yield section


def _weak_table(subject: Subject, names: Sequence[str], rows: Sequence[Row]) -> Table:
    metric = words.metric(subject.lead.name)
    columns = [
        f"{_kind(subject.state)} and {subject.noun}",
        "rows",
        "positives",
        metric,
        "on all rows",
    ]
    cells: list[list[Cell | str]] = [
        [
            Cell(name, subject.name(row[subject.noun])),
            *(parts.count(row[column]) for column in ("n", "positives")),
            Cell(number(row["estimate"]), tone="bad"),
            number(row["reference_estimate"]),
            parts.difference(row),
            parts.p_value(row["p_adjusted"]),
        ]
        for name, row in zip(names, rows, strict=True)
    ]
    return Table([*columns, "difference", "adjusted p"], cells)


def _weak_finding(subject: Subject, names: Sequence[str], rows: Sequence[Row]) -> Finding:
    first, (name, *others) = rows[0], dict.fromkeys(names)
    detail = (
        f"{words.heading(words.metric(subject.lead.name))} is {number(first['estimate'])} there, "
        f"against {number(first['reference_estimate'])} on all rows."
    )
    if others:
        detail += f" Also weak: {listing([f'“{other}”' for other in others])}."
    return Finding(
        "bad", f"“{name}” is weak{subject.whose(first[subject.noun], link='for')}.", detail
    )


def _worst(subject: Subject) -> str:
    """Names the worst value of a few. Among many it would be a name drawn from a hat."""
    state = subject.state
    if state.keys.height > LARGEST or np.isnan(values := state.values(subject.lead)).all():
        return ""
    model, segment = divmod(int(np.nanargmin(merit(subject.lead, values))), state.keys.height)
    return (
        f"The worst {words.metric(subject.lead.name)} is {number(values[model, segment])}, in "
        f"“{words.segments(state.keys)[segment]}”{subject.whose(state.models[model], link='for')}, "
        "which chance could explain."
    )


def _thin(state: State) -> Iterator[str]:
    """A rare class is thin everywhere, and says nothing about the others: each is counted apart."""
    smaller = state.sizes().min(axis=1).max(axis=0)
    if len(thin := np.flatnonzero(smaller < THIN)):
        thinnest = thin[smaller[thin].argsort(kind="stable")[:5]]
        yield (
            f"{len(thin):,} of {len(smaller):,} {_kind(state)}s have under {THIN} positives or "
            "negatives, so only a gross weakness would show in them. The thinnest: "
            f"{'; '.join(words.segments(state.keys[thinnest]))}."
        )


def largest(subject: Subject) -> Iterator[Section]:
    """Chosen by size: the worst of many would be chosen by their noise, and mislead."""
    state, axis = subject.shown.segmented(), subject.axis
    followed = axis and axis.kind != "peers" and state.key_names == [axis.key]  # and shown there
    if state.keys.height < 2 or not subject.ranked or followed:
        return
    metric, kind = words.metric(subject.lead.name), _kind(state)
    section = Section("segments", f"{words.heading(metric)} by {kind}")
    section.lead = "Worst first, with 95% intervals. The upright line is the value on all rows."
    sizes, first = state.sizes()[0].sum(axis=0), 0
    for level in state.levels[:SLICINGS]:
        own = (-sizes[first : first + level.segments]).argsort(kind="stable")[:LARGEST]
        table = _side_by_side(subject, state.only(first + np.sort(own)))
        if level.segments > LARGEST:
            table = table._replace(caption=f"The {LARGEST} largest of {level.segments:,}")
        section.tables.append(table)
        first += level.segments
    if len(state.levels) > SLICINGS:
        section.notes.append(f"These are the first {SLICINGS} of {len(state.levels)} slicings.")
    yield section


def _side_by_side(subject: Subject, state: State) -> Table:
    """One level, with a row for each segment and a column for each model."""
    found, keys = estimates(state, [subject.lead]), state.keys
    ends = pl.concat([found["lower"], found["estimate"], found["upper"]]).to_numpy()
    pooled = subject.pooled_values
    low, high = np.nanmin([*ends, *pooled, np.inf]), np.nanmax([*ends, *pooled, -np.inf])

    def cell(row: Row, whole: float) -> Cell:
        if row["lower"] is None or not -np.inf < low < high < np.inf:
            return parts.estimate(row)
        marks = np.array([row["lower"], row["estimate"], row["upper"], whole])
        bar, colour = (marks - low) / (high - low), subject.label(row[subject.noun]).colour
        return parts.estimate(row)._replace(bar=bar.round(3).tolist(), colour=colour)

    columns = [
        [cell(row, whole) for row in rows]
        for rows, whole in zip(subject.by_model(found).values(), pooled, strict=True)
    ]
    title = ", ".join(state.key_names)
    if state.request.slices:
        title, keys = ", ".join([*state.request.by, keys["slice"][0]]), keys.drop("slice")
    positives, negatives = state.sizes()[0]
    counts = {"rows": positives + negatives}
    if not subject.request.classes:
        counts["positives"] = positives
    spelt = [[parts.count(value) for value in column] for column in counts.values()]
    rows = list(zip(words.segments(keys), *spelt, *columns, strict=True))
    merits = merit(subject.lead, found["estimate"].to_numpy().reshape(len(rows), -1))
    order = np.fmin.reduce(merits, axis=1).argsort(kind="stable")
    titles = [title, *counts, *map(subject.name, state.models)]
    return Table(titles, [rows[i] for i in order], tiles=len(state.models) > 4)


def _kind(state: State) -> str:
    return "slice" if state.request.slices else "segment"
