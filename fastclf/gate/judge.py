"""Apply rules to an evaluation."""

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


def _judge(evaluation: Evaluation, rule: Rule) -> Outcome:
    layout = evaluation._layout
    keys, model = layout.request.by, layout.request.model_column
    table = evaluation.metrics(rule.metric)
    if rule.baseline is None:
        value = table[rule.metric]
        low, high = (
            x if x is not None else s * float("inf") for x, s in ((rule.min, -1), (rule.max, 1))
        )
        passed, bounds = value.is_between(low, high), {}
    else:
        table = table.filter(table[model] != rule.baseline)
        paired = evaluation.compare(
            rule.metric, baseline=rule.baseline, level=rule.level, cluster=rule.cluster
        )
        value, bounds = paired["difference"], {end: paired[end] for end in ("lower", "upper")}
        gain = paired["lower"] if resolve(rule.metric).metric.higher_is_better else -paired["upper"]
        passed = gain >= -rule.margin

    large = (table["n"] >= rule.min_rows) & (table["positives"] >= rule.min_positives)
    chosen = pl.repeat(True, table.height, eager=True)
    if rule.model is not None:
        chosen &= table[model] == rule.model
    for key, wanted in rule.where.items():
        options = wanted if isinstance(wanted, list) else [wanted]
        masks = [segments.matching(table[key], option) & chosen for option in options]
        if absent := [
            o for o, mask in zip(options, masks, strict=True) if not (mask & large).any()
        ]:
            return Outcome(
                rule,
                pl.DataFrame(),
                0,
                f"no segment that is large enough has {key} = {absent[0]!r}",
            )
        chosen = pl.select(pl.any_horizontal(masks) if masks else chosen & False).to_series()
    status = pl.when(passed).then(pl.lit("passed")).when(~passed).then(pl.lit("failed"))
    results = (
        pl.select(
            segment=pl.struct(table[key] for key in keys if key != model)
            if set(keys) - {model}
            else None,
            model=table[model].cast(pl.String),
            n=table["n"],
            value=value,
        )
        .with_columns(**bounds, status=status.otherwise(pl.lit("undefined")))
        .filter(chosen & large)
    )
    problem = None if results.height else "no segment matches it and is large enough"
    return Outcome(rule, results, int((chosen & ~large).sum()), problem)
