import polars as pl
import pytest

import fastclf as fc
from tests.support import EVERY_METRIC, assert_same, synthetic

AUC = fc.expr("roc_auc", label="y", score="a")


@pytest.fixture(params=["eager", "lazy"])
def run(request):
    def run(query, data):
        return query(data) if request.param == "eager" else query(data.lazy()).collect()

    return run


def auc(data):
    return (
        fc.evaluate(data, label="y", score="a").metrics()["roc_auc"].item() if data.height else None
    )


def test_every_metric_equals_evaluate(run):
    data = synthetic(segments=40, decimals=2)
    every = [fc.expr(name, label="y", score="a", weight="w") for name in EVERY_METRIC]
    expected = fc.evaluate(data, label="y", score="a", weight="w", by="g", overall=True).metrics(
        *EVERY_METRIC
    )
    assert_same(
        run(lambda d: d.group_by("g").agg(every).sort("g"), data),
        expected[:-1].select("g", *EVERY_METRIC),
    )
    assert_same(run(lambda d: d.select(every), data), expected[-1].select(EVERY_METRIC))


def test_over_and_with_columns(run):
    data = synthetic()
    found = run(lambda d: d.with_columns(AUC.over("g"), all=AUC), data)
    assert (
        found["roc_auc"].to_list()
        == data["g"].replace_strict({g: auc(data.filter(g=g)) for g in range(3)}).to_list()
    )
    assert set(found["all"]) == {auc(data)}


def test_windows_that_overlap_or_are_empty(run):
    data = synthetic(60).with_row_index("t").cast({"t": pl.Int64})
    rolling = run(lambda d: d.rolling("t", period="15i", closed="left").agg(AUC), data)
    assert rolling["roc_auc"].to_list() == [auc(data[max(t - 15, 0) : t]) for t in range(60)]
    dynamic = run(
        lambda d: d.group_by_dynamic("t", every="10i", period="25i").agg(AUC).sort("t"), data
    )
    assert dynamic["roc_auc"].to_list() == [auc(data[t : t + 25]) for t in range(0, 60, 10)]


def test_expressions_as_inputs_and_options(run):
    data = synthetic().with_columns(word=pl.when("y").then(pl.lit("bad")).otherwise(pl.lit("ok")))
    flipped = fc.expr(
        "roc_auc", label="word", pos_label="bad", score=-pl.col("a"), higher_is_positive=False
    )
    assert run(lambda d: d.select(flipped), data).item() == auc(data)
    weightless = fc.expr("roc_auc", label="y", score="a", weight=pl.col("g") > 0)
    found = run(lambda d: d.group_by("g").agg(weightless).sort("g"), data)
    assert found["roc_auc"].to_list() == [None, auc(data.filter(g=1)), auc(data.filter(g=2))]


def test_errors():
    with pytest.raises(fc.InputError, match="Did you mean"):
        fc.expr("roc_acu", label="y", score="a")
    with pytest.raises(fc.InputError, match=r"'k' is outside \[0, 1\]"):
        synthetic().group_by("g").agg(fc.expr("brier", label="y", score="k"))
    with pytest.raises(fc.InputError, match="equal lengths"):
        synthetic().select(fc.expr("ks", label="y", score=pl.col("a").head(5)))
