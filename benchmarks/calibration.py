"""How often is a calibrated model rejected at 5%, however its rows were sampled?

    python -m benchmarks.calibration [trials]

Each trial samples from 10,000 rows with 5% positives, and is one segment of a single evaluation.
Negatives score N(0, 1) and positives N(1, 1), for an AUC of 0.76.
"""

import sys

import numpy as np
import polars as pl
from scipy.special import expit, logit

import fastclf as fc

ROWS, RATE = 10_000, 0.05
TRIALS_AT_ONCE = 100

y, score, noise = pl.col("y"), pl.col("score"), pl.col("noise")


def _all(chosen, rest):
    return pl.when(chosen).then(1.0).otherwise(rest)


DESIGNS = {  # each row's chance to be sampled, and any further weight
    "no weights": (1, 1),
    "lognormal weights, sigma 1.5": (1, (1.5 * noise).exp()),
    "lognormal weights on positives, sigma 1": (1, _all(~y, (noise - 0.5).exp())),
    "5% of negatives": (_all(y, 0.05), 1),
    "the top 8% of scores, and 2% of the rest": (_all(score > 1.5, 0.02), 1),
    "those, and all positives": (_all(y | (score > 1.5), 0.02), 1),
    "in proportion to the risk": ((0.25 * score.exp()).clip(0.01, 1), 1),
    "fewer of the risky rows": ((1 / (1 + (1.5 * score - 2).exp())).clip(0.05), 1),
    "another model's top scores, and 2% of the rest": (
        _all(0.7 * score + 0.3 * y + 0.7 * noise > 1.5, 0.02),
        1,
    ),
}


def _sample(design, trials, odds, random):
    size, (chance, weight) = trials * ROWS, design
    labels = random.random(size) < RATE
    scores = random.normal(size=size) + labels
    columns = {"trial": np.arange(size) // ROWS, "y": labels, "score": scores}
    rows = pl.DataFrame(columns).with_columns(
        p=expit(logit(RATE) + scores - 0.5 + np.log(odds)), noise=random.normal(size=size)
    )
    rows = rows.with_columns(chance=chance, weight=weight / chance)
    return rows.filter(random.random(size) < rows["chance"].to_numpy())


def false_alarms(design, trials, odds=1):
    """The shares that the three tests reject, and that of bins whose interval misses."""
    random, tests, bins = np.random.default_rng(0), [], []
    for done in range(0, trials, TRIALS_AT_ONCE):
        data = _sample(design, min(TRIALS_AT_ONCE, trials - done), odds, random)
        weight = "weight" if (data["weight"] != 1).any() else None
        ev = fc.evaluate(data, label="y", score="p", by="trial", weight=weight)
        tests.append(ev.calibration_test()["jeffreys_p", "spiegelhalter_p", "hosmer_lemeshow_p"])
        bins.append(ev.calibration().select(~pl.col("mean_score").is_between("lower", "upper")))
    return *(pl.concat(tests) < 0.05).mean().row(0), pl.concat(bins).mean().item()


if __name__ == "__main__":
    print("| sample | Jeffreys | Spiegelhalter | Hosmer-Lemeshow | a bin's interval |")
    print("| --- | --- | --- | --- | --- |")
    for title, design in DESIGNS.items():
        found = false_alarms(design, int(sys.argv[1]) if sys.argv[1:] else 2000)
        print(f"| {title} |", " | ".join(f"{share:.1%}" for share in found), "|", flush=True)
