"""Every kind of question has the same answer in parts as in memory."""

import dask
import numpy as np
import polars as pl
import pytest

import fastclf as fc
from fastclf.backends.parted import PartedRanking
from tests.backends.common import SHAPES, shaped
from tests.support import assert_same, engine, synthetic

DISK, DASK = {"memory_limit": "10kB"}, {"scheduler": dask.get}
anywhere = pytest.mark.parametrize("place", [DISK, DASK], ids=["disk", "dask"])

CLOSED = ("roc_auc", "average_precision", "ks", "brier", "recall@0.5", "lift@top=0.2")


def check(data, place, *asks, **options):
    options = {"label": "y", "score": ["a", "b"]} | options
    with engine(100):
        parted, whole = fc.evaluate(data, **options, **place), fc.evaluate(data, **options)
    assert isinstance(parted.state.levels[0].rankings[0], PartedRanking)
    for ask in asks:
        assert_same(ask(parted), ask(whole))


def with_users(data):
    return data.with_columns(user=pl.format("u{}", pl.int_range(pl.len()) * 13 % 97))


@anywhere
def test_slices_and_expressions(place):
    check(
        synthetic(900, decimals=2),
        place,
        lambda ev: ev.metrics("roc_auc", "recall@overall.top=0.2"),
        lambda ev: ev.compare("roc_auc", baseline="a"),
        by=pl.col("k") > 1,
        slices=["w", ("g", "w")],
    )


@anywhere
def test_groups(place):
    check(
        with_users(synthetic(900, decimals=1)),
        place,
        lambda ev: ev.metrics("gauc", "ndcg@k=3", "mrr"),
        by="g",
        group="user",
    )


@anywhere
@pytest.mark.parametrize("weight", [None, "w"])
def test_classes_that_tie_in_only_some_batches(place, weight):
    data = pl.concat([synthetic(400), synthetic(500, decimals=1)]).with_columns(c=1 - pl.col("a"))
    options = {"label": "k", "score": ["a", "b", "c"], "classes": [1, 2, 3], "weight": weight}
    check(data, place, lambda ev: ev.matrix(), lambda ev: ev.top_k_accuracy(2), by="g", **options)


@anywhere
def test_views_of_views(place):
    def some(ev):
        return fc.Evaluation(ev.state.only(np.array([0, 1, 4, 6, 7, 11])).pooled(keep=["g"]))

    def pooled_again(ev):
        return fc.Evaluation(some(ev).state.only(np.array([0, 2])).pooled(keep=[]))

    def few(ev):
        return fc.Evaluation(ev.state.only(np.array([1, 10])))

    check(
        with_users(synthetic(1200, 4, decimals=2)),
        place,
        lambda ev: pooled_again(ev).metrics(),
        lambda ev: some(ev).compare("roc_auc", baseline="a"),
        lambda ev: few(ev).compare("roc_auc", baseline="a", cluster="user"),
        by=["g", "k"],
        weight="w",
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("weight", "cluster"), [(None, None), ("w", "user")])
def test_paired_tests(shape, weight, cluster):
    data = with_users(shaped(shape).head(1200))
    ask = lambda ev: ev.compare(*CLOSED, baseline="b", cluster=cluster)  # noqa: E731
    check(data, DISK, ask, by="g", weight=weight, overall=True)


def test_a_baseline_rule_on_pooled_segments():
    rules = [{"metric": "roc_auc", "baseline": "a", "margin": 0.01, "cluster": "user"}]
    data = with_users(synthetic(900))
    parted, whole = (
        fc.check(fc.evaluate(data, label="y", score=["a", "b"], by="g", **place), rules)
        for place in (DISK, {})
    )
    assert not whole.passed
    assert str(parted) == str(whole)
