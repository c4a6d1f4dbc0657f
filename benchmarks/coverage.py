"""How often do the default 95% bounds miss the truth, on each side?

    python -m benchmarks.coverage [trials]

Each trial is one segment of a single evaluation. Negatives score N(0, 1) and positives N(gap, 1),
so the truth is each metric's value on a fine grid of those distributions.
"""

import sys
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit, ndtri

import fastclf as fc

METRICS = (
    *("roc_auc", "average_precision", "partial_auc@fpr=0.2", "ks", "equal_error_rate", "brier"),
    *("recall@0.5", "precision@0.5", "f1@0.5", "lift@top=0.1", "recall@fpr=0.1", "fpr@recall=0.7"),
)
ROWS_AT_ONCE = 1_000_000


class World(NamedTuple):
    """Two models, `a` and `b`. Lognormal weights say nothing about the scores or the labels."""

    rows: int = 2000
    rate: float = 0.1  # of positives
    gap: float = 1.0  # 1 is an AUC of 0.76, and 2 of 0.92
    correlation: float = 0.5  # of the models' errors
    worse: float = 0.0  # how much narrower b's gap is
    shift: float = 0.0  # how much lower all of b's scores are
    blind: float = 0.0  # the share of rows that b scores as it would a negative, at random
    sigma: float = 0.0  # of lognormal weights
    grid: float = 0.0  # what scores are rounded to
    cluster: int = 0  # rows that share half of their errors
    kept: float = 1.0  # the share that is sampled, of negatives or of rows under `audit`
    audit: float | None = None  # the score of `a` above which all rows are sampled

    def probabilities(self, scores):
        return expit((np.round(scores / self.grid) * self.grid if self.grid else scores) - 1)

    def sample(self, trials, random):
        size = trials * self.rows
        row = np.arange(size)
        y = random.random(size) < self.rate
        if self.rate * self.rows <= 30:  # so that no trial has too few positives
            y = row % self.rows < round(self.rate * self.rows)
        a, other, guess = errors = random.normal(size=(3, size))
        cluster = row // (self.cluster or 1)
        if self.cluster:  # the two classes move apart, or ranks would not care
            a, other, _ = (
                errors + random.normal(size=(3, size))[:, cluster] * (2 * y - 1)
            ) / 2**0.5
        b = self.correlation * a + (1 - self.correlation**2) ** 0.5 * other
        b = np.where(random.random(size) < self.blind, guess, b + (self.gap - self.worse) * y)
        scores = {"a": a + self.gap * y, "b": b - self.shift}
        others = {"w": random.lognormal(0, self.sigma, size), "cluster": cluster}
        chance = np.where(y if self.audit is None else scores["a"] > self.audit, 1, self.kept)
        others["w"] /= chance
        scores = {name: self.probabilities(score) for name, score in scores.items()}
        rows = pl.DataFrame({"trial": row // self.rows, "y": y, **scores, **others})
        return rows.filter(random.random(size) < chance) if self.kept < 1 else rows

    def truth(self, metrics, points=50_000):
        """By metric: a's value, and b's."""
        z = ndtri((np.arange(points) + 0.5) / points)
        scores = {
            "a": np.concatenate([z, z + self.gap, z + self.gap]),
            "b": np.concatenate([z, z + self.gap - self.worse, z]) - self.shift,
        }
        shares = [1 - self.rate, self.rate * (1 - self.blind), self.rate * self.blind]
        columns = {"y": np.repeat([False, True, True], points), "w": np.repeat(shares, points)}
        data = pl.DataFrame(columns | {k: self.probabilities(v) for k, v in scores.items()})
        values = fc.evaluate(data, label="y", score=["a", "b"], weight="w").metrics(*metrics)
        return {name: values[name].to_list() for name in metrics}


def _misses(found, truth):
    true = pl.col("metric").replace_strict(truth)
    margin = 1e-6  # the grid's own error
    return found.select(
        "metric", high=pl.col("lower") > true + margin, low=pl.col("upper") < true - margin
    )


def simulate(
    world, trials, metrics=METRICS, questions=("intervals", "compare", "contrast"), **options
):
    """For each question and metric, the share of intervals that are wholly too `high`, or `low`.

    Those are shares of the intervals `given`. A contrast sets b's rows of one trial against a's of
    the next.
    """
    truth, random, found = world.truth(metrics), np.random.default_rng(0), []
    gaps = {name: b - a for name, (a, b) in truth.items()}
    keys = {"label": "y", "weight": "w" if world.sigma or world.kept < 1 else None}
    options |= {"cluster": "cluster"} if world.cluster else {}

    def intervals(data):
        ev = fc.evaluate(data, score="a", by="trial", **keys)
        return _misses(ev.intervals(*metrics, **options), {k: v[0] for k, v in truth.items()})

    def compare(data):
        ev = fc.evaluate(data, score=["a", "b"], by="trial", **keys)
        return _misses(ev.compare(*metrics, baseline="a", **options), gaps)

    def contrast(data):
        sides = data.unpivot(["a", "b"], index=["trial", "y", "w", "cluster"], variable_name="side")
        if not world.cluster:  # other rows; with clusters, the same ones seen again
            sides = sides.with_columns(
                trial=(pl.col("trial") + (pl.col("side") == "a")) % pl.col("trial").n_unique()
            )
        ev = fc.evaluate(sides, score="value", by=["trial", "side"], **keys)
        return _misses(ev.contrast(*metrics, over="side", reference="a", **options), gaps)

    asks = {ask.__name__: ask for ask in (intervals, compare, contrast)}
    step = max(ROWS_AT_ONCE // world.rows, 2)
    for done in range(0, trials, step):
        data = world.sample(min(step, trials - done), random)
        found += [asks[name](data).with_columns(question=pl.lit(name)) for name in questions]
    by = pl.concat(found).group_by("question", "metric", maintain_order=True)
    return by.agg(pl.col("high", "low").mean(), given=pl.col("low").is_not_null().mean())


WORLDS = {
    "2,000 rows, 10% positive, AUC 0.76": World(),
    "AUC 0.92": World(gap=2),
    "weights, sigma 0.5; scores rounded to 0.02": World(sigma=0.5, grid=0.02),
    "weights, sigma 1.5": World(sigma=1.5),
    "10,000 rows, 2% positive; 5% of negatives sampled": World(10_000, 0.02, kept=0.05),
    "those rows, AUC 0.96; all top scores sampled, and 2% of the rest": World(
        10_000, 0.02, gap=2.5, kept=0.02, audit=1.5
    ),
    "100 clusters": World(cluster=20),
    "errors correlated 0.99": World(correlation=0.99, worse=0.03),
    "about 12 grades": World(grid=0.5),
    "30 positives; one model is the other less 0.1": World(400, 0.075, correlation=1, shift=0.1),
    "30 positives; blind to 5% of rows": World(400, 0.075, gap=2, correlation=1, blind=0.05),
    "20 positives; AUC 0.76 and 0.69": World(200, worse=0.3),
    "10 positives; AUC 0.92 and 0.86": World(100, gap=2, worse=0.5),
    "5 positives; AUC 0.76 and 0.69": World(100, 0.05, worse=0.3),
}

if __name__ == "__main__":
    print(
        "| data | `intervals` cover | `compare` covers | misses on one side | `contrast` covers |"
    )
    print("| --- | --- | --- | --- | --- |")
    for title, world in WORLDS.items():
        found = simulate(world, int(sys.argv[1]) if sys.argv[1:] else 2000)
        by_question = found.partition_by("question")
        covered = [100 * (1 - each["high"] - each["low"]) for each in by_question]
        single, paired, apart = (f"{each.min():.1f} to {each.max():.1f}%" for each in covered)
        worst = by_question[1].select(pl.max_horizontal("high", "low").max()).item()
        print(f"| {title} | {single} | {paired} | {worst:.1%} | {apart} |", flush=True)
