"""fastclf beside its peers, in one run, after checking that the answers agree.

    python -m benchmarks.peers [SECTION ...]

Sections: auc, segments, shapes, expressions, inference, drop_in, start, files, growth, report.
"""

import functools
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import chdb
import numpy as np
import polars as pl
import polars_ds
import rapidstats
import scors
import sklearn.metrics

import fastclf as fc
import fastclf.metrics
from benchmarks import jobs, workloads
from benchmarks.timing import race, show

M = 1_000_000
AUC_SQL = "arrayROCAUC(groupArray(s), groupArray(y))"


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def contest(title, ours, peers, read=lambda result: result, tolerance=1e-9):
    """Print one row. `read` turns any contestant's result into comparable numbers, untimed."""
    expected = read(ours())
    for name, peer in peers.items():
        np.testing.assert_allclose(
            read(peer()), expected, rtol=tolerance, err_msg=f"{title}: {name}"
        )
    times = race({"fastclf": ours, **peers}, seconds=1.5 * (1 + len(peers)))
    own, fastest = times.pop("fastclf"), min(peers, key=times.get)
    row(title, show(own), f"{fastest} {show(times[fastest])}", f"{times[fastest] / own:.1f}x")


def cost(title, call, name, base):
    """Print how many times longer `call` takes than `base`."""
    call(), base()
    times = race({"call": call, "base": base}, seconds=4)
    own, other = times.values()
    row(title, show(own), f"{name} {show(other)}", f"costs {own / other:.2f}x")


def whole_auc(title, y, s, w=None, ours=None):
    floats = s if s.dtype.kind == "f" else s.astype(float)
    peers = {"rapidstats": lambda: rapidstats.metrics.roc_auc(y, floats, w)}
    if w is None:
        peers["scors"] = lambda: scors.roc_auc(y, floats)
    ours = ours or (lambda: jobs.auc(fc.evaluate_arrays(y, s, sample_weight=w))["roc_auc"].item())
    contest(title, ours, peers, tolerance=1e-6)


def auc():
    for rows in (M, 10 * M):
        whole_auc(f"AUC, {rows // M}M rows", *workloads.arrays(rows)[:2])
    whole_auc("weighted AUC, 10M", *workloads.arrays(10 * M))
    y, s, _ = workloads.arrays(10 * M)
    cost(
        "AUC, AP, KS, deciles and best F1, 10M",
        lambda: jobs.five_answers(fc.evaluate_arrays(y, s)),
        "our AUC",
        lambda: jobs.auc(fc.evaluate_arrays(y, s)),
    )
    y, s, _ = workloads.arrays(M)
    cells = ["tp", "fp", "fn", "tn"]

    def read(table):
        if "metric" in table.columns:
            table = table.pivot("metric", index="threshold", values="value")
        return table.sort("threshold").select("threshold", *cells).to_numpy()

    peer = {
        "rapidstats": lambda: rapidstats.metrics.confusion_matrix_at_thresholds(y, s, metrics=cells)
    }
    contest(
        "every threshold's matrix, 1M", lambda: fc.evaluate_arrays(y, s).confusion(), peer, read
    )


def clickhouse(data, query):
    # ClickHouse takes neither Booleans nor Arrow's string views from Python.
    t = (
        data.drop("w")
        .cast({"y": pl.UInt8})
        .with_columns(pl.col(pl.Categorical).cast(pl.String))
        .to_arrow()
    )

    def run(t=t):
        return pl.from_arrow(chdb.query(query, "ArrowTable"))

    return {"ClickHouse": run}


def by_key(table):
    keys = [name for name in ("g", "h") if name in table.columns]
    return table.with_columns(pl.col("g").cast(pl.String)).sort(keys)["roc_auc"].to_numpy()


def segment_auc(title, data):
    options = workloads.columns(data)
    keys = ", ".join(options["by"])
    query = f"select {keys}, {AUC_SQL} as roc_auc from Python(t) group by {keys}"
    contest(title, lambda: jobs.auc(fc.evaluate(data, **options)), clickhouse(data, query), by_key)


def segments():
    for count in (100, 10_000, 100_000, M):
        segment_auc(f"AUC by {count:,} integer keys, 10M", workloads.frame(10 * M, count))
    segment_auc("AUC by 10,000 text keys, 10M", workloads.frame(10 * M, 10_000, "text"))
    data = workloads.frame(10 * M, M)
    each = f"select {AUC_SQL} as a, count() as n from Python(t) group by g"
    query = f"select sum(a * n) / sum(n) as value from ({each}) where not isNaN(a)"
    contest(
        "GAUC of 1M users, 10M",
        lambda: fc.evaluate(data, **workloads.columns(data)).average("roc_auc"),
        clickhouse(data, query),
        lambda table: table["value"].item(),
    )


def shapes():
    for shape in (*workloads.SCORE_SHAPES[1:], "integers", "saturated", "mostly zero", "narrow"):
        whole_auc(f"AUC, 10M, {shape}", *workloads.arrays(10 * M, shape)[:2])
    for keys in workloads.KEY_SHAPES[2:]:
        segment_auc(f"AUC by 100,000 keys, 10M, {keys}", workloads.frame(10 * M, 100_000, keys))
    segment_auc(
        "AUC by 100,000 keys, 10M, logits", workloads.frame(10 * M, 100_000, shape="logits")
    )
    segment_auc("AUC by 1,000,000 text keys, 10M", workloads.frame(10 * M, M, "text"))


def expressions():
    y, positives = pl.col("y"), pl.col("y").sum().cast(pl.Float64)
    wins = (pl.col("s").rank() * y).sum() - positives * (positives + 1) / 2
    others = {
        "rank formula": (wins / (positives * (pl.len() - positives))).alias("roc_auc"),
        "polars-ds": polars_ds.query_roc_auc(y.cast(pl.UInt32), "s").alias("roc_auc"),
    }
    for count in (100, 10_000, M):
        data = workloads.frame(10 * M, count)
        for name in list(others)[: 1 if count == M else 2]:  # polars-ds takes 0.6 ms a group

            def run(expression, data=data):
                return lambda: data.group_by("g").agg(expression)

            ours = run(fc.expr("roc_auc", label="y", score="s"))
            contest(
                f"`fc.expr` in `agg`, {count:,} groups, 10M",
                ours,
                {name: run(others[name])},
                by_key,
            )


def inference():
    y, s, _ = workloads.arrays(100_000)
    contest(
        "1000 bootstrap AUCs, 100k",
        lambda: (
            fc.evaluate_arrays(y, s)
            .intervals("roc_auc", method="bootstrap")
            .select("lower", "estimate", "upper")
            .row(0)
        ),
        {"rapidstats": lambda: rapidstats.Bootstrap(1000, seed=0).roc_auc(y, s)},
        tolerance=1e-3,
    )
    data = workloads.frame(10 * M, 100_000, models=2)

    def evaluate(by=None):
        return fc.evaluate(data, label="y", score=["s", "s1"], by=by)

    cost(
        "paired DeLong, 10M",
        lambda: evaluate().compare("roc_auc", baseline="s"),
        "our two AUCs",
        lambda: jobs.auc(evaluate()),
    )
    cost(
        "paired DeLong in 100,000 segments, 10M",
        lambda: evaluate("g").compare("roc_auc", baseline="s"),
        "our AUCs",
        lambda: jobs.auc(evaluate("g")),
    )


def drop_in():
    for rows in (1000, 100_000, M, 10 * M):
        y, s, _ = workloads.arrays(rows)
        whole_auc(
            f"`roc_auc_score`, {rows:,}",
            y,
            s,
            ours=lambda y=y, s=s: fastclf.metrics.roc_auc_score(y, s),
        )
    for name in sorted(set(fastclf.metrics.__all__) & set(dir(sklearn.metrics)) - {"auc"}):
        ratios = (f"{beside_sklearn(name, rows):.0f}x" for rows in (1000, M))
        row(f"`{name}`, 1k and 1M", "", "scikit-learn", ", ".join(ratios))


def beside_sklearn(name, rows):
    y, s, _ = workloads.arrays(rows)
    takes_scores = any(part in name for part in ("roc_", "average_", "curve", "thresh", "loss"))
    args = y.astype(int), s if takes_scores else (s > 0.3).astype(int)
    options = {"beta": 2} if name == "fbeta_score" else {}
    calls = {
        module: functools.partial(getattr(module, name), *args, **options)
        for module in (fastclf.metrics, sklearn.metrics)
    }
    results = (call() for call in calls.values())
    ours, theirs = (np.hstack(r) if isinstance(r, tuple) else r for r in results)
    np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)
    own, peer = race(calls, seconds=0.5).values()
    return peer / own


def start():
    def process(module):
        code = f"import numpy as np; from {module} import roc_auc_score as f; "
        code += "print(f(np.arange(1000) % 2, np.arange(1e3)))"
        return lambda: float(subprocess.check_output([sys.executable, "-c", code]))

    contest(
        "new process, one AUC",
        process("fastclf.metrics"),
        {"scikit-learn": process("sklearn.metrics")},
    )


def files():
    data = workloads.frame(10 * M, 100).cast({"y": pl.Int8})
    options = workloads.columns(data)
    readers = {
        "parquet": pl.scan_parquet,
        "csv": pl.scan_csv,
        "ipc": pl.scan_ipc,
        "ndjson": pl.scan_ndjson,
    }
    with tempfile.TemporaryDirectory() as folder:
        for form, scan in readers.items():
            getattr(data, f"write_{form}")(path := Path(folder, f"data.{form}"))
            cost(
                f"AUC by 100 keys from {form}, 10M",
                lambda path=path: jobs.auc(fc.evaluate(path, **options)),
                "Polars' read, then ours",
                lambda path=path, scan=scan: jobs.auc(
                    fc.evaluate(scan(path).drop("w").collect(), **options)
                ),
            )


def growth():
    small = jobs.JOBS["auc"](M)
    for millions in (10, 100):
        large = jobs.JOBS["auc"](millions * M)
        cost(f"AUC, {millions}M", large, "a tenth of the rows", small)
        small = large


def report():
    """Has no peer: the whole command, in a new process."""
    with tempfile.TemporaryDirectory() as folder:
        workloads.frame(10 * M, 100, models=2).write_parquet(Path(folder, "data.parquet"))
        line = "-m fastclf report data.parquet --label y --score s --score s1 --by g"
        options = {"cwd": folder, "check": True, "capture_output": True}
        times = race({"": lambda: subprocess.run([sys.executable, *line.split()], **options)})
        size = Path(folder, "report.html").stat().st_size
    row("`fastclf report`, 10M, 2 models, 100 segments", show(times[""]), "", f"{size / M:.1f} MB")


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    sections = {
        f.__name__: f
        for f in (
            auc,
            segments,
            shapes,
            expressions,
            inference,
            drop_in,
            start,
            files,
            growth,
            report,
        )
    }
    print("| work | fastclf | fastest peer | ratio |\n| --- | --- | --- | --- |")
    for section in sys.argv[1:] or sections:
        sections[section]()
