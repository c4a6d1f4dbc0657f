"""One function for each command."""

import re
import warnings
from pathlib import Path
from typing import Any

import click

from fastclf.cli import options
from fastclf.errors import InputError, MissingExtraError
from fastclf.version import __version__

_KEYWORDS = "pos_label|missing|sheet|encoding|memory_limit|max_points|weight|method|at"


class _Refusal(click.ClickException):
    exit_code = 2


def _in_flags(message: str) -> str:
    """The library's messages name Python keywords. Here the reader needs the options."""
    return re.sub(
        rf"(?<!['\w])({_KEYWORDS})=( ?)|(?<!['\w])(pos_label|memory_limit|max_points)\b",
        lambda found: f"--{(found[1] or found[3]).replace('_', '-')}{' ' * bool(found[1])}",
        message.replace("classes= ", "--class "),
    )


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: click.echo(
                f"Warning: {message}", err=True
            )
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except (InputError, MissingExtraError, OSError) as error:
                if "Broken pipe" in str(error):  # as Polars reports it
                    ctx.exit(141)
                raise _Refusal(_in_flags(str(error))) from error
            except KeyboardInterrupt:
                ctx.exit(130)  # not 1, which says that a rule failed


@click.group(
    cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__)
def main() -> None:
    """Evaluate classifiers exactly, from a file of labels and scores.

    FILE is Parquet, CSV, TSV, Arrow IPC, JSON Lines or xlsx; a quoted glob; a folder; or - for
    standard input. Exit codes: 0 success, 1 a failed rule, 2 bad input.
    """


def _resampling(metrics: tuple[str, ...], how: dict[str, Any]) -> str | None:
    from fastclf.inference.study import Options
    from fastclf.measures import resolve
    from fastclf.results.state import DEFAULT_METRICS

    asked = Options(
        how["level"], how["method"], how["resamples"], how["seed"], bool(how["cluster"])
    )
    names = (n for n in metrics or DEFAULT_METRICS if asked.method_for(resolve(n)) == "bootstrap")
    return next((f"the bootstrap for {name!r}" for name in names), None)


def _include(baseline: str | None, data: dict[str, Any]) -> str | None:
    """The baseline as `--score` spells it. If it is not among them, it is added."""
    from fastclf.inputs.files.header import fold

    if baseline is None or baseline in data["score"]:
        return baseline
    if alike := [score for score in data["score"] if fold(score) == fold(baseline)]:
        return str(alike[0])
    data["score"] = (baseline, *data["score"])
    return baseline


def _show(frame: Any, form: str, output: Path | None) -> None:
    from fastclf.cli.output import write_frame

    write_frame(frame, form, output)


@main.command()
@options.data
@options.overall
@options.metrics
@click.option("--intervals", is_flag=True, help="Give each metric a confidence interval.")
@options.inference
@options.output
def evaluate(
    metrics: tuple[str, ...], intervals: bool, form: str, output: Path | None, **data: Any
) -> None:
    """Metrics for each model and segment."""
    how, context = options.take(data, options.INFERENCE), click.get_current_context()
    for name in how if not intervals else ():
        if context.get_parameter_source(name) is not click.core.ParameterSource.DEFAULT:
            raise click.UsageError(f"--{name} only applies with --intervals.")
    use = _resampling(metrics, how) if intervals else None
    ev = options.load(data, [output], metrics, needs_all_rows=use)
    _show(ev.intervals(*metrics, **how) if intervals else ev.metrics(*metrics), form, output)


@main.command()
@options.data
@options.overall
@click.option(
    "--bins", default="10", show_default=True, help="How many; or fractions, e.g. 0.01,0.05,0.1."
)
@click.option(
    "--ties",
    type=click.Choice(["split", "keep"]),
    default="split",
    help="Share a tie between bins, or keep it in one.",
)
@options.output
def lift(bins: str, ties: str, form: str, output: Path | None, **data: Any) -> None:
    """The decile table: response, lift and capture by bin."""
    cuts: Any = int(bins) if bins.isdecimal() else bins.split(",")
    _show(options.load(data, [output]).lift(cuts, ties), form, output)


@main.command()
@options.data
@options.overall
@click.option(
    "--objective", metavar="METRIC", help="The confusion metric to optimise.  [default: f1]"
)
@click.option("--payoff", metavar="CELLS", help="Maximise a total instead, e.g. tp=100,fp=-5.")
@click.option(
    "--at", multiple=True, metavar="POINT", help="Show this point instead, e.g. 0.5 or fpr=0.01."
)
@click.option(
    "--metric", "-m", "metrics", multiple=True, help="With --at, a confusion metric to add."
)
@options.output
def threshold(
    objective: str | None,
    payoff: str | None,
    at: tuple[str, ...],
    metrics: tuple[str, ...],
    form: str,
    output: Path | None,
    **data: Any,
) -> None:
    """The best cut-off, or the confusion matrix at given points."""
    from fastclf.measures.best import Payoff

    if sum(map(bool, (objective, payoff, at))) > 1 or (metrics and not at):
        raise click.UsageError("Pass one of --objective, --payoff and --at. --metric needs --at.")
    goal: str | Payoff = objective or "f1"
    if payoff:
        try:
            cells = (cell.split("=") for cell in payoff.split(","))
            goal = Payoff(**{name.strip(): float(worth) for name, worth in cells})
        except (TypeError, ValueError) as error:
            raise click.UsageError("Write --payoff as in tp=100,fp=-5,fn=0,tn=0.") from error
    ev = options.load(data, [output])
    _show(ev.confusion(at, metrics) if at else ev.best_threshold(goal), form, output)


@main.command()
@options.data
@options.overall
@click.option(
    "--kind",
    type=click.Choice(["roc", "pr", "gains", "confusion", "counts", "calibration"]),
    default="roc",
)
@click.option(
    "--max-points", type=int, help="Thin each roc, pr or gains curve to this many points."
)
@options.output
def curve(kind: str, max_points: int | None, form: str, output: Path | None, **data: Any) -> None:
    """The points of a curve, by default ROC."""
    thin = {} if max_points is None else {"max_points": max_points}
    if thin and kind not in ("roc", "pr", "gains"):
        raise click.UsageError(f"--max-points does not apply to {kind}.")
    _show(getattr(options.load(data, [output]), kind)(**thin), form, output)


@main.command()
@options.data
@options.overall
@options.metrics
@click.option(
    "--baseline", metavar="COLUMN", help="The score to compare with.  [default: the first]"
)
@click.option(
    "--adjust", type=click.Choice(["holm", "bh"]), default="holm", help="How to correct p-values."
)
@options.inference
@options.output
def compare(
    metrics: tuple[str, ...],
    baseline: str | None,
    form: str,
    output: Path | None,
    **data: Any,
) -> None:
    """Paired tests of each model against a baseline."""
    how = options.take(data, [*options.INFERENCE, "adjust"])
    baseline = _include(baseline, data)
    ev = options.load(data, [output], metrics, needs_all_rows="pairing models")
    _show(ev.compare(*metrics, baseline=baseline or data["score"][0], **how), form, output)


@main.command()
@options.data
@options.metrics
@click.option(
    "--baseline", metavar="COLUMN", help="The score to compare with.  [default: the first]"
)
@click.option("--title", help="The page's heading.")
@click.option("--output", "-o", type=options.OUT, default="report.html", show_default=True)
def report(
    metrics: tuple[str, ...], baseline: str | None, title: str | None, output: Path, **data: Any
) -> None:
    """One self-contained HTML page of metrics and charts."""
    import fastclf.report  # noqa: F401  (a missing extra is reported before the file is read)

    baseline = _include(baseline, data)
    ev = options.load(
        data, [output], metrics, {"overall": bool(data["by"]) and "model" not in data["by"]}
    )
    ev.report(output, metrics=metrics, baseline=baseline, title=title)
    click.echo(f"Wrote {output}", err=True)


@main.command()
@options.data
@click.option(
    "--rules", required=True, type=click.Path(dir_okay=False, path_type=Path), help="A TOML file."
)
@options.formats("table", "json", "markdown", "junit")
@click.option("--json", type=options.OUT, help="Also write JSON here.")
@click.option("--markdown", type=options.OUT, help="Also write Markdown here.")
@click.option("--junit", type=options.OUT, help="Also write JUnit XML here.")
def check(rules: Path, form: str, output: Path | None, **data: Any) -> None:
    """Judge the file by rules. Exit 0 if all pass, and 1 if any fails."""
    from fastclf.cli.output import write_text
    from fastclf.gate.judge import judge, saved_for
    from fastclf.gate.rules import read

    also, (parsed, defaults) = options.take(data, ["json", "markdown", "junit"]), read(rules)
    defaults["overall"] = not all(rule.per_segment for rule in parsed)
    use = "pairing models" if any(rule.baseline for rule in parsed) else None
    ev = options.load(
        data, [output, *also.values()], defaults=defaults, also_read=[rules], needs_all_rows=use
    )
    verdict = judge(ev.state, parsed, saved_for(parsed, None))
    if output:
        click.echo(verdict, err=True)
    for kind, path in [(form, output), *(pair for pair in also.items() if pair[1])]:
        write_text(f"{verdict}\n" if kind == "table" else getattr(verdict, f"to_{kind}")(), path)
    click.get_current_context().exit(0 if verdict else 1)


@main.command("metrics")
@options.output
def list_metrics(form: str, output: Path | None) -> None:
    """List the metrics, and how to spell them."""
    import polars as pl

    from fastclf.measures import METRICS
    from fastclf.measures.names import spellings

    rows = [
        (
            spellings(m, ["POINT"])[0],
            m.family,
            "higher" if m.higher_is_better else "lower",
            " ".join(m.aliases),
            m.summary,
        )
        for m in dict.fromkeys(METRICS.values())
    ]
    _show(
        pl.DataFrame(rows, ["metric", "family", "better", "aliases", "meaning"], orient="row"),
        form,
        output,
    )
    click.echo(
        "A POINT is a threshold (0.5), top=0.1, k=100, fpr=0.01, recall=0.9 or precision=0.8.",
        err=True,
    )
