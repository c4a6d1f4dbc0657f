"""Jobs timed from the start of a new process to its exit."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks import jobs, workloads
from benchmarks.peers import clickhouse
from benchmarks.peers.contest import contest, row
from benchmarks.timing import race, show
from benchmarks.workloads import M

EXAMPLE = Path(__file__).parents[2] / "examples" / "synthetic_scores.csv"

# Each script prints the mean AUC of the file's segments.
PACKAGE = """
import polars as pl
from {module} import {function} as auc
data, by = pl.read_parquet("data.parquet", columns=["y", "s", *{by}]), {by}
parts = data.partition_by(by, include_key=False) if by else [data]
print(sum(auc(part["y"], part["s"]) for part in parts) / len(parts))
"""
CLICKHOUSE = """
import chdb
print(chdb.query("select avg(a) from (select {auc} as a from file('data.parquet') {grouping})"))
"""


def python(*arguments, folder, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    return subprocess.run(
        command, cwd=folder, env=environment, check=True, capture_output=True, text=True
    ).stdout


def empty_cache():
    return {"NUMBA_CACHE_DIR": str(workloads.scratch())}


def whole_job(wheel=None):
    data = workloads.frame(10 * M, 100, "text").drop("w")
    folder, site = workloads.parquet(data).parent, workloads.scratch()
    if wheel:
        python("-m", "pip", "install", "--no-deps", "--target", site, wheel, folder=None)
    state = "from the wheel, empty cache" if wheel else "cached"

    def ours(script):
        installed = {"PYTHONPATH": str(site), **empty_cache()} if wheel else {}
        return python("-c", script, folder=folder, **installed)

    def peer(script, **blanks):
        return lambda: python("-c", script.format(**blanks), folder=folder)

    for title, by in {"Parquet to AUC": [], "Parquet to AUC by 100 text keys": ["g"]}.items():
        peers = {
            "rapidstats": peer(PACKAGE, module="rapidstats.metrics", function="roc_auc", by=by),
            "scikit-learn": peer(
                PACKAGE, module="sklearn.metrics", function="roc_auc_score", by=by
            ),
            "ClickHouse": peer(CLICKHOUSE, auc=clickhouse.AUC, grouping="group by g" * len(by)),
        }
        script = jobs.WHOLE_JOB.format(by=by)
        contest(f"{title}, 10M, {state}", lambda s=script: ours(s), peers, float, patience=4)
    script = "import numpy as np; from {module} import roc_auc_score as auc; "
    script += "print(auc(np.arange(1000) % 2, np.arange(1e3)))"
    contest(
        f"`roc_auc_score`, 1k, new process, {state}",
        lambda: ours(script.format(module="fastclf.metrics")),
        {"scikit-learn": peer(script, module="sklearn.metrics")},
        float,
    )


def first_run():
    """The README's command from source, with everything still to compile. It has no peer."""
    line = "--label default --score champion --score challenger --by region"
    command = "-m", "fastclf", "evaluate", EXAMPLE, *line.split()
    folder = workloads.scratch()
    times = race({"": lambda: python(*command, folder=folder, **empty_cache())}, rounds=2)
    row("First run of a source install, the README's command", show(times[""]), "", "", "")


def report():
    folder = workloads.parquet(workloads.frame(10 * M, 100, models=2)).parent
    line = "-m fastclf report data.parquet --label y --score s --score s1 --by g"
    times = race({"": lambda: python(*line.split(), folder=folder)}, rounds=2)
    size = (folder / "report.html").stat().st_size / M
    title = f"`fastclf report`, 2 models, 100 segments, 10M, for {size:.1f} MB"
    row(title, show(times[""]), "", "", "")
