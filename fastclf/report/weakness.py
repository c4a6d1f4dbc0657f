"""The section on the segments, or slices, that are weak beyond doubt."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from fastclf.engine.types import FloatArray
from fastclf.plot import words
from fastclf.report import parts
from fastclf.report.parts import Cell, Finding, Row, Section, Table, number
from fastclf.report.subject import THIN, Subject
from fastclf.results import uncertainty
from fastclf.results.weak import weak_segments

LISTED = 10
_FEW = 20  # segments, for the worst to be named though it is not weak


def weak(subject: Subject) -> Iterator[Section]:
    state, kind = subject.state, subject.kind
    if state.keys.height < 2 or not subject.ranked:
        return
    metric, section = words.metric(subject.lead.name), Section("weakest", f"Weak {kind}s")
    # A rare class is thin everywhere, and says nothing about the others: each is counted apart.
    smaller = state.sizes().min(axis=1).max(axis=0)
    with section.unless_refused():
        found = weak_segments(state, subject.lead, top=LISTED)
        section.lead = (
            f"{'These have' if found.height else 'None has'} a worse {metric} than all rows by "
            f"more than chance, allowing for a search of {state.keys.height:,} {kind}s."
        )
        if found.height:
            section.lead += (
                " The 95% intervals allow for that search too. "
                f"At most {LISTED} are listed, strongest evidence first."
            )
            section.tables.append(_table(subject, found, "on all rows"))
            section.findings.append(_weak_finding(subject, found))
            section.notes.append(
                f"Splitting rows by something that a model relies on can worsen {metric} by itself."
            )
        elif np.median(smaller) < THIN:
            claim = f"No {kind} is clearly weaker than the whole, but most are too small to tell."
            section.findings.append(Finding("plain", claim, _worst(subject) or section.lead))
        else:
            claim = f"No {kind} is clearly weaker than the whole."
            section.findings.append(Finding("good", claim, _worst(subject) or section.lead))
        if (found := _setbacks(subject)).height:
            baseline = subject.name(subject.baseline)
            caption = f"Worse than {baseline} here, though not on all rows"
            section.tables.append(_table(subject, found, baseline)._replace(caption=caption))
            section.findings.append(_setback_finding(subject, found))
    if section.tables and len(state.levels) > 1:
        section.notes.append("A slice that is weak only through one of these is left out.")
    section.notes += _thin(subject, smaller)
    yield section


def _setbacks(subject: Subject) -> pl.DataFrame:
    """Where a challenger that looks as good as the baseline on all rows is worse than it."""
    state = subject.shown
    if uncertainty.why_no_pairing(state):
        return pl.DataFrame()
    merits = subject.lead.metric.merit(subject.pooled_values)
    rivals = np.flatnonzero(merits >= merits[state.models.index(subject.baseline)]).tolist()
    if len(rivals) < 2:
        return pl.DataFrame()
    return weak_segments(state.of_models(rivals), subject.lead, subject.baseline, top=LISTED)


def _names(subject: Subject, found: pl.DataFrame) -> list[str]:
    """A bare number would name nothing in a sentence, so it comes with its key."""
    keys = [
        pl.Series(key.name, [f"{key.name} {words.value(value)}" for value in key])
        if key.dtype.is_numeric() or key.dtype == pl.Boolean
        else key
        for key in found.select(subject.state.key_names)
    ]
    return words.segments(pl.DataFrame(keys))


def _table(subject: Subject, found: pl.DataFrame, against: str) -> Table:
    columns = [subject.kind, "rows", "positives", words.metric(subject.lead.name), against]
    cells: list[list[Cell | str]] = [
        [
            Cell(name, subject.whose(subject.model_of(row), link="for").strip()),
            *(parts.count(row[column]) for column in ("n", "positives")),
            Cell(number(row["estimate"]), tone="bad"),
            number(row["reference_estimate"]),
            parts.difference(row),
            parts.p_value(row["p_adjusted"]),
        ]
        for name, row in zip(_names(subject, found), found.rows(named=True), strict=True)
    ]
    return Table([*columns, "difference", "adjusted p"], cells)


def _weak_finding(subject: Subject, found: pl.DataFrame) -> Finding:
    rows, names = found.rows(named=True), [f"“{name}”" for name in _names(subject, found)]
    (model, name), *others = zip(map(subject.model_of, rows), names, strict=True)
    detail = _values(subject, rows[0]) + " on all rows."
    if others:
        detail += f" Also weak: {subject.cases(others)}."
    return Finding("bad", f"{name} is weak{subject.whose(model, link='for')}.", detail)


def _setback_finding(subject: Subject, found: pl.DataFrame) -> Finding:
    first, name = found.row(0, named=True), _names(subject, found)[0]
    model, baseline = subject.name(subject.model_of(first)), subject.name(subject.baseline)
    more = " It is not the only such case." if found.height > 1 else ""
    claim = f"In “{name}”, {model} is worse than {baseline}."
    return Finding("bad", claim, f"{_values(subject, first)}.{more}")


def _values(subject: Subject, row: Row) -> str:
    return (
        f"{words.heading(words.metric(subject.lead.name))} is {number(row['estimate'])} there, "
        f"against {number(row['reference_estimate'])}"
    )


def _worst(subject: Subject) -> str:
    """Names the worst value of a few. Among many it would be a name drawn from a hat."""
    state = subject.state
    if state.keys.height > _FEW:
        return ""
    values = state.values(subject.lead)
    if np.isnan(values).all() or np.isinf(values).any():
        return ""
    model, segment = divmod(int(np.nanargmin(subject.lead.metric.merit(values))), state.keys.height)
    name, whose = (
        _names(subject, state.keys)[segment],
        subject.whose(state.models[model], link="for"),
    )
    return (
        f"The worst {words.metric(subject.lead.name)} is {number(values[model, segment])}, in "
        f"“{name}”{whose}, which chance could explain."
    )


def _thin(subject: Subject, smaller: FloatArray) -> Iterator[str]:
    """`smaller` has the size of each segment's rarer class."""
    if len(thin := np.flatnonzero(smaller < THIN)):
        thinnest = thin[smaller[thin].argsort(kind="stable")[:5]]
        yield (
            f"{len(thin):,} of {len(smaller):,} {subject.kind}s have under {THIN} positives or "
            "negatives, so only a gross weakness would show in them. The thinnest: "
            f"{'; '.join(_names(subject, subject.state.keys[thinnest]))}."
        )
