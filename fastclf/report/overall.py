"""The sections on how well each model does on all rows, and which does best."""

from collections.abc import Iterator, Sequence

from fastclf.measures import Measure
from fastclf.plot import words
from fastclf.report import parts
from fastclf.report.parts import Cell, Finding, Row, Section, Table, listing, number
from fastclf.report.subject import Subject, verdict
from fastclf.results import uncertainty

LISTED = 40  # models in the headline


def headline(subject: Subject) -> Iterator[Section]:
    if not subject.measures:
        return
    state, measures, found = subject.pooled, subject.measures, subject.headline
    models = [state.models[m] for m in subject.foremost(LISTED)]
    rows = [
        [subject.label(model), *(parts.estimate(found[model, m.name]) for m in measures)]
        for model in models
    ]
    columns = [subject.noun, *(words.metric(m.name) for m in measures)]
    section = Section("headline", "Headline metrics", tables=[Table(columns, rows, tiles=True)])
    section.lead = f"On {subject.pooling}{', weighted' * subject.weighted}, with 95% intervals."
    if subject.request.classes:
        section.lead += " Each class is set against all the others."
    if selection := subject.selection(LISTED):
        section.notes.append(f"These are {selection}.")
    reasons = (uncertainty.why_no_intervals(state, m) for m in measures)
    section.notes += dict.fromkeys(filter(None, reasons))
    section.findings = [
        *_one_sided(subject),
        *_standing(subject, [found[model, subject.lead.name] for model in state.models]),
        *_backwards(subject),
    ]
    yield section


def _one_sided(subject: Subject) -> Iterator[Finding]:
    why = "Ranking needs rows of both kinds, so most metrics are undefined."
    for kind, sizes in (("positive", subject.positives), ("negative", subject.negatives)):
        if not sizes.any():
            yield Finding("bad", f"No row is {kind}.", f"{why} Check the label and the filter.")
        elif lacking := [
            m for m, size in zip(subject.state.models, sizes, strict=True) if not size
        ]:
            yield Finding(
                "bad", f"No row is {kind} for {listing([*map(subject.name, lacking)])}.", why
            )


def _standing(subject: Subject, rows: Sequence[Row]) -> Iterator[Finding]:
    """The lead metric of a lone model, or of the two ends of the field."""
    defined = [row for row in rows if row["estimate"] is not None]
    defined.sort(key=lambda row: -subject.lead.metric.merit(row["estimate"]))
    if not defined or (len(rows) == 2 and not uncertainty.why_no_pairing(subject.pooled)):
        return  # the comparison gives both values
    metric, best, worst = words.metric(subject.lead.name), defined[0], defined[-1]
    if best is worst:
        claim = (
            f"The {metric}{subject.whose(subject.model_of(best))} is {number(best['estimate'])}."
        )
        detail = "" if best["lower"] is None else f"Its 95% interval is {parts.interval(best)}."
        yield Finding("plain", claim, detail)
    else:
        ends = [
            f"{number(r['estimate'])} for {subject.name(subject.model_of(r))}"
            for r in (best, worst)
        ]
        yield Finding("plain", f"{words.heading(metric)} runs from {ends[0]} to {ends[1]}.")


def _backwards(subject: Subject) -> Iterator[Finding]:
    if models := subject.backwards:
        aucs = [number(subject.headline[model, "roc_auc"]["estimate"]) for model in models]
        yield Finding(
            "bad",
            f"The scores{subject.whose(*models)} rank backwards.",
            f"An AUC of {listing(aucs)} is worse than the 0.5 of a coin toss. "
            "Check which label is positive, and which end of the score.",
        )


def comparison(subject: Subject) -> Iterator[Section]:
    state, baseline = subject.pooled, subject.name(subject.baseline)
    if len(state.models) == 1 or subject.request.classes or not subject.ranked:
        return
    section = Section("comparison", "Model comparison")
    measures = {m.name: m for m in subject.measures if not uncertainty.why_no_intervals(state, m)}
    reason = uncertainty.why_no_pairing(state) or uncertainty.why_no_intervals(state, subject.lead)
    if reason:
        section.notes.append(reason)
        yield section
        return
    ask = uncertainty.Ask([*measures.values()])
    found = subject.by_model(uncertainty.compare(state, ask, subject.baseline))
    section.lead = (
        f"Paired on {subject.pooling}, with 95% intervals. A result is unclear unless its p-value, "
        "adjusted by Holm's method for all the comparisons, is under 0.05."
    )
    for model in (model for model in subject.shown.models if model in found):
        rows: list[list[Cell | str]] = [
            [
                words.heading(words.metric(row["metric"])),
                _result(subject, row, measures[row["metric"]]),
                parts.difference(row),
                Cell(
                    parts.p_value(row["p_adjusted"]),
                    hint=f"unadjusted: {parts.p_value(row['p_value'])}",
                ),
            ]
            for row in found[model]
        ]
        columns = ["metric", "result", "difference", "adjusted p"]
        section.tables.append(Table(columns, rows, f"{subject.name(model)} minus {baseline}"))
    section.findings += _winner(subject, found, measures)
    yield section


def _result(subject: Subject, row: Row, measure: Measure) -> Cell:
    """KS is blind to direction, so it can favour a score that ranks backwards. That is no win."""
    result = verdict(row, measure)
    ahead = row["model"] if result.tone == "good" else subject.baseline
    if result.tone != "plain" and ahead in subject.backwards:
        side = "higher" if row["difference"] > 0 else "lower"
        return Cell(side, f"but {subject.name(ahead)} ranks backwards")
    return result


def _winner(
    subject: Subject, found: dict[str, list[Row]], measures: dict[str, Measure]
) -> Iterator[Finding]:
    """The strongest challenger by the lead metric, which is each model's first row."""
    rivals = [model for model, rows in found.items() if rows[0]["difference"] is not None]
    if not rivals:
        return
    values = {m: subject.headline[m, subject.lead.name]["estimate"] for m in subject.state.models}
    best = max(
        rivals, key=lambda m: (m not in subject.backwards, subject.lead.metric.merit(values[m]))
    )
    lead, *others = found[best]
    name, baseline = subject.name(best), subject.name(subject.baseline)
    result, metric = _result(subject, lead, subject.lead), words.metric(subject.lead.name)
    if len(rivals) > 1:
        name += f", the best of {len(rivals)} challengers,"
    claim = f"{name} is {result.text} than {baseline} on {metric}."
    if result.small:
        claim = f"{claim[:-1]}, {result.small}."
    if result.text == "unclear":
        claim = f"It is unclear whether {name} or {baseline} has the better {metric}."
    detail = f"{number(values[best])} against {number(values[subject.baseline])}"
    if lead["lower"] is None:
        detail += ", a difference that cannot be tested."
    else:
        detail += (
            f": a difference of {parts.signed(lead['difference'])} (95% interval: "
            f"{parts.interval(lead)}; adjusted p: {parts.p_value(lead['p_adjusted'])})."
        )
    alike: dict[str, list[str]] = {}
    for row in others:
        said = _result(subject, row, measures[row["metric"]]).text
        alike.setdefault(said, []).append(words.metric(row["metric"]))
    for said, metrics in alike.items():
        detail += f" {words.heading(said)} on {listing(metrics, 6)}."
    yield Finding(result.tone, claim, detail)
