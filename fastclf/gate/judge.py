"""Apply rules to an evaluation."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from fastclf.errors import InputError, unknown
from fastclf.gate.cases import Cases
from fastclf.gate.data import check_described
from fastclf.gate.rules import Rule, Rules, listed, read
from fastclf.gate.saved import NotSavedError, Saved
from fastclf.gate.verdict import Outcome, Verdict
from fastclf.inputs import key_values
from fastclf.results.state import State


def check(state: State, rules: Rules, against: Any = None) -> Verdict:
    parsed, data = read(rules)
    check_described(state, data)
    return judge(state, parsed, saved_for(parsed, against))


def saved_for(rules: Sequence[Rule], against: Any) -> Saved | None:
    if against is not None:
        return Saved(against)
    if title := next((rule.title for rule in rules if rule.kind == "drop"), None):
        raise InputError(f"The rule {title!r} needs a saved metrics() table. Pass against=.")
    return None


def judge(
    state: State, rules: Sequence[Rule], saved: Saved | None, scored: State | None = None
) -> Verdict:
    """Drift is judged on `scored`, if given: the same rows, also those that have no label."""
    for rule in rules:
        _check_applies(rule, state)
        if scored and rule.kind == "drift" and rule.min_positives:
            raise InputError(
                f"The rule {rule.title!r} cannot count positives, since some rows have no label. "
                "Use min_rows."
            )
    scopes = {rule.per_segment for rule in rules}
    views = {s: state.segmented() if s else state.pooled() for s in scopes}
    request, outcomes = state.request, []
    keys = (*request.by, *(key.name for key in request.slice_keys.values()))
    for rule in rules:
        view = scored.segmented() if scored and rule.kind == "drift" else views[rule.per_segment]
        outcome = _judge(view, rule, saved)
        outcomes.append(outcome._replace(pooled_over=() if rule.per_segment else keys))
    return Verdict(outcomes, state.findings.rows, state.findings.dropped)


def _check_applies(rule: Rule, state: State) -> None:
    if rule.per_segment and not state.key_names:
        raise InputError(
            f"The rule {rule.title!r} is about segments, but no `by` keys or slices are given."
        )
    for key in rule.where:
        if key not in state.key_names:
            raise unknown("key in where:", key, state.key_names)
    if rule.min_positives:
        state.require_labels("min_positives")
    models = [*map(str, state.models)]
    for name in (rule.model, rule.baseline):
        if name is not None and str(name) not in models:
            raise unknown("model", name, models)


def _judge(state: State, rule: Rule, saved: Saved | None) -> Outcome:
    model = state.request.model_column
    try:
        cases = Cases(state, rule, saved).judged()
    except NotSavedError as error:
        return Outcome(rule, pl.DataFrame(schema={"status": pl.String}), 0, str(error))
    large = (pl.col("rows") >= rule.min_rows) & (pl.col("positives") >= rule.min_positives)
    cases = cases.with_columns(large=large.fill_null(True))
    picks = {key: rule.where[key] for key in state.key_names if key in rule.where}
    for key, wanted in [*([] if rule.model is None else [(model, rule.model)]), *picks.items()]:
        column = cases["case"].struct.field(key)
        chosen = pl.repeat(False, cases.height, eager=True)
        for value in listed(wanted):
            named = key_values.matching(column, value, state.request.untyped and key in picks)
            if key in picks and not (named & cases["large"]).any():
                problem = f"no segment that is large enough has {key} = {value!r}"
                return Outcome(rule, _results(cases.clear(), model), 0, problem)
            chosen |= named
        cases = cases.filter(chosen)
    results = _results(cases.filter("large"), model)
    lacking = "no segment matches it and is large enough" if results.is_empty() else None
    return Outcome(rule, results, cases.height - results.height, lacking)


def _results(cases: pl.DataFrame, model: str) -> pl.DataFrame:
    keys = cases["case"].struct.unnest()
    segment = keys.drop(model).to_struct() if keys.width > 1 else pl.lit(None)
    status = pl.col("passed").replace_strict({True: "passed", False: "failed"}, default="undefined")
    return cases.select(
        segment.alias("segment"),
        keys[model].cast(pl.String).alias("model"),
        "n",
        *(name for name in ("value", "lower", "upper", "saved") if name in cases.columns),
        status.alias("status"),
        *(["reason"] if cases["reason"].count() else []),
    )
