"""The jobs that asv, pytest-benchmark and the gate all time. Each makes its data, then a call."""

import numpy as np

import fastclf as fc
from benchmarks import workloads
from fastclf import metrics


def _on_arrays(call):
    def job(rows):
        y, s, w = workloads.arrays(rows)
        return lambda: call(y, s, w)

    return job


def _on_frame(ask, rows_a_segment=None, keys="integer", models=1):
    def job(rows):
        data = workloads.frame(rows, rows // (rows_a_segment or rows), keys, models)
        options = workloads.columns(data) | ({} if rows_a_segment else {"by": None})
        return lambda: ask(fc.evaluate(data, **options))

    return job


def auc(ev):
    return ev.metrics("roc_auc")


def five_answers(ev):
    return ev.metrics("roc_auc", "average_precision", "ks"), ev.lift(), ev.best_threshold("f1")


def _small_aucs(rows):
    y, s, _ = workloads.arrays(rows)
    batches = [(y[i : i + 1000], s[i : i + 1000]) for i in range(0, rows, 1000)]
    return lambda: [metrics.roc_auc_score(*batch) for batch in batches]


def _bootstrap(rows):
    y, s, _ = workloads.arrays(rows // 25)
    return lambda: fc.evaluate_arrays(y, s).intervals("roc_auc", method="bootstrap", resamples=200)


def _expression(rows):
    data = workloads.frame(rows, 1000)
    return lambda: data.group_by("g").agg(fc.expr("roc_auc", label="y", score="s")).sort("g")


JOBS = {
    "auc": _on_arrays(lambda y, s, _: auc(fc.evaluate_arrays(y, s))),
    "weighted_auc": _on_arrays(lambda y, s, w: auc(fc.evaluate_arrays(y, s, sample_weight=w))),
    "every_threshold": _on_arrays(lambda y, s, _: fc.evaluate_arrays(y, s).confusion()),
    "five_answers": _on_frame(five_answers),
    "small_segments": _on_frame(auc, 10),
    "text_segments": _on_frame(auc, 1000, "text"),
    "paired_delong": _on_frame(lambda ev: ev.compare("roc_auc", baseline="s"), models=2),
    "bootstrap": _bootstrap,
    "expression": _expression,
    "small_aucs": _small_aucs,
    "f1_score": _on_arrays(lambda y, s, _: metrics.f1_score(y, s > 0.3)),
}


def yardstick(rows):
    """Work of the same kind that no change to fastclf can speed up or slow down."""
    _, s, _ = workloads.arrays(rows)
    return lambda: np.sort(s)
