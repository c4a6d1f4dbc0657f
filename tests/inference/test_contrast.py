import numpy as np
import polars as pl
import pytest

import fastclf as fc
from tests.inference.common import MIXED, Z, ends, evaluate, one
from tests.support import assert_same, synthetic

DATA = synthetic(1200, 4, decimals=2)


def rates(selected, rows):
    """Two segments of negatives, with so many rows selected out of so many."""
    counts = pl.DataFrame({"g": [0, 0, 1, 1], "s": [1, 0] * 2, "p": 0})
    cells = [cell for k, n in zip(selected, rows, strict=True) for cell in (k, n - k)]
    counts = counts.with_columns(n=pl.Series(cells))
    return fc.evaluate_counts(counts, score="s", positives="p", negatives="n", by="g")


def test_independent_segments_add_their_variances():
    ev = evaluate(DATA, ["a", "b"], by="g", weight="w", overall=True)
    found = ev.contrast(*MIXED, over="g", reference=1)
    assert found.columns == [
        *("g", "model", "metric", "estimate", "reference_estimate", "difference", "std_error"),
        *("lower", "upper", "p_value", "p_adjusted", "method"),
    ]
    alone = ev.intervals(*MIXED).filter(overall=False)
    expected = alone.filter(pl.col("g") != 1).join(
        alone.filter(g=1), on=["model", "metric"], maintain_order="left"
    )
    expected = expected.select(
        "g",
        "model",
        "metric",
        "estimate",
        reference_estimate="estimate_right",
        difference=pl.col("estimate") - pl.col("estimate_right"),
        std_error=(pl.col("std_error") ** 2 + pl.col("std_error_right") ** 2).sqrt(),
    )
    assert_same(found.select(expected.columns), expected)
    assert found["p_adjusted"].min() == pytest.approx(min(found["p_value"].min() * 24, 1))


@pytest.mark.parametrize("options", [{}, {"cluster": "user"}, {"ratio": True}])
def test_several_references_are_pooled(options):
    data, names = (
        DATA.with_columns(user=pl.int_range(1200) // 6),
        (*MIXED, "recall@overall.top=0.3"),
    )
    pooled = evaluate(data, by="g").contrast(*names, over="g", reference=[0, 2], **options)
    renamed = evaluate(data.with_columns(pl.col("g").replace(2, 0)), by="g")
    assert_same(pooled, renamed.contrast(*names, over="g", reference=0, **options))


def test_within_and_slices():
    by = evaluate(DATA.filter((pl.col("k") < 3) | (pl.col("g") > 0)), by=["k", "g"])
    matched = by.contrast("roc_auc", over="g", reference=0)
    assert matched.select("k", "g").rows() == [(k, g) for k in (1, 2, 3) for g in (1, 2, 3)]
    for column in ("reference_estimate", "difference", "lower", "p_value"):
        assert matched[column].is_null().to_list() == [False] * 6 + [True] * 3
    assert (
        by.contrast("roc_auc", over="g", reference=0, within=[])["reference_estimate"].n_unique()
        == 1
    )
    sliced = evaluate(DATA, slices=["g", "k"]).contrast("roc_auc", over="value", reference="0")
    assert sliced.filter(slice="k")["difference"].to_list() == [None] * 3
    assert_same(
        sliced.filter(slice="g").drop("slice", "value"),
        evaluate(DATA, by="g").contrast("roc_auc", over="g", reference=0).drop("g"),
    )
    assert evaluate(DATA, by="g").contrast(over="g", reference=[0, 1, 2, 3]).is_empty()


@pytest.mark.parametrize("name", ["roc_auc", "lift@top=0.2", "ece"])
def test_a_cluster_on_both_sides_is_one_unit(name):
    """Then a contrast is a paired comparison."""
    data = DATA.with_row_index("user")
    sides = data.unpivot(["a", "b"], index=["y", "user"], variable_name="side")
    options = {"cluster": "user", "resamples": 100}
    found = evaluate(sides, "value", by="side").contrast(
        name, over="side", reference="a", **options
    )
    expected = evaluate(data, ["a", "b"]).compare(name, baseline="a", **options)
    assert one(found)["std_error"] == pytest.approx(one(expected)["std_error"], rel=2e-3)


def test_a_large_ratio_is_fiellers():
    found = one(
        rates([40_000, 20_000], [80_000, 40_000]).contrast(
            "fpr@1", over="g", reference=0, ratio=True
        )
    )
    above, below = 0.25 / 40_000, 0.25 / 80_000
    roots = np.roots([0.25 - Z**2 * below, -0.5, 0.25 - Z**2 * above])
    assert (found["upper"], found["lower"]) == pytest.approx(tuple(roots), abs=1e-6)
    assert found["std_error"] == pytest.approx((above + below) ** 0.5 / 0.5)
    assert (found["ratio"], found["p_value"]) == (1, 1)
    assert "difference" not in found


def test_ratios_with_empty_sides():
    def ratio(*counts):
        return rates(*counts).contrast("selection_rate@1", over="g", reference=0, ratio=True)

    assert ends(ratio([500, 0], [1000, 100])) == pytest.approx((0, Z**2 / 100 / 0.5), abs=1e-4)
    assert one(ratio([1, 30], [100, 100]))["upper"] == np.inf
    assert ratio([0, 30], [100, 100]).select("ratio", "lower", "p_value").row(0) == (None,) * 3


@pytest.mark.parametrize("ratio", [False, True])
def test_the_interval_and_the_test_agree(ratio):
    data = synthetic(3000, 40).with_columns(pl.col("a") + pl.col("y") * pl.col("g") / 150)
    found = evaluate(data, by="g").contrast(*MIXED, "ks", over="g", reference=range(8), ratio=ratio)
    differs = (found["lower"] > float(ratio)) | (found["upper"] < float(ratio))
    assert differs.to_list() == (found["p_value"] < 0.05).to_list()
    assert 0.2 < differs.mean() < 0.8
