"""Does the search for weak slices find what is planted, and stay silent when nothing is?

python -m benchmarks.weakness [trials]
"""

import sys

import numpy as np
import polars as pl

import fastclf as fc

FEATURES = ["city", "region", "twin", "device", "plan", "age"]


def population(seed, rows, weak=None, loss=0.8, rate=0.2, sigma=0.0):
    """Two equally good models, except that `new` loses a share of its signal where `weak` holds.

    `region` follows `city` in 70% of rows, and `twin` in 97%. No feature bears on the label.
    """
    random = np.random.default_rng([seed, rows])
    city = random.integers(0, 6, rows)
    data = pl.DataFrame(
        {
            "city": city,
            "region": np.where(random.random(rows) < 0.7, city // 2, random.integers(0, 3, rows)),
            "twin": np.where(random.random(rows) < 0.97, city, random.integers(0, 6, rows)),
            "device": random.choice(3, rows, p=[0.6, 0.3, 0.1]),
            "plan": random.integers(0, 8, rows),
            "age": random.uniform(18, 80, rows),
            "y": random.random(rows) < rate,
            "w": random.lognormal(0, sigma, rows),
        }
    )
    signal = 1.5 * data["y"].to_numpy()
    kept = 1 if weak is None else 1 - loss * data.select(weak).to_series().to_numpy()
    shared, old, new = random.normal(size=(3, rows)) / 2**0.5
    logits = {"old": signal + shared + old, "new": signal * kept + shared + new}
    return data.with_columns(**{name: 1 / (1 + np.exp(2 - z)) for name, z in logits.items()})


def searches(trials, rows, metric="roc_auc", baseline=None, **shape):
    options = {"metric": metric, "baseline": baseline, "weight": "w" if "sigma" in shape else None}
    for seed in range(trials):
        data = population(seed, rows, **shape)
        found = fc.weak_slices(data, label="y", score="new", features=FEATURES, **options)
        yield found.select("slice", "value").rows()


def silence(trials, rows, **options):
    """The share of samples without a weakness in which nothing is listed."""
    return np.mean([not found for found in searches(trials, rows, **options)])


SETTINGS = {
    "`roc_auc`": {},
    "1% positives": {"rate": 0.01},
    "weights, σ 1.5": {"sigma": 1.5},  # noqa: RUF001
    "`log_loss`": {"metric": "log_loss"},
    "`recall@0.3`": {"metric": "recall@0.3"},
    "`baseline`": {"baseline": "old"},
    "`baseline`, 1% positives": {"baseline": "old", "rate": 0.01},
}
PLANTED = {
    ("city", "2"): pl.col("city") == 2,
    ("city & device", "2 & 1"): (pl.col("city") == 2) & (pl.col("device") == 1),
}

if __name__ == "__main__":
    trials, rows = int(sys.argv[1]) if sys.argv[1:] else 400, 20_000
    print("| search | silent | one value: alone, or with more | a cross: the same |")
    print("| --- | --- | --- | --- |")
    for title, setting in SETTINGS.items():
        cells = [f"{silence(trials, rows, **setting):.1%}"]
        for name, weak in PLANTED.items():
            found = list(searches(trials // 4, rows, weak=weak, **setting))
            alone = np.mean([listed == [name] for listed in found])
            cells.append(
                f"{alone:.0%}, {np.mean([name in listed for listed in found]) - alone:.0%}"
            )
        print("|", " | ".join([title, *cells]), "|", flush=True)
