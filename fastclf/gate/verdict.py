"""What a gate found, as text, JSON, Markdown and JUnit XML."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from xml.etree import ElementTree

import polars as pl

from fastclf.gate.rules import Rule
from fastclf.output import text

MOST_LISTED = 20  # failures of one rule in text and Markdown; JSON and JUnit list all


class Outcome(NamedTuple):
    """One rule's `results`, a row for each segment and model; and how many were too small."""

    rule: Rule
    results: pl.DataFrame
    skipped: int
    problem: str | None
    pooled_over: Sequence[str] = ()

    @property
    def failures(self) -> pl.DataFrame:
        return self.results.filter(pl.col("status") != "passed")

    @property
    def passed(self) -> bool:
        return not self.problem and self.failures.is_empty()

    @property
    def word(self) -> str:
        return "PASS" if self.passed else self.rule.severity.upper()

    @property
    def pooling(self) -> str:
        keys = ", ".join(dict.fromkeys(self.pooled_over))
        return keys and f"pooled over {keys}"

    @property
    def summary(self) -> str:
        total = self.results.height
        if self.problem:
            counted = self.problem
        elif total == 1 and self.passed:
            counted = ": ".join(self.describe(self.results.row(0, named=True)))
        else:
            counted = f"{total - self.failures.height:,} of {total:,} passed"
        return _notes(counted, self.too_small, self.pooling)

    @property
    def too_small(self) -> str:
        return f"{self.skipped:,} too small to judge" if self.skipped else ""

    def listed(self) -> Iterator[str]:
        for row in self.failures.head(MOST_LISTED).iter_rows(named=True):
            yield ": ".join(self.describe(row))
        if (more := self.failures.height - MOST_LISTED) > 0:
            yield f"and {more:,} more"

    def describe(self, row: dict[str, Any]) -> tuple[str, str]:
        """Which model and segment a result is about, and what was found."""
        keys = ", ".join(f"{key}={value}" for key, value in (row["segment"] or {}).items())
        subject = f"{row['model']} [{keys}]" if keys else str(row["model"])
        return subject, _notes(self._found(row), row.get("reason"))

    def _found(self, row: dict[str, Any]) -> str:
        if (value := row["value"]) is None:
            return "undefined"
        if row.get("saved") is not None:
            return f"{value:.6g}, was {row['saved']:.6g}"
        if "lower" not in row:
            return f"{value:.6g}"
        form = "+.4g" if self.rule.min_ratio is None else ".4g"
        if row["lower"] is None or row["upper"] is None:
            why = "" if row.get("reason") else ", with too little data for an interval"
            return f"{value:{form}}{why}"
        return f"{value:{form}} ({row['lower']:{form}} to {row['upper']:{form}})"


@dataclass(frozen=True, repr=False)
class Verdict:
    """True unless a rule failed whose severity is `"fail"`. `dropped` of the `rows` had a null."""

    outcomes: Sequence[Outcome]
    rows: int
    dropped: int

    @property
    def passed(self) -> bool:
        return all(outcome.word != "FAIL" for outcome in self.outcomes)

    def __bool__(self) -> bool:
        return self.passed

    def assert_passed(self) -> None:
        """Raise an `AssertionError` that lists the failures, if there are any."""
        __tracebackhide__ = True
        if not self.passed:
            raise AssertionError(str(self))

    def __repr__(self) -> str:
        lines = []
        for outcome in self.outcomes:
            lines.append(f"{outcome.word}  {outcome.rule.title}  ({outcome.summary})")
            lines += [f"        {line}" for line in outcome.listed()]
        return "\n".join(map(text.printable, [*lines, self._total]))

    @property
    def _total(self) -> str:
        words = [outcome.word for outcome in self.outcomes]
        verdict = "PASS" if self.passed else "FAIL"
        warned = f"{words.count('WARN')} warned" if "WARN" in words else ""
        counted = f"{verdict}: {words.count('PASS')} of {len(words)} rules passed"
        return _notes(counted, warned, self._dropping)

    @property
    def _dropping(self) -> str:
        if not self.dropped:
            return ""
        return f"{self.dropped:,} of {self.rows:,} rows dropped for a missing value"

    def to_json(self) -> str:
        rules = [
            {
                "name": outcome.rule.title,
                "metric": outcome.rule.metric,
                "demand": outcome.rule.demand,
                "severity": outcome.rule.severity,
                "pooled_over": [*dict.fromkeys(outcome.pooled_over)],
                "passed": outcome.passed,
                "problem": outcome.problem,
                "skipped": outcome.skipped,
                "results": json.loads(text.as_json(outcome.results)),
            }
            for outcome in self.outcomes
        ]
        counts = {"rows": self.rows, "dropped_rows": self.dropped}
        document = {"passed": self.passed, **counts, "rules": rules}
        return json.dumps(document, indent=2, ensure_ascii=False)

    def to_markdown(self) -> str:
        rows = [(o.word, o.rule.title, o.summary) for o in self.outcomes]
        table = pl.DataFrame(rows, ["result", "rule", "found"], orient="row")
        parts = [f"**{self._total}**", text.as_markdown(table).rstrip()]
        for outcome in self.outcomes:
            if lines := [f"- {text.markdown(line)}" for line in outcome.listed()]:
                heading = "Failures" if outcome.word == "FAIL" else "Warnings"
                parts += [f"{heading} of {text.markdown(outcome.rule.title)}:", "\n".join(lines)]
        return "\n\n".join(parts) + "\n"

    def to_junit(self) -> str:
        """A suite for each rule, and a case for each segment and model."""
        root = ElementTree.Element("testsuites", name="fastclf")
        root.extend(_suite(outcome, self._dropping) for outcome in self.outcomes)
        for element in (root, *root):
            for count, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped",) * 2):
                element.set(count, str(len(element.findall(f".//{tag}"))))
        ElementTree.indent(root)
        xml = ElementTree.tostring(root, "unicode")
        # XML has no way at all to write these characters.
        return re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", "\ufffd", xml) + "\n"


def _suite(outcome: Outcome, dropping: str) -> ElementTree.Element:
    rule = outcome.rule
    suite = ElementTree.Element("testsuite", name=rule.title, errors="0")

    def add(subject: str, tag: str | None = None, message: str = "") -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=rule.title, name=subject)
        if tag:
            ElementTree.SubElement(case, tag, message=message)

    # JUnit has no warnings. A skipped case is the one kind that is shown and fails no build.
    tag, prefix = ("skipped", "WARN: ") if rule.severity == "warn" else ("failure", "")
    if outcome.problem:
        add("any segment", tag, prefix + outcome.problem)
    for row in outcome.results.iter_rows(named=True):
        subject, found = outcome.describe(row)
        why = _notes(f"{prefix}{rule.metric} must be {rule.demand}: {found}", outcome.pooling)
        add(subject, None if row["status"] == "passed" else tag, why)
    if outcome.skipped:
        add(outcome.too_small, "skipped", outcome.too_small)
    if notes := _notes(outcome.pooling, dropping):
        ElementTree.SubElement(suite, "system-out").text = notes
    return suite


def _notes(*notes: str | None) -> str:
    return "; ".join(filter(None, notes))
