"""Time every method and metric through every interface, and list the dearest first.

    python -m benchmarks.sweep [ROWS ...] > sweep.csv

A cost is in sorts: the time over that of `evaluate` alone on the same data. The worst go to stderr.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import polars as pl
from click.testing import CliRunner

import fastclf as fc
from benchmarks import workloads
from benchmarks.timing import race
from fastclf import metrics
from fastclf.cli import main
from fastclf.measures import METRICS
from fastclf.measures.names import spellings

POINTS = ("0.5", "top=0.1", "k=100", "fpr=0.01", "recall=0.9", "precision=0.5")
NAMES = [
    n
    for m in dict.fromkeys(METRICS.values())
    for n in spellings(m, POINTS if m.name == "recall" else POINTS[:1])
]
METHODS = {
    **{name: (lambda ev, name=name: ev.metrics(name)) for name in NAMES},
    **{
        name: (lambda ev, name=name: getattr(ev, name)())
        for name in (
            "metrics",
            "confusion",
            "roc",
            "pr",
            "gains",
            "lift",
            "calibration",
            "counts",
            "average",
        )
    },
    "roc(200)": lambda ev: ev.roc(200),
    "lift(keep)": lambda ev: ev.lift(ties="keep"),
    "best f1": lambda ev: ev.best_threshold("f1"),
    "best mcc": lambda ev: ev.best_threshold("mcc"),
    "best payoff": lambda ev: ev.best_threshold(fc.Payoff(5, -1)),
    "stability": lambda ev: ev.stability("g", 0),
    "delong": lambda ev: ev.intervals("roc_auc"),
    "delta": lambda ev: ev.intervals("f1@0.5"),
    "10 resamples": lambda ev: ev.intervals("ks", resamples=10),
    "10 cluster resamples": lambda ev: ev.intervals("ks", resamples=10, cluster="g"),
    "compare": lambda ev: ev.compare("roc_auc", baseline="s"),
}
COMMANDS = (
    "evaluate",
    "evaluate --format csv",
    "evaluate --format json",
    "lift --format csv",
    "threshold --format csv",
    "curve --max-points 20 --format csv",
)


def calls(data, folder):
    """(interface, what, call) for one shape of data."""
    options = workloads.columns(data)
    ev, alone = fc.evaluate(data, **options), len(options["score"]) == 1
    for name, method in METHODS.items():
        skipped = name == "compare" if alone else "@0.5" in name and name != "recall@0.5"
        if not skipped:
            yield "method", name, lambda method=method: method(ev)
    if not alone:
        return
    for name in ("roc_auc", "lift@top=0.1"):
        yield (
            "expr",
            name,
            lambda name=name: data.group_by("g").agg(fc.expr(name, label="y", score="s")),
        )
    data.write_parquet(path := Path(folder, "data.parquet"))
    for command in COMMANDS:
        line = [
            *command.split(),
            str(path),
            *f"--label y --score s --by g -o {folder}/out.txt".split(),
        ]
        yield (
            "command",
            command,
            lambda line=line: CliRunner().invoke(main, line, catch_exceptions=False),
        )
    if data["g"].max() == 0:
        y, s = data["y"].to_numpy(), data["s"].to_numpy()
        for name in ("roc_auc", "ks", "brier", "recall@fpr=0.01"):
            yield "arrays", name, lambda name=name: fc.evaluate_arrays(y, s).metrics(name)
            yield "fastclf.metrics", name, lambda name=name: metrics.metric_score(name, y, s)


def best(call):
    return race({"": call}, seconds=0.05, rounds=1)[""]


def sweep(sizes):
    for rows, segments, models in itertools.product(sizes, (1, 1000, 1_000_000), (1, 20)):
        if segments > rows:
            continue
        if models > 1 and rows > 1_000_000:
            rows //= 10  # twenty tables of every threshold would not fit in memory
        data = workloads.frame(rows, segments, models=models)
        sort = min(best(lambda d=data: fc.evaluate(d, **workloads.columns(d))) for _ in range(2))
        with tempfile.TemporaryDirectory() as folder:
            for interface, what, call in calls(data, folder):
                try:
                    seconds = best(call)
                except fc.InputError:  # a table too large for this machine
                    continue
                yield rows, segments, models, interface, what, seconds * 1e3, seconds / sort


if __name__ == "__main__":
    list(sweep([130_000]))  # compile
    sizes = [int(size) for size in sys.argv[1:]] or [1000, 100_000, 10_000_000]
    columns = ["rows", "segments", "models", "interface", "what", "ms", "sorts"]
    table = pl.DataFrame(list(sweep(sizes)), columns, orient="row").sort("sorts", descending=True)
    table.write_csv(sys.stdout, float_precision=2)
    table.head(30).write_csv(sys.stderr, float_precision=1)
