"""The section on which classes are taken for which."""

from collections.abc import Iterator

import polars as pl

from fastclf.plot import words
from fastclf.report import parts
from fastclf.report.parts import Cell, Finding, Section, Table
from fastclf.report.subject import Subject
from fastclf.results import classes


def matrix(subject: Subject) -> Iterator[Section]:
    if not subject.request.classes:
        return
    section = Section("matrix", "Actual against predicted class")
    section.lead = (
        f"{'Weighted rows' if subject.weighted else 'Rows'} by their highest score, on "
        f"{subject.pooling}. Classes that tie for it share the row."
    )
    with section.unless_refused():
        found = classes.matrix(subject.pooled)
        found = found.with_columns(share=(pl.col("n") / pl.sum("n").over("actual")).fill_nan(None))
        shown, right = subject.shown.models, pl.col("actual") == pl.col("predicted")
        cells = found.filter(pl.all_horizontal(pl.col("actual", "predicted").is_in(shown))).select(
            "n", "share", right=right
        )
        spelt = [
            Cell(parts.count(n), parts.percent(share), "good" if hit else "plain")
            for n, share, hit in cells.rows()
        ]
        rows = [
            [subject.label(actual), *spelt[i * len(shown) : (i + 1) * len(shown)]]
            for i, actual in enumerate(shown)
        ]
        section.tables.append(Table(["actual", *(f"as {words.value(c)}" for c in shown)], rows))
        accuracy = parts.percent(found.select(pl.col("n").dot(right) / pl.sum("n")).item())
        slips = found.filter(~right, pl.col("n") > 0).sort(
            "n", descending=True, maintain_order=True
        )
        detail = "".join(
            f"The commonest mistake takes {parts.percent(row['share'])} of "
            f"{subject.name(row['actual'])} for {subject.name(row['predicted'])}."
            for row in slips.head(1).rows(named=True)
        )
        claim = f"The highest score names the right class for {accuracy} of rows."
        section.findings.append(Finding("plain", claim, detail))
    yield section
