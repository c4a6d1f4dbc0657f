"""Apply rules to an evaluation."""

import math
from collections.abc import Sequence

import polars as pl

from fastclf import uncertainty
from fastclf.errors import InputError, unknown
from fastclf.evaluation import Evaluation
from fastclf.gate import rules as reading
from fastclf.gate.rules import Rule
from fastclf.gate.verdict import Outcome, Verdict
from fastclf.inputs import segments
from fastclf.layout import Layout
from fastclf.measures import resolve


def check(evaluation: Evaluation, rules: reading.Source) -> Verdict:
    """Judge an evaluation by rules: a TOML file, or its `[[rule]]` tables as dictionaries.

    A rule fails where its metric is undefined, and if it matches no segment.

    >>> import fastclf as fc
    >>> ev = fc.evaluate_arrays([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    >>> fc.check(ev, [{"metric": "roc_auc", "min": 0.7}]).assert_passed()
    """
    if not isinstance(evaluation, Evaluation):
        raise InputError("check takes an Evaluation. Make one with fastclf.evaluate.")
    parsed, data = reading.read(rules)
    request = evaluation._layout.request
    for key in data.keys() - {"encoding", "sheet", "missing"}:
        actual = getattr(request, "scores" if key == "score" else key)
        if _spelt(data[key]) != _spelt(actual):
            raise InputError(
                f"The rules are for {key} = {data[key]!r}, but the evaluation has {actual!r}."
            )
    return judge(evaluation, parsed)


def _spelt(value: object) -> set[str]:
    return set(map(str, value if isinstance(value, list | tuple) else [value]))


def judge(evaluation: Evaluation, parsed: Sequence[Rule]) -> Verdict:
    layout = evaluation._layout
    for rule in parsed:
        _check_applies(rule, layout)
    scopes = {rule.per_segment for rule in parsed}
    views = {s: evaluation._view(layout.segmented() if s else layout.pooled()) for s in scopes}
    return Verdict([_judge(views[rule.per_segment], rule) for rule in parsed])


def _check_applies(rule: Rule, layout: Layout) -> None:
    request = layout.request
    if rule.per_segment and not request.by:
        raise InputError(f"The rule {rule.title!r} is about segments, but no `by` keys are given.")
    for key in rule.where:
        if key not in request.by:
            raise unknown("key in where:", key, request.by)
    for name in (rule.model, rule.baseline):
        if name is not None and name not in layout.models:
            raise unknown("model", name, map(str, layout.models))
    if rule.baseline is not None and (reason := uncertainty.why_no_pairing(layout)):
        raise InputError(f"The rule {rule.title!r} cannot be judged. {reason}")


def _results(evaluation: Evaluation, rule: Rule) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The `metrics` row of each segment and model that a rule can be about, and its result."""
    request = evaluation._layout.request
    table, model = evaluation.metrics(rule.metric), request.model_column
    if rule.baseline is None:
        low = -math.inf if rule.min is None else rule.min
        high = math.inf if rule.max is None else rule.max
        found = table[rule.metric].to_frame("value")
        passed = pl.col("value").is_between(low, high)
    else:
        table = table.filter(table[model] != rule.baseline)
        paired = evaluation.compare(
            rule.metric, baseline=rule.baseline, level=rule.level, cluster=rule.cluster
        )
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


def _judge(evaluation: Evaluation, rule: Rule) -> Outcome:
    table, results = _results(evaluation, rule)
    large = (table["n"] >= rule.min_rows) & (table["positives"] >= rule.min_positives)
    chosen = pl.repeat(True, table.height, eager=True)
    if rule.model is not None:
        chosen &= table[evaluation._layout.request.model_column] == rule.model
    for key, wanted in rule.where.items():
        candidates, chosen = chosen, chosen & False
        for value in wanted if isinstance(wanted, list) else [wanted]:
            named = segments.matching(table[key], value) & candidates
            if not (named & large).any():
                problem = f"no segment that is large enough has {key} = {value!r}"
                return Outcome(rule, results.clear(), 0, problem)
            chosen |= named
    results, skipped = results.filter(chosen & large), int((chosen & ~large).sum())
    if results.is_empty():
        return Outcome(rule, results, skipped, "no segment matches it and is large enough")
    return Outcome(rule, results, skipped, None)
