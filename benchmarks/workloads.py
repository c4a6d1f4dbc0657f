"""Seeded inputs, shared by the peer comparison, the gate, asv and pytest-benchmark."""

import functools

import numpy as np
import polars as pl

SCORE_SHAPES = (
    "plain",
    "float32",
    "logits",
    "two decimals",
    "sorted",
    "constant",
    "rare",
    "balanced",
)
KEY_SHAPES = (
    "integer",
    "text",
    "zipf",
    "sparse",
    "two keys",
    "categorical",
    "zipf ids",
    "text ids",
)


@functools.lru_cache(maxsize=2)
def arrays(rows, shape="plain", seed=0):
    """Labels, scores and weights. Plainly: shuffled float64 probabilities, 10% positives."""
    random = np.random.default_rng(seed)
    y = random.random(rows) < {"rare": 0.001, "balanced": 0.5}.get(shape, 0.1)
    logits = random.normal(size=rows) + y - 2
    s = 1 / (1 + np.exp(-logits))
    if shape == "sorted":
        order = s.argsort()
        y, s = y[order], s[order]
    s = {
        "float32": lambda: s.astype(np.float32),
        "logits": lambda: logits,
        "two decimals": lambda: s.round(2),
        "constant": lambda: np.full(rows, 0.5),
        "integers": lambda: (600 + 60 * logits).astype(np.int32),
        "saturated": lambda: 1 / (1 + np.exp(-40 * (logits + 1).clip(-15, 15))),
        "mostly zero": lambda: s * (random.random(rows) < 0.1),
        "narrow": lambda: np.where(random.random(rows) < 0.01, s, 0.5 + s * 1e-9),
    }.get(shape, lambda: s)()
    return y, s, random.lognormal(0, 0.5, rows)


def frame(rows, segments=1, keys="integer", models=1, shape="plain", seed=0):
    """Columns `y`, `w`, scores `s`, `s1`, ..., and keys `g` (and `h`, for two keys)."""
    y, s, w = arrays(rows, shape, seed)
    random = np.random.default_rng([seed, segments])
    columns = {"y": y, "s": s, "w": w, "g": _keys(random, rows, segments, keys)}
    if keys == "two keys":
        columns["g"], columns["h"] = np.divmod(columns["g"], 12)
    for model in range(1, models):
        columns[f"s{model}"] = s ** np.exp(random.normal(0, 0.2, rows))
    return pl.DataFrame(columns)


def _keys(random, rows, segments, shape):
    if shape == "zipf ids":  # as many as turn up, scattered over 64 bits
        return random.zipf(1.2, rows) * 0x2545F4914F6CDD1D
    g = random.zipf(1.3, rows) % segments if shape == "zipf" else random.integers(0, segments, rows)
    if shape == "sparse":
        return random.integers(0, 2**63, segments)[g]
    if shape == "text ids":  # 32 hexadecimal digits
        names = pl.Series([random.bytes(16).hex() for _ in range(segments)])
    elif shape in ("text", "categorical"):
        names = pl.Series([f"segment {i}" for i in range(segments)])
    else:
        return g
    if shape == "categorical":
        return names.cast(pl.Categorical).gather(g)
    return names.gather(g) + ""  # each row gets its own bytes, as when read from a file


def columns(data):
    """The arguments of `evaluate` for such a frame."""
    by = [name for name in ("g", "h") if name in data.columns]
    return {
        "label": "y",
        "score": [name for name in data.columns if name.startswith("s")],
        "by": by,
    }
