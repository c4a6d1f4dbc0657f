import polars as pl

import fastclf as fc
from tests.support import synthetic

ODD = "a|b<i>\x01"
SOUND = synthetic(3000).with_columns(pl.col("g").cast(pl.String))  # AUCs near 0.86 and 0.76
LONELY = synthetic(4).with_columns(g=pl.lit(ODD), y=False)  # its AUC is undefined
DATA = pl.concat([SOUND, LONELY])
AUC = {"metric": "roc_auc"}


def evaluate(data=SOUND, **options):
    return fc.evaluate(data, **{"label": "y", "score": ["a", "b"]} | options)


def outcome(ev, rule, against=None):
    return fc.check(ev, [AUC | rule], against).outcomes[0]


def assert_turns_at(ev, rule, key, edge, against=None):
    """The rule passes just on the lenient side of `edge`, and fails just on the other."""
    lenient = -1e-7 if key.startswith("min") else 1e-7
    passes = [outcome(ev, rule | {key: edge + d}, against).passed for d in (lenient, -lenient)]
    assert passes == [True, False]
