"""What was evaluated, and what the metrics mean."""

from collections.abc import Iterator
from pathlib import Path

from fastclf.plot import words
from fastclf.plot.canvas import COLOURS
from fastclf.report import parts
from fastclf.report.parts import Section, Table
from fastclf.report.subject import Subject
from fastclf.version import __version__


def summary(subject: Subject) -> str:
    """The lines under the title."""
    request, rows = subject.request, subject.positives[0] + subject.negatives[0]
    said = f"{_source(subject)}: {parts.count(rows)} row{'s' * int(rows != 1)}"
    if not request.labelled:
        said += " without labels"
    elif not request.classes:
        said += f", {parts.count(subject.positives[0])} positive"
    if dropped := subject.state.findings.dropped:
        said += f", after dropping {dropped:,} with a missing value"
    if request.weight is not None:
        said += f". Results are weighted by {request.weight}"
    elif subject.weighted:
        said += ". These counts are sums of weights"
    if subject.pooling != "all rows":
        said += f". Figures that name no segment are for {subject.pooling}"
    if selection := subject.selection(len(COLOURS)):
        said += f". Charts and details show {selection}"
    return said + "."


def settings(subject: Subject) -> Iterator[Section]:
    request, findings = subject.request, subject.state.findings
    positive = "1 or true" if request.pos_label is None else str(request.pos_label)
    scores = [
        name + " (lower is more positive)" * (not rising)
        for name, rising in zip(request.score_names, request.directions, strict=True)
    ]
    facts = {
        "Data": _source(subject),
        "Rows read": f"{findings.rows:,}",
        "Rows dropped as missing": f"{findings.dropped:,}",
        "Rows of no weight": request.weight
        and f"{findings.rows - findings.dropped - findings.used:,}",
        "Label": request.label or " and ".join(request.counts),
        "Positive": request.labelled
        and parts.listing([*map(str, request.classes)] or [positive], 40),
        "Scores": parts.listing(scores, 40) + " (logits)" * request.from_logits,
        "Weight": request.weight,
        "Amount": request.amount,
        "Group": request.group,
        "Made by": f"fastclf {__version__}",
    }
    rows = [[name, value] for name, value in facts.items() if value]
    for measure in subject.measures:
        better = "Higher" if measure.metric.higher_is_better else "Lower"
        if measure.metric.ideal is not None:
            better = f"Nearer {measure.metric.ideal:g}"
        meaning = f"{measure.name}: {measure.metric.summary} {better} is better."
        rows.append([words.heading(words.metric(measure.name)), meaning])
    yield Section("settings", "Data and definitions", tables=[Table((), rows)])


def _source(subject: Subject) -> str:
    """The folder is nobody else's business."""
    return Path(subject.state.origin).name or subject.state.origin
