"""The section that has the largest segments, or slices, side by side."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from fastclf.plot import words
from fastclf.report import parts
from fastclf.report.parts import Cell, Row, Section, Table
from fastclf.report.subject import Subject
from fastclf.results.estimates import estimates
from fastclf.results.state import State

LARGEST, SLICINGS = 20, 10  # how many are listed


def largest(subject: Subject) -> Iterator[Section]:
    """Chosen by size: the worst of many would be chosen by their noise, and mislead."""
    state, axis = subject.shown.segmented(), subject.axis
    followed = axis and axis.kind != "peers" and state.key_names == [axis.key]  # and shown there
    if state.keys.height < 2 or not subject.ranked or followed:
        return
    metric, kind = words.metric(subject.lead.name), subject.kind
    section = Section("segments", f"{words.heading(metric)} by {kind}")
    section.lead = "Worst first, with 95% intervals. The upright line is the value on all rows."
    if len(state.models) > 1:
        section.lead += f" Worst is where a {subject.noun} falls furthest short of its own line."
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
        bar, colour = (marks - low) / (high - low), subject.label(subject.model_of(row)).colour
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
    merit, values = subject.lead.metric.merit, found["estimate"].to_numpy().reshape(len(rows), -1)
    margins = merit(values) - merit(np.nan_to_num(pooled, posinf=0, neginf=0))
    order = np.fmin.reduce(margins, axis=1).argsort(kind="stable")
    titles = [title, *counts, *map(subject.name, state.models)]
    return Table(titles, [rows[i] for i in order], tiles=len(state.models) > 4)
