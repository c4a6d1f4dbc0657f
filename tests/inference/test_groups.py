"""Means over groups, whose units are the groups."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import fastclf as fc
from tests.inference.common import ends, evaluate, one
from tests.support import assert_same, synthetic

DATA = synthetic(3000, 300).with_columns(team=pl.col("g") // 5, day=pl.int_range(3000) % 2)


def effects(data, score, unit="g"):
    """Each unit's effect on the GAUC."""
    users = evaluate(data, score, by=["team", "g"]).metrics("roc_auc").drop_nulls()
    share, auc = pl.col("n") / pl.col("n").sum(), pl.col("roc_auc")
    found = users.with_columns(effect=share * (auc - (share * auc).sum()))
    return found.group_by(unit).agg(pl.col("effect").sum()).sort(unit)


def variance(effect):
    return (effect**2).sum() * len(effect) / (len(effect) - 1)


@pytest.mark.parametrize("cluster", [None, "g", "team"])
def test_gauc_is_a_ratio_estimator(cluster):
    ev = evaluate(DATA, ["a", "b"], group="g")
    a, b = (effects(DATA, score, cluster or "g")["effect"] for score in "ab")
    for ask, effect in (
        (ev.intervals, a),
        (lambda *n, **k: ev.compare(*n, baseline="a", **k), b - a),
    ):
        assert one(ask("gauc", cluster=cluster))["std_error"] ** 2 == pytest.approx(
            variance(effect)
        )
        resampled = one(ask("gauc", cluster=cluster, method="bootstrap"))
        assert resampled["std_error"] ** 2 == pytest.approx(variance(effect), rel=0.15)


def test_equal_groups_get_students_test():
    data = synthetic(400).with_columns(g=pl.int_range(400) // 10, y=pl.int_range(400) % 10 < 5)
    a, b = (evaluate(data, score, by="g").metrics("roc_auc")["roc_auc"] for score in "ab")
    found = one(evaluate(data, ["a", "b"], group="g").compare("gauc", baseline="a"))
    low, high = stats.ttest_rel(b, a).confidence_interval()
    assert min(low - found["lower"], found["upper"] - high) == pytest.approx(0, abs=1e-12)
    assert found["upper"] - found["lower"] < 1.2 * (high - low)


def test_a_group_in_several_clusters_is_refused():
    with pytest.raises(fc.InputError, match="within one cluster"):
        evaluate(DATA, group="g").intervals("gauc", cluster="day")


def test_groups_that_all_agree_leave_room_for_one_that_does_not():
    data = pl.DataFrame({"g": np.arange(120) // 3, "y": [1, 0, 0] * 40, "a": [3, 2, 1] * 40})
    ev = evaluate(data.with_columns(b=pl.Series([3, 1, 2] * 40), c="a"), ["a", "b", "c"], group="g")
    assert ends(ev.intervals("hit_rate@k=1")) == pytest.approx((40 / 43.8415, 1), abs=1e-5)
    assert ev.compare("hit_rate@k=1", baseline="a")["lower"].round(3).to_list() == [-0.096, 0]
    assert ends(evaluate(data[:6], group="g").intervals("gauc")) == (None, None)


def test_a_user_on_both_sides_of_a_contrast_is_one_unit():
    first, second = (effects(DATA.filter(day=day), "a") for day in (0, 1))
    shared = first.join(second, on="g").select((pl.col("effect") * pl.col("effect_right")).sum())
    parts = [variance(side["effect"]) for side in (first, second)]
    scale = np.prod([len(side) / (len(side) - 1) for side in (first, second)]) ** 0.5
    ev = evaluate(DATA, by="day", group="g")
    found = ev.contrast("gauc", over="day", reference=0)
    assert one(found)["std_error"] ** 2 == pytest.approx(sum(parts) - 2 * scale * shared.item())
    assert_same(ev.contrast("gauc", over="day", reference=0, cluster="g"), found)
    thirds = DATA.with_columns(day=pl.when(day=1).then(1).otherwise(pl.int_range(3000) % 4))
    assert_same(
        evaluate(thirds, by="day", group="g").contrast("gauc", over="day", reference=[0, 2]), found
    )
