"""The section on whether scores that look like probabilities are right as probabilities."""

from collections.abc import Iterator, Sequence

from fastclf.report import parts
from fastclf.report.parts import Cell, Finding, Row, Section, Table, listing, percent
from fastclf.report.subject import ALPHA, CHART, Subject, plot
from fastclf.results.calibration import calibration_test

TOLERANCE = 0.1  # with enough rows any departure is significant, so it must also be this large


def calibration(subject: Subject) -> Iterator[Section]:
    state = subject.shown_pooled
    if not subject.ranked or state.why_no_probabilities():
        return
    section = Section("calibration", "Calibration", charts=[plot(state).calibration(size=CHART)])
    section.lead = f"Scores read as probabilities, on {subject.pooling}."
    with section.unless_refused():
        rows = calibration_test(state).rows(named=True)
        faults = [_faults(row, len(rows)) for row in rows]
        cells = [
            [
                subject.label(row[subject.noun]),
                Cell("off", tone="bad") if found else "close",
                percent(row["expected"] / row["n"]),
                percent(row["observed"] / row["n"]),
                parts.number(row["slope"]),
                parts.p_value(row["spiegelhalter_p"]),
                parts.p_value(row["hosmer_lemeshow_p"]),
            ]
            for row, found in zip(rows, faults, strict=True)
        ]
        tests = ["slope", "Spiegelhalter p", "Hosmer-Lemeshow p"]
        section.tables.append(
            Table([subject.noun, "result", "predicted", "observed", *tests], cells)
        )
        section.notes.append(
            f"Scores are off if a test rejects them, and the predicted rate or the slope is also "
            f"wrong by over {TOLERANCE:.0%}. The ideal slope is 1."
        )
        section.findings += _finding(subject, rows, faults)
    yield section


def _faults(row: Row, models: int) -> list[str]:
    """What is wrong, in words. The tests share one chance of a false alarm."""
    level = row["jeffreys_p"]
    tests = level and 2 * min(level, 1 - level), row["spiegelhalter_p"], row["hosmer_lemeshow_p"]
    if not any(p is not None and p * len(tests) * models < ALPHA for p in tests):
        return []
    found, predicted, observed = [], row["expected"] / row["n"], row["observed"] / row["n"]
    if abs(predicted - observed) > TOLERANCE * min(observed, 1 - observed):
        found.append(f"predicts {percent(predicted)} positive where {percent(observed)} are")
    if row["slope"] is not None and abs(row["slope"] - 1) > TOLERANCE:
        kind = "timid" if row["slope"] > 1 else "extreme"
        found.append(f"is too {kind} (slope {row['slope']:.2f})")
    return found


def _finding(subject: Subject, rows: Sequence[Row], faults: list[list[str]]) -> Iterator[Finding]:
    pairs = zip(rows, faults, strict=True)
    if off := {subject.name(row[subject.noun]): found for row, found in pairs if found}:
        details = [f"{name} {listing(found)}" for name, found in off.items()]
        claim = f"The probabilities of {listing([*off])} are miscalibrated."
        yield Finding("bad", claim, "; ".join(details[:3]) + ".")
