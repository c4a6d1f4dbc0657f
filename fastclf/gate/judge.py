"""Apply rules to an evaluation."""

import math
from collections.abc import Sequence

import polars as pl

from fastclf.errors import InputError, unknown
from fastclf.gate import rules as reading
from fastclf.gate.rules import Rule
from fastclf.gate.verdict import Outcome, Verdict
from fastclf.inputs import key_values
from fastclf.measures import resolve
from fastclf.results import uncertainty
from fastclf.results.metrics import metrics
from fastclf.results.state import State


def check(state: State, rules: reading.Source) -> Verdict:
    parsed, data = reading.read(rules)
    request = state.request
    for key in data.keys() - {"encoding", "sheet", "missing"}:
        actual = getattr(request, "scores" if key == "score" else key)
        if _spelt(data[key]) != _spelt(actual):
            raise InputError(
                f"The rules are for {key} = {data[key]!r}, but the evaluation has {actual!r}."
            )
    return judge(state, parsed)


def _spelt(value: object) -> set[str]:
    return set(map(str, value if isinstance(value, list | tuple) else [value]))


def judge(state: State, parsed: Sequence[Rule]) -> Verdict:
    for rule in parsed:
        _check_applies(rule, state)
    scopes = {rule.per_segment for rule in parsed}
    views = {s: state.segmented() if s else state.pooled() for s in scopes}
    return Verdict([_judge(views[rule.per_segment], rule) for rule in parsed])


def _check_applies(rule: Rule, state: State) -> None:
    request = state.request
    if rule.per_segment and not request.by:
        raise InputError(f"The rule {rule.title!r} is about segments, but no `by` keys are given.")
    for key in rule.where:
        if key not in request.by:
            raise unknown("key in where:", key, request.by)
    for name in (rule.model, rule.baseline):
        if name is not None and name not in state.models:
            raise unknown("model", name, map(str, state.models))
    if rule.baseline is not None and (reason := uncertainty.why_no_pairing(state)):
        raise InputError(f"The rule {rule.title!r} cannot be judged. {reason}")


def _results(state: State, rule: Rule) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The `metrics` row of each segment and model that a rule can be about, and its result."""
    request = state.request
    table, model = metrics(state, [rule.metric]), request.model_column
    if rule.baseline is None:
        low = -math.inf if rule.min is None else rule.min
        high = math.inf if rule.max is None else rule.max
        found = table[rule.metric].to_frame("value")
        passed = pl.col("value").is_between(low, high)
    else:
        table = table.filter(table[model] != rule.baseline)
        ask = uncertainty.Ask(state.measures([rule.metric]), rule.level, cluster=rule.cluster)
        paired = uncertainty.compare(state, ask, rule.baseline, "holm")
        found = paired.select(value="difference", lower="lower", upper="upper")
        rising = resolve(rule.metric).metric.higher_is_better
        passed = (pl.col("lower") if rising else -pl.col("upper")) >= -rule.margin
    keys = [table[key] for key in request.by if key != model]
    status = pl.when(passed).then(pl.lit("passed")).when(~passed).then(pl.lit("failed"))
    return table, found.select(
        (pl.struct(keys) if keys else pl.lit(None)).alias("segment"),
        table[model].cast(pl.String).alias("model"),
        table["n"],
        pl.all(),
        status=status.otherwise(pl.lit("undefined")),
    )


def _judge(state: State, rule: Rule) -> Outcome:
    table, results = _results(state, rule)
    large = (table["n"] >= rule.min_rows) & (table["positives"] >= rule.min_positives)
    chosen = pl.repeat(True, table.height, eager=True)
    if rule.model is not None:
        chosen &= table[state.request.model_column] == rule.model
    for key, wanted in rule.where.items():
        candidates, chosen = chosen, chosen & False
        for value in wanted if isinstance(wanted, list) else [wanted]:
            named = key_values.matching(table[key], value) & candidates
            if not (named & large).any():
                problem = f"no segment that is large enough has {key} = {value!r}"
                return Outcome(rule, results.clear(), 0, problem)
            chosen |= named
    results, skipped = results.filter(chosen & large), int((chosen & ~large).sum())
    if results.is_empty():
        return Outcome(rule, results, skipped, "no segment matches it and is large enough")
    return Outcome(rule, results, skipped, None)
