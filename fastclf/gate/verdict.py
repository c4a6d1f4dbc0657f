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

    @property
    def failures(self) -> pl.DataFrame:
        return self.results.filter(pl.col("status") != "passed")

    @property
    def passed(self) -> bool:
        return not self.problem and self.failures.is_empty()

    @property
    def summary(self) -> str:
        if self.problem:
            counted = self.problem
        elif self.results.height == 1 and self.passed:
            counted = ": ".join(describe(self.results.row(0, named=True)))
        else:
            counted = (
                f"{self.results.height - self.failures.height:,} of {self.results.height:,} passed"
            )
        return counted + (f"; {self.skipped:,} too small to judge" if self.skipped else "")

    def listed(self) -> Iterator[str]:
        for row in self.failures.head(MOST_LISTED).iter_rows(named=True):
            yield ": ".join(describe(row))
        if (more := self.failures.height - MOST_LISTED) > 0:
            yield f"and {more:,} more"


def describe(row: dict[str, Any]) -> tuple[str, str]:
    """Which model and segment a result is about, and what was found."""
    keys = ", ".join(f"{key}={value}" for key, value in (row["segment"] or {}).items())
    subject = row["model"] + (f" [{keys}]" if keys else "")
    if row["value"] is None:
        return subject, "undefined"
    if "lower" not in row:
        return subject, f"{row['value']:.6g}"
    if row["lower"] is None:
        return subject, f"{row['value']:+.4g}, with too little data for an interval"
    return subject, f"{row['value']:+.4g} ({row['lower']:+.4g} to {row['upper']:+.4g})"


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if every rule passed."""

    outcomes: Sequence[Outcome]

    @property
    def passed(self) -> bool:
        return all(outcome.passed for outcome in self.outcomes)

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
            lines.append(f"{_word(outcome.passed)}  {outcome.rule.title}  ({outcome.summary})")
            lines += [f"        {line}" for line in outcome.listed()]
        return "\n".join(map(text.printable, [*lines, self._total]))

    @property
    def _total(self) -> str:
        passed = sum(outcome.passed for outcome in self.outcomes)
        return f"{_word(self.passed)}: {passed} of {len(self.outcomes)} rules passed"

    def to_json(self) -> str:
        rules = [
            {
                "name": outcome.rule.title,
                "metric": outcome.rule.metric,
                "demand": outcome.rule.demand,
                "passed": outcome.passed,
                "problem": outcome.problem,
                "skipped": outcome.skipped,
                "results": json.loads(text.as_json(outcome.results)),
            }
            for outcome in self.outcomes
        ]
        return json.dumps({"passed": self.passed, "rules": rules}, indent=2, ensure_ascii=False)

    def to_markdown(self) -> str:
        rows = [(_word(o.passed), o.rule.title, o.summary) for o in self.outcomes]
        table = pl.DataFrame(rows, ["result", "rule", "found"], orient="row")
        parts = [f"**{self._total}**", text.as_markdown(table).rstrip()]
        for outcome in self.outcomes:
            if lines := [f"- {text.markdown(line)}" for line in outcome.listed()]:
                parts += [f"Failures of {text.markdown(outcome.rule.title)}:", "\n".join(lines)]
        return "\n\n".join(parts) + "\n"

    def to_junit(self) -> str:
        """A suite for each rule, and a case for each segment and model."""
        root = ElementTree.Element("testsuites", name="fastclf")
        for outcome in self.outcomes:
            title, demand = (
                outcome.rule.title,
                f"{outcome.rule.metric} must be {outcome.rule.demand}",
            )
            cases: list[tuple[str, str | None]] = (
                [("any segment", outcome.problem)] if outcome.problem else []
            )
            for row in outcome.results.iter_rows(named=True):
                subject, found = describe(row)
                cases.append((subject, None if row["status"] == "passed" else f"{demand}: {found}"))
            counts = {"tests": str(len(cases)), "failures": str(sum(bool(why) for _, why in cases))}
            suite = ElementTree.SubElement(root, "testsuite", counts, name=title, errors="0")
            for subject, why in cases:
                case = ElementTree.SubElement(suite, "testcase", classname=title, name=subject)
                if why:
                    ElementTree.SubElement(case, "failure", message=why)
            if outcome.skipped:
                small = f"{outcome.skipped:,} too small to judge"
                case = ElementTree.SubElement(suite, "testcase", classname=title, name=small)
                ElementTree.SubElement(case, "skipped")
                suite.attrib.update(tests=str(len(cases) + 1), skipped="1")
        for count in ("tests", "failures"):
            root.set(count, str(sum(int(suite.get(count, 0)) for suite in root)))
        ElementTree.indent(root)
        xml = ElementTree.tostring(root, "unicode")
        # XML has no way at all to write these characters.
        return re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", "\ufffd", xml) + "\n"


def _word(passed: bool) -> str:
    return "PASS" if passed else "FAIL"
