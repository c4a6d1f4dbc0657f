"""Run under a release wheel with an empty cache: no ordinary job may need the compiler.

These are written apart from the workload that filled the wheel, so that they can find its gaps.
"""

import os
import sys

import numpy as np
import pandas as pd
import polars as pl

import fastclf as fc
from fastclf import metrics

assert "site-packages" in fc.__file__, fc.__file__

for rows in 500, 400_000:
    random = np.random.default_rng(rows)
    y = random.binomial(1, 0.1, rows)
    old = 1 / (1 + np.exp(-random.normal(y - 1)))
    new = (1 / (1 + np.exp(-random.normal(2 * y - 1)))).astype(np.float32)
    columns = {"y": y, "old": old, "new": new, "weight": random.uniform(1, 2, rows)}
    columns |= {"age": random.integers(18, 90, rows), "user": random.integers(0, rows // 9, rows)}
    columns |= {"country": random.choice(["KR", "DE", "US"], rows), "month": np.arange(rows) % 6}
    frame = pl.DataFrame(columns)
    frame.write_parquet("scores.parquet")
    frame.write_csv("scores.csv")
    text = pd.DataFrame(columns).astype({"month": "category", "age": "Int64"})
    common = {"label": "y", "score": ["old", "new"]}

    for data in "scores.parquet", "scores.csv", frame, frame.lazy(), text:
        for options in (
            {},
            {"by": "country", "overall": True},
            {"by": ["country", "month"], "weight": "weight"},
            {"slices": ["age", ("country", "month")]},
        ):
            ev = fc.evaluate(data, **common, **options)
            ev.metrics(), ev.metrics("log_loss", "brier", "ece", "f1@0.5", "recall@fpr=0.01")
            ev.roc(), ev.pr(200), ev.lift(), ev.calibration(), ev.best_threshold("f1")
    ev = fc.evaluate(frame, **common, by="month", group="user")
    ev.metrics("gauc", "ndcg@k=5"), ev.intervals(), ev.calibration_test(), ev.counts()
    ev.compare(baseline="old"), ev.compare("roc_auc", baseline="old", cluster="user")
    ev.contrast("roc_auc", over="month", reference=0), ev.stability("month", 0)
    ev.bands(over="month", reference=0), ev.confusion(at="top=0.1")
    fc.check(ev, [{"metric": "roc_auc", "min": 0.5}])
    broken = frame.with_columns(new=pl.when(country="KR").then(1 - pl.col("new")).otherwise("new"))
    fc.weak_slices(broken, label="y", score="new", features=["age", "country"])
    frame.group_by("country").agg(fc.expr("roc_auc", label="y", score="old"))

    accumulator = fc.Accumulator()
    for batch in np.array_split(np.arange(rows), 4):
        accumulator.update(y[batch], new[batch])
    accumulator.evaluate().scalars()
    for truth, score in (y, old), (y.astype(bool), new), (text["y"], text["old"]):
        fc.evaluate_arrays(truth, score).metrics()
        metrics.roc_auc_score(truth, score), metrics.average_precision_score(truth, score)
        metrics.roc_curve(truth, score), metrics.log_loss(truth, score)
        metrics.f1_score(truth, score > 0.5), metrics.confusion_matrix(truth, score > 0.5)

assert "numba" not in sys.modules, f"Compiled: {os.listdir(os.environ['NUMBA_CACHE_DIR'])}"
