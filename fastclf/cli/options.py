"""The options that commands share, and the evaluation that they describe."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fastclf.errors import InputError

if TYPE_CHECKING:
    from fastclf.evaluation import Evaluation

Decorator = Callable[[Any], Any]

OUT = click.Path(dir_okay=False, path_type=Path)
_BY_SUFFIX = {".txt": "table", ".csv": "csv", ".tsv": "tsv", ".json": "json", ".md": "markdown"}
_BY_SUFFIX |= {".parquet": "parquet", ".xml": "junit"}


def _all(*decorators: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _column(*names: str, help: str, multiple: bool = False) -> Decorator:
    return click.option(*names, metavar="COLUMN", multiple=multiple, help=help)


data = _all(
    click.argument("file"),
    _column("--label", help="The true labels.  [required]"),
    _column("--score", multiple=True, help="A model's scores; repeat for more.  [required]"),
    _column("--by", multiple=True, help="A segment key; repeat for more."),
    _column("--weight", help="Sampling weights."),
    click.option(
        "--pos-label", help="The positive label, unless labels are 0/1, true/false or yes/no."
    ),
    click.option(
        "--class", "classes", multiple=True, help="For one-vs-rest, each --score's label."
    ),
    click.option(
        "--higher-is-positive/--lower-is-positive",
        default=None,
        help="Which end of the scores is positive.  [default: higher]",
    ),
    click.option(
        "--missing",
        type=click.Choice(["raise", "drop"]),
        help="Rows with a null or NaN.  [default: raise]",
    ),
    click.option("--encoding", help="A text file's encoding.  [default: utf-8]"),
    click.option("--sheet", help="A workbook's sheet."),
    click.option(
        "--memory-limit", metavar="SIZE", help="Work through the disk above this, e.g. 1GB."
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler."),
)
overall = click.option("--overall", is_flag=True, help="Add rows for all segments pooled.")
metrics = click.option(
    "--metric",
    "-m",
    "metrics",
    multiple=True,
    help="A metric, e.g. ks or recall@fpr=0.01; repeat for more.",
)


def formats(*choices: str) -> Decorator:
    """`--format` and `--output`. The command gets the format settled, before any work is done."""

    def settle(command: Any) -> Any:
        @functools.wraps(command)
        def settled(form: str | None, output: Path | None, **rest: Any) -> None:
            output = None if output == Path("-") else output
            form = form or (_BY_SUFFIX.get(output.suffix.lower()) if output else "table")
            if form not in choices:
                known = ", ".join(suffix for suffix, kind in _BY_SUFFIX.items() if kind in choices)
                raise click.UsageError(f"Pass --format, or an --output that ends in {known}.")
            command(form=form, output=output, **rest)

        return settled

    return _all(
        click.option(
            "--format",
            "form",
            type=click.Choice(choices),
            help="[default: by the extension of --output, or table]",
        ),
        click.option("--output", "-o", type=OUT, help="Write to this file."),
        settle,
    )


output = formats("table", "csv", "tsv", "json", "markdown", "parquet")
inference = _all(
    click.option("--level", default=0.95, show_default=True, help="The confidence level."),
    click.option(
        "--method", type=click.Choice(["auto", "delong", "delta", "bootstrap"]), default="auto"
    ),
    click.option("--resamples", default=1000, show_default=True),
    click.option("--seed", default=0, show_default=True),
    _column("--cluster", help="Resample whole groups of rows, such as users."),
)
INFERENCE = ("level", "method", "resamples", "seed", "cluster")


def take(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names}


def load(
    options: dict[str, Any],
    outputs: Iterable[Path | None] = (),
    metrics: Iterable[str] = (),
    defaults: dict[str, Any] | None = None,
    also_read: Iterable[Path] = (),
    needs_all_rows: str | None = None,
) -> "Evaluation":
    """Evaluate the file, once all that can be checked without reading it has been."""
    from fastclf.api import evaluate
    from fastclf.backends.abilities import Ability
    from fastclf.inputs.files.paths import expand
    from fastclf.measures import resolve
    from fastclf.output import atomic

    given = {name: value for name, value in options.items() if value not in (None, ())}
    settings = (defaults or {}) | given
    for name in ("label", "score"):
        if name not in settings:
            raise click.UsageError(f"Missing option '--{name}'.")
    for metric in metrics:
        resolve(metric)
    file = settings.pop("file")
    inputs = [*also_read, *([Path("/dev/stdin")] if file == "-" else expand(file))]
    targets = [path for path in outputs if path]
    for path in targets:
        atomic.check_target(path, inputs)
    if len({path.resolve() for path in targets}) < len(targets):
        raise InputError("Two outputs have the same path. Give each its own.")
    needs = {Ability.RESAMPLE: needs_all_rows} if needs_all_rows else {}
    return evaluate(file, **settings, needs=needs)
