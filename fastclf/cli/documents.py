"""Commands that give a document rather than a table: the report and the gate's verdict."""

from pathlib import Path
from typing import Any

import click

from fastclf.cli import options
from fastclf.cli.loading import arguments, given, load_over, overridden, resampling, with_baseline
from fastclf.cli.program import main

_BESIDE_SCORES = ("label", "pos_label", "amount", "group")  # which drift does not need


@main.command()
@options.data
@options.metrics
@options.baseline
@options.reference(required=False)
@click.option("--title", help="The page's heading.")
@click.option("--output", "-o", type=options.OUT, default="report.html", show_default=True)
def report(
    metrics: tuple[str, ...], baseline: str | None, title: str | None, output: Path, **data: Any
) -> None:
    """One self-contained HTML page of findings, metrics and charts."""
    from fastclf.report import check_path

    check_path(output)
    baseline = with_baseline(data, baseline)
    ev, against = load_over(data, metrics=metrics, labelled=False)
    ev.report(output, metrics=metrics, baseline=baseline, title=title, **against)
    click.echo(f"Wrote {output}", err=True)


@main.command()
@options.data
@options.flag("--overall", help="Let rules pool the segments of a key named model.")
@click.option("--rules", required=True, type=options.IN, help="A TOML file.")
@click.option("--against", type=options.IN, help="A table saved by evaluate, for max_drop.")
@options.formats("table", "json", "markdown", "junit")
@click.option("--json", type=options.OUT, help="Also write JSON here.")
@click.option("--markdown", type=options.OUT, help="Also write Markdown here.")
@click.option("--junit", type=options.OUT, help="Also write JUnit XML here.")
def check(rules: Path, against: Path | None, form: str, output: Path, **data: Any) -> None:
    """Judge the file by rules. Exit 0 if all pass, and 1 if any fails."""
    from fastclf.api import evaluate
    from fastclf.cli.output import write_text
    from fastclf.gate.judge import judge, saved_for
    from fastclf.gate.rules import read

    also, (parsed, defaults) = given(options.take(data, ["json", "markdown", "junit"])), read(rules)
    saved = saved_for(parsed, against)
    tested = [rule.metric for rule in parsed if rule.kind in ("baseline", "contrast")]
    drifts = [rule.kind == "drift" for rule in parsed]
    settings = arguments(overridden(defaults, given(data)), labelled=not all(drifts))
    unlabelled = {name: value for name, value in settings.items() if name not in _BESIDE_SCORES}
    if all(drifts) and not any(rule.min_positives for rule in parsed) and "classes" not in settings:
        settings = unlabelled
    state = evaluate(**settings, _needs=resampling(tested) if tested else {}).state
    # As when the newest month has no labels yet.
    lacks_rows = any(drifts) and state.findings.scored and settings != unlabelled
    scored = evaluate(**unlabelled).state if lacks_rows else None
    verdict = judge(state, parsed, saved, scored)
    for kind, path in [*also.items(), (form, output)]:
        write_text(f"{verdict}\n" if kind == "table" else getattr(verdict, f"to_{kind}")(), path)
    if output != options.STDOUT:
        click.echo(verdict, err=True)
    click.get_current_context().exit(0 if verdict else 1)
