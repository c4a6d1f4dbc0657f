"""Do the default intervals cover the truth, and do equal models pass as equal?

    python -m benchmarks.coverage [trials]

Each trial is one segment of a single evaluation. Scores are binormal, so the truth is an integral.
"""

import sys

import numpy as np
import polars as pl
from scipy import integrate, optimize
from scipy.stats import norm

import fastclf as fc

METRICS = ("roc_auc", "average_precision", "ks", "lift@top=0.1")
TRIALS_A_SEED = 50  # segments share a seed's draws, so the seed changes this often


def truth(gap, rate):
    """For negatives from N(0, 1) and positives from N(gap, 1)."""

    def selected(t):
        return rate * norm.sf(t - gap) + (1 - rate) * norm.sf(t)

    def precision_density(t):
        return rate * norm.sf(t - gap) / selected(t) * norm.pdf(t - gap)

    decile = optimize.brentq(lambda t: selected(t) - 0.1, -10, 10)
    area = integrate.quad(precision_density, -10, 14)[0]
    values = norm.cdf(gap / 2**0.5), area, 2 * norm.cdf(gap / 2) - 1, norm.sf(decile - gap) / 0.1
    return dict(zip(METRICS, values, strict=True))


def trials(seed, rows, gap, rate, exact_positives=False):
    """Two equally good models with correlated errors, and weights that say nothing about either."""
    random, size = np.random.default_rng([seed, rows]), TRIALS_A_SEED * rows
    y = (np.arange(size) % rows < rate * rows) if exact_positives else random.random(size) < rate
    shared, a, b = random.normal(size=(3, size)) / 2**0.5
    columns = {"a": gap * y + shared + a, "b": gap * y + shared + b}
    return pl.DataFrame(
        {"trial": np.arange(size) // rows, "y": y, **columns, "w": random.lognormal(0, 0.5, size)}
    )


def simulate(count, metrics, rows, gap, rate, weight=None, resamples=1000, exact_positives=False):
    """By metric: the share of intervals that cover the truth, and of tests that reject at 5%."""
    true, covered, rejected = truth(gap, rate), [], []
    for seed in range(count // TRIALS_A_SEED):
        data = trials(seed, rows, gap, rate, exact_positives)
        options = {"label": "y", "by": "trial", "weight": weight}
        draws = {"resamples": resamples, "seed": seed}
        covered.append(fc.evaluate(data, score="a", **options).intervals(*metrics, **draws))
        both = fc.evaluate(data, score=["a", "b"], **options)
        rejected.append(both.compare(*metrics, baseline="a", **draws))
    holds = pl.col("metric").replace_strict(true).is_between("lower", "upper").fill_null(False)
    cover = pl.concat(covered).group_by("metric").agg(covers=holds.mean())
    reject = pl.concat(rejected).group_by("metric").agg(rejects=(pl.col("p_value") < 0.05).mean())
    return {name: tuple(rest) for name, *rest in cover.join(reject, on="metric").rows()}


SETTINGS = {
    "2,000 rows, 10% positive, AUC 0.76": (METRICS, 2000, 1.0, 0.1),
    "the same, weighted": (METRICS, 2000, 1.0, 0.1, "w"),
    "2,000 rows, 10% positive, AUC 0.92": (METRICS, 2000, 2.0, 0.1),
    "200 rows, 20 positive, AUC 0.76": (METRICS[:1], 200, 1.0, 0.1, None, 1000, True),
    "200 rows, 20 positive, AUC 0.92": (METRICS[:1], 200, 2.0, 0.1, None, 1000, True),
    "200 rows, 20 positive, AUC 0.98": (METRICS[:1], 200, 3.0, 0.1, None, 1000, True),
}

if __name__ == "__main__":
    print("| data | metric | covers | rejects equal models |\n| --- | --- | --- | --- |")
    for title, setting in SETTINGS.items():
        found = simulate(int(sys.argv[1]) if sys.argv[1:] else 2000, *setting)
        for metric in setting[0]:
            covers, rejects = found[metric]
            print(f"| {title} | `{metric}` | {covers:.1%} | {rejects:.1%} |", flush=True)
