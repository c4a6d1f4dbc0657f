"""The cases that a rule is about, one for each segment and model, and what each kind finds there.

A frame of cases keeps its keys and model in one struct, `case`, so that no key's name can clash
with `value` or `lower`. Evidence is joined to the cases, so one that has none is still there.
"""

import math
import re
from dataclasses import dataclass

import numpy as np
import polars as pl

from fastclf.engine.ranking import Ranking
from fastclf.errors import InputError
from fastclf.gate.rules import Rule
from fastclf.gate.saved import Saved
from fastclf.inference.settings import Settings
from fastclf.inputs.findings import LOST_ROWS
from fastclf.measures.lines import Lines, as_counts
from fastclf.results import frames, references, uncertainty
from fastclf.results.contrast import contrast
from fastclf.results.metrics import metrics
from fastclf.results.stability import stability
from fastclf.results.state import State

BLIND_TO_DIRECTION = ("ks",)
ROUNDING = 1e-12  # by which back ends may differ

_BACKWARDS = "the direction looks wrong, since the score ranks backwards"
_UNREACHED = "no threshold reaches that precision"
_NEGATIVE = "a ratio means nothing where a value is negative"
_EMPTIED = "all its rows were dropped or have no weight"
_OWN, _LONELY = "\0own", "\0lonely"  # names that no key has

_value, _lower, _upper, _saved = map(pl.col, ("value", "lower", "upper", "saved"))


@dataclass
class Cases:
    """Each method gives the cases with `value`, `passed` (null if undefined) and any `reason`."""

    state: State
    rule: Rule
    saved: Saved | None

    def judged(self) -> pl.DataFrame:
        rule = self.rule
        found: pl.DataFrame = getattr(self, rule.kind)()
        ceiling_only = rule.kind == "bounds" and rule.min is None
        if rule.kind != "drift" and rule.definition.name in BLIND_TO_DIRECTION and not ceiling_only:
            found = self._failed(found, "gini", _value < -ROUNDING, _BACKWARDS)
        if target := re.search(r"@\s*((overall\.)?\s*precision\s*=.*)", rule.metric):
            # Selecting nobody makes no mistakes, so it would pass any ceiling on them.
            found = self._failed(found, f"selection_rate@{target[1]}", _value == 0, _UNREACHED)
        return found

    def _failed(self, cases: pl.DataFrame, metric: str, test: pl.Expr, reason: str) -> pl.DataFrame:
        """Fail the cases in which another metric's value meets `test`."""
        other = self._about(metrics(self.state, [metric]), value=metric)
        cases = _joined(cases, other.select("case", bad=test))
        bad = pl.col("bad").fill_null(False)
        return (
            _explained(cases, bad, reason).with_columns(passed=pl.col("passed") & ~bad).drop("bad")
        )

    def bounds(self) -> pl.DataFrame:
        low = -math.inf if self.rule.min is None else self.rule.min
        high = math.inf if self.rule.max is None else self.rule.max
        return self._values().with_columns(passed=_value.is_between(low, high))

    def baseline(self) -> pl.DataFrame:
        state, rule = self.state, self.rule
        assert rule.baseline is not None
        if reason := uncertainty.why_no_pairing(state):
            raise InputError(f"The rule {rule.title!r} cannot be judged. {reason}")
        paired = uncertainty.compare(state, self._ask(), rule.baseline)
        others = self._all().filter(pl.col("case").struct.field("model") != rule.baseline)
        return self._by_interval(others, paired, "difference")

    def contrast(self) -> pl.DataFrame:
        rule, is_ratio = self.rule, self.rule.min_ratio is not None
        assert rule.over is not None
        found = contrast(self.state, self._ask(), rule.over, rule.reference, rule.within, is_ratio)
        cases = self._by_interval(self._compared(), found, "ratio" if is_ratio else "difference")
        if not is_ratio:
            return cases
        sides = self._about(found, own="estimate", other="reference_estimate")
        negative = sides.select("case", negative=pl.min_horizontal("own", "other") < 0)
        return _explained(_joined(cases, negative), pl.col("negative"), _NEGATIVE).drop("negative")

    def drift(self) -> pl.DataFrame:
        rule = self.rule
        assert rule.over is not None
        psi = stability(self.state, rule.over, rule.reference, rule.bins, rule.within)
        found = _joined(self._compared(), self._about(psi, value="psi"))
        return found.with_columns(passed=_value <= rule.max)

    def drop(self) -> pl.DataFrame:
        rule, metric = self.rule, self.rule.definition
        assert self.saved is not None
        found = self.saved.beside(self._values(), rule.metric)
        loss = metric.merit(_saved) - metric.merit(_value)
        found = _explained(found, pl.col("n").is_null(), "it is only in the saved table")
        found = _explained(found, _saved.is_null(), "the saved table has no value for it")
        return found.with_columns(passed=loss.fill_nan(None) - ROUNDING <= rule.max_drop)

    def _ask(self) -> uncertainty.Ask:
        rule = self.rule
        return uncertainty.Ask(
            self.state.measures([rule.metric]), Settings(rule.level), rule.cluster
        )

    def _by_interval(self, cases: pl.DataFrame, tests: pl.DataFrame, value: str) -> pl.DataFrame:
        """Judged at the interval's bad end."""
        rule, rising = self.rule, self.rule.definition.higher_is_better
        if rule.min_ratio is None:
            passed = _lower >= -rule.margin if rising else _upper <= rule.margin
        else:
            passed = _lower >= rule.min_ratio if rising else _upper <= 1 / rule.min_ratio
        evidence = self._about(tests, value=value, lower="lower", upper="upper")
        return _joined(cases, evidence).with_columns(passed=passed)

    def _values(self) -> pl.DataFrame:
        name = self.rule.metric
        return _joined(self._all(), self._about(metrics(self.state, [name]), value=name))

    def _compared(self) -> pl.DataFrame:
        """All cases but the reference's own."""
        state, rule = self.state, self.rule
        assert rule.over is not None
        levels = references.resolve(state, rule.over, rule.reference, rule.within)
        part_of, against = map(np.concatenate, zip(*levels, strict=True))
        roles = state.keys.with_columns(**{_OWN: part_of >= 0, _LONELY: against < 0})
        cases = _joined(self._all(), self._of(roles, own=_OWN, lonely=_LONELY))
        cases = _explained(cases.remove("own"), pl.col("lonely"), "it has no reference")
        return cases.drop("own", "lonely")

    def _all(self) -> pl.DataFrame:
        """With sizes: `n` to show, and `rows` and `positives` to set against a rule's minimums."""

        def sizes(ranking: Ranking) -> Lines:
            (pos, neg), whole = ranking.sizes, not self.state.findings.fractional
            return Lines({"n": as_counts(pos + neg, whole), "positives": as_counts(pos, whole)})

        present = self._about(
            frames.each(self.state, sizes), n="n", rows="n", positives="positives"
        )
        present = present.with_columns(reason=pl.lit(None, pl.String))
        if (lost := self.state.lost).is_empty():
            return present
        # An emptied segment is as large as it was, and any of its rows may have been positive.
        emptied = self._of(lost, rows=LOST_ROWS, positives=LOST_ROWS)
        emptied = emptied.with_columns(n=0, reason=pl.lit(_EMPTIED))
        return pl.concat([present, emptied], how="diagonal_relaxed")

    def _of(self, keys: pl.DataFrame, **columns: str) -> pl.DataFrame:
        """The cases of some segments."""
        request = self.state.request
        if request.adds_model_column:
            models = pl.DataFrame({request.model_column: self.state.models})
            keys = keys.join(models, how="cross", maintain_order="left_right")
        return self._about(keys, **columns)

    def _about(self, table: pl.DataFrame, **columns: str) -> pl.DataFrame:
        names = [*dict.fromkeys([*self.state.key_names, self.state.request.model_column])]
        chosen = {new: table[old] for new, old in columns.items()}
        return pl.DataFrame({"case": table[names].to_struct(), **chosen})


def _joined(cases: pl.DataFrame, evidence: pl.DataFrame) -> pl.DataFrame:
    evidence = evidence.cast({"case": cases.schema["case"]})
    return cases.join(evidence, "case", "left", nulls_equal=True, maintain_order="left")


def _explained(cases: pl.DataFrame, which: pl.Expr, reason: str) -> pl.DataFrame:
    """A case keeps the first reason that it is given."""
    return cases.with_columns(pl.col("reason").fill_null(pl.when(which).then(pl.lit(reason))))
