"""The section that sets each period, sample or group against a reference: trend and drift."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from fastclf.engine.types import BoolArray, FloatArray, IntArray
from fastclf.plot import words
from fastclf.report import parts
from fastclf.report.axis import Axis
from fastclf.report.parts import Cell, Finding, Row, Section, Table, listing, number
from fastclf.report.subject import ALPHA, CHART, Subject, plot, verdict
from fastclf.results import periods, references, uncertainty
from fastclf.results.contrast import contrast
from fastclf.results.estimates import effective_rows, estimates
from fastclf.results.stability import stability
from fastclf.results.state import State

TESTED = 60  # values of the key
LISTED = 48  # rows of the tables, over all models
SHIFTED = 0.1  # the customary PSI for a shift that is worth a look
_BINS, _FEWEST = 10, 200  # with fewer rows, bins come up empty and PSI follows no simple law


@dataclass
class _Entry:
    """One model at one value of the key, with its row of each result that could be had."""

    name: str
    model: Any
    is_reference: bool
    rows: float
    positives: float
    psi_by_chance: float
    estimate: Row | None = None
    change: Row | None = None
    psi: float | None = None

    @property
    def drifted(self) -> bool:
        return self.psi is not None and self.psi >= max(SHIFTED, self.psi_by_chance)


def changes(subject: Subject) -> Iterator[Section]:
    if (axis := subject.axis) is None:
        return
    kind = "trend" if axis.kind == "time" else "contrast"
    section = Section(kind, f"{kind.title()} by {axis.key}")
    whole = subject.shown.pooled([axis.key])
    state = whole.only(np.sort(_order(whole, axis, TESTED)))
    entries = _measure(subject, state, axis, section)
    base = listing([*dict.fromkeys(entry.name for entry in entries if entry.is_reference)])
    section.lead = f"Each is set against {base}."
    if others := [key for key in subject.request.by if key != axis.key]:
        section.lead += f" Rows are pooled over {listing(others, 10)}."
    if subject.ranked and axis.kind == "time":
        section.charts.append(plot(state).segments(subject.lead.name, size=CHART))
    listed = _order(state, axis, max(LISTED // len(state.models), 6))
    for m, model in enumerate(state.models):
        own = [entries[s * len(state.models) + m] for s in listed[-TESTED:]]
        section.tables.append(_table(subject, axis, own)._replace(caption=subject.name(model)))
    if len(listed) < whole.keys.height:
        which = "latest" if axis.kind == "time" else "largest"
        section.notes.append(
            f"Of {whole.keys.height:,} values, the {which} {min(state.keys.height, TESTED)} are "
            "tested, and the tables list as many as they have room for."
        )
    section.notes.append(
        f"PSI measures how far the distribution of scores has moved. It is marked from {SHIFTED}, "
        "if chance would not explain it. Results are adjusted for all the comparisons."
    )
    if axis.kind != "peers":
        section.findings += [*_decay(subject, entries, base), *_drift(subject, entries, base)]
    yield section


def _is_reference(state: State, axis: Axis) -> BoolArray:
    return references.resolve(state, axis.key, axis.reference)[0].part_of >= 0


def _order(state: State, axis: Axis, most: int) -> IntArray:
    """The segments of the reference and the `most` latest or largest, as they are to be listed."""
    starts = periods.times(state.keys[axis.key])
    rising = (pl.Series(state.sizes()[0].sum(axis=0)) if starts is None else starts).arg_sort()
    order, kept = rising.to_numpy(), _is_reference(state, axis)
    kept[order[-most:]] = True
    return np.flatnonzero(kept) if starts is None else order[kept[order]]


def _measure(subject: Subject, state: State, axis: Axis, section: Section) -> list[_Entry]:
    """By segment, then by model."""
    sizes, is_reference = state.sizes(), _is_reference(state, axis)
    chance = _psi_by_chance(state, is_reference)
    entries = {
        (repr(value), model): _Entry(
            words.value(value),
            model,
            is_reference[s],
            sizes[m, :, s].sum(),
            sizes[m, 0, s],
            chance[s],
        )
        for s, value in enumerate(state.keys[axis.key])
        for m, model in enumerate(state.models)
    }

    def matched(frame: pl.DataFrame) -> Iterator[tuple[_Entry, Row]]:
        for row in frame.rows(named=True):
            yield entries[repr(row[axis.key]), subject.model_of(row)], row

    if subject.ranked:
        for entry, row in matched(estimates(state, [subject.lead])):
            entry.estimate = row
        with section.unless_refused():
            ask = uncertainty.Ask([subject.lead])
            for entry, row in matched(contrast(state, ask, axis.key, axis.reference)):
                entry.change = row
    with section.unless_refused():
        for entry, row in matched(stability(state, axis.key, axis.reference, bins=_BINS)):
            entry.psi = None if entry.is_reference else row["psi"]
    return list(entries.values())


def _psi_by_chance(state: State, is_reference: BoolArray) -> FloatArray:
    """Between samples of one population, PSI is a chi-squared variable times 1/n + 1/m."""
    from scipy.special import chdtri

    rows = effective_rows(state)
    expected, critical = rows[is_reference].sum(), chdtri(_BINS - 1, ALPHA / state.cells)
    enough = np.minimum(rows, expected) >= _FEWEST
    return np.where(enough, critical * (1 / rows + 1 / expected), np.inf)


def _table(subject: Subject, axis: Axis, entries: Sequence[_Entry]) -> Table:
    columns: dict[str, list[Cell | str]] = {"rows": [parts.count(e.rows) for e in entries]}
    if subject.request.labelled:
        columns["positives"] = [parts.count(e.positives) for e in entries]
    if subject.ranked:
        estimated = [parts.estimate(e.estimate) if e.estimate else "" for e in entries]
        columns[words.metric(subject.lead.name)] = [*estimated]
    if any(e.change for e in entries):
        columns["difference"] = [parts.difference(e.change) if e.change else "" for e in entries]
        columns["result"] = [verdict(e.change, subject.lead) if e.change else "" for e in entries]
    if any(e.psi is not None for e in entries):
        columns["PSI"] = [_psi(e) for e in entries]
    names = [Cell(e.name, "reference" if e.is_reference else "") for e in entries]
    return Table([axis.key, *columns], list(zip(names, *columns.values(), strict=True)))


def _psi(entry: _Entry) -> Cell | str:
    if entry.psi is None:
        return ""
    if entry.drifted:
        return Cell(number(entry.psi), "shifted", "bad")
    return Cell(number(entry.psi), "few rows" if entry.psi >= SHIFTED else "")


def _decay(subject: Subject, entries: Sequence[_Entry], base: str) -> Iterator[Finding]:
    tested = [(entry, entry.change) for entry in entries if entry.change]
    worse = [(e, row) for e, row in tested if verdict(row, subject.lead).text == "worse"]
    if worse:
        entry, row = max(worse, key=lambda pair: abs(pair[1]["difference"]))
        metric = words.heading(words.metric(subject.lead.name))
        yield Finding(
            "bad",
            f"{metric}{subject.whose(entry.model)} is worse in {entry.name} than in {base}.",
            f"{number(row['estimate'])} against {number(row['reference_estimate'])}."
            + _also(subject, [other for other, _ in worse if other is not entry]),
        )


def _drift(subject: Subject, entries: Sequence[_Entry], base: str) -> Iterator[Finding]:
    if drifted := [entry for entry in entries if entry.drifted]:
        entry = max(drifted, key=lambda entry: entry.psi or 0)
        others = [other for other in drifted if other is not entry]
        yield Finding(
            "bad",
            f"The scores{subject.whose(entry.model)} have drifted from {base}.",
            f"PSI is {number(entry.psi)} in {entry.name}.{_also(subject, others)}",
        )
    elif found := [entry.psi for entry in entries if entry.psi is not None]:
        detail = f"The largest PSI is {number(max(found))}"
        if max(found) < SHIFTED:
            yield Finding("good", f"The scores show no drift from {base}.", f"{detail}.")
        else:
            claim = f"It is unclear whether the scores have drifted from {base}."
            yield Finding("plain", claim, f"{detail}, but on too few rows to tell from chance.")


def _also(subject: Subject, entries: Sequence[_Entry]) -> str:
    return f" Likewise in {subject.cases((e.model, e.name) for e in entries)}." if entries else ""
