"""The section on whether scores that look like probabilities are right as probabilities."""

from collections.abc import Iterator, Sequence

from fastclf.report import parts
from fastclf.report.parts import Cell, Finding, Row, Section, Table, listing, percent
from fastclf.report.subject import ALPHA, CHART, Subject, plot
from fastclf.results.calibration import calibration_test
from fastclf.results.state import State

TOLERANCE = 0.1  # with enough rows any departure is significant, so it must also be this large


def calibration(subject: Subject) -> Iterator[Section]:
    if not subject.ranked:
        return
    state, section = subject.shown_pooled, Section("calibration", "Calibration")
    fit = [m for m in range(len(state.models)) if not state.of_models([m]).why_no_probabilities()]
    if others := [model for m, model in enumerate(state.models) if m not in fit]:
        section.notes.append(f"The scores{subject.whose(*others)} cannot be read as probabilities.")
    else:  # a chart of only some models would give them other colours than the rest of the page
        section.charts.append(plot(state).calibration(size=CHART))
    if fit:
        _test(subject, state.of_models(fit), section)
    yield section


def _test(subject: Subject, state: State, section: Section) -> None:
    section.lead = f"Scores read as probabilities, on {subject.pooling}."
    with section.unless_refused():
        rows = calibration_test(state).rows(named=True)
        results = [_result(row, len(rows)) for row in rows]
        cells: list[list[Cell | str]] = [
            [
                subject.label(subject.model_of(row)),
                result,
                percent(row["expected"] / row["n"]),
                percent(row["observed"] / row["n"]),
                parts.number(row["slope"]),
                parts.p_value(row["spiegelhalter_p"]),
                parts.p_value(row["hosmer_lemeshow_p"]),
            ]
            for row, result in zip(rows, results, strict=True)
        ]
        tests = ["slope", "Spiegelhalter p", "Hosmer-Lemeshow p"]
        section.tables.append(
            Table([subject.noun, "result", "predicted", "observed", *tests], cells)
        )
        section.notes.append(
            f"Scores are close if the predicted rate and the slope, ideally 1, are right to within "
            f"{TOLERANCE:.0%}. Otherwise they are off if a test rejects them, or else unclear."
        )
        pairs = zip(rows, results, strict=True)
        if off := [row for row, result in pairs if result.tone == "bad"]:
            section.findings.append(_finding(subject, off))


def _faults(row: Row) -> list[str]:
    found, predicted, observed = [], row["expected"] / row["n"], row["observed"] / row["n"]
    if abs(predicted - observed) > TOLERANCE * min(observed, 1 - observed):
        found.append(f"average {percent(predicted)} against {percent(observed)} observed")
    if row["slope"] is not None and abs(row["slope"] - 1) > TOLERANCE:
        kind = "too timid" if row["slope"] > 1 else "too extreme"
        found.append(f"are {'reversed' if row['slope'] < 0 else kind} (slope {row['slope']:.2f})")
    return found


def _result(row: Row, models: int) -> Cell:
    """All the tests of all the models share one chance of a false alarm."""
    if not _faults(row):
        return Cell("close")
    level = row["jeffreys_p"]
    tests = level and 2 * min(level, 1 - level), row["spiegelhalter_p"], row["hosmer_lemeshow_p"]
    rejected = any(p is not None and p * len(tests) * models < ALPHA for p in tests)
    return Cell("off", tone="bad") if rejected else Cell("unclear")


def _finding(subject: Subject, off: Sequence[Row]) -> Finding:
    whose = subject.whose(*(subject.model_of(row) for row in off))
    details = [
        f"The scores{subject.whose(subject.model_of(row))} {listing(_faults(row))}."
        for row in off[:2]
    ]
    return Finding("bad", f"The probabilities{whose} are miscalibrated.", " ".join(details))
