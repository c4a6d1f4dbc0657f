"""Worked examples, inputs on which other tools have gone wrong, and published values."""

import math

import numpy as np
import polars as pl
import pytest

import fastclf as fc

INF = math.inf


def values(y, s, *names, w=None):
    return fc.evaluate_arrays(y, s, sample_weight=w).metrics(*names).select(names).row(0)


def of_matrix(tp, fp, fn, tn, *names):
    counts = pl.DataFrame({"s": [1, 0], "p": [tp, fn], "n": [fp, tn]})
    ev = fc.evaluate_counts(counts, score="s", positives="p", negatives="n")
    return ev.confusion(at=0.5, metrics=names).select(names).row(0)


def test_textbook_matrices():
    found = of_matrix(30, 20, 10, 40, "recall", "precision", "error_rate", "specificity")
    assert found == (0.75, 0.6, 0.3, 2 / 3)
    assert of_matrix(3, 5, 3, 0, "f1") == (3 / 7,)
    assert of_matrix(0, 0, 1, 99, "accuracy", "sensitivity", "tnr", "precision") == (
        0.99,
        0,
        1,
        None,
    )
    assert of_matrix(90_000, 10_000, 10_000, 90_000, "mcc") == pytest.approx((0.8,), abs=1e-15)


def test_patient_deciles():
    ill = [145, 53, 40, 13, 10, 6, 5, 2, 1, 0]
    y = np.concatenate([np.arange(180) < count for count in ill])
    table = fc.evaluate_arrays(y, -np.arange(1800)).lift()
    assert table["positives"].to_list() == ill
    top = table.select("bin", "n", "capture_rate", "response_rate", "lift").row(0)
    assert top == pytest.approx((1, 180, 145 / 275, 145 / 180, 5.2727272727))


@pytest.mark.parametrize(
    ("y", "s", "w", "expected"),
    [
        ([0, 1, 0, 1], [1e-12, 2e-12, 3e-12, 4e-12], None, {"roc_auc": 0.75}),
        ([0, 1], [1, 1 + 2**-52], None, {"roc_auc": 1}),
        ([0, 1], [2**53, 2**53 + 1], None, {"roc_auc": 1, f"fpr@{2**53 + 1}": 0}),
        ([0, 1], [0.0, -0.0], None, {"roc_auc": 0.5}),
        ([1, 1, 0, 0], [INF, INF, INF, 0], None, {"roc_auc": 0.75, "average_precision": 2 / 3}),
        ([1, 1, 0, 0, 0], [0.5] * 5, None, {"roc_auc": 0.5, "average_precision": 0.4, "ks": 0}),
        ([1, 0, 1, 0], [0.9, 0.9, 0.5, 0.1], None, {"roc_auc": 0.625}),
        ([1, 0, 1], [0.9, 0.2, 0.2], None, {"average_precision": 5 / 6}),
        ([0, 1, 0], [0.9, 0.6, 0.3], [0, 1, 1], {"average_precision": 1}),
        ([1, 0, 0], [0.5, 0.9, 0.1], [2, 1, 3], {"roc_auc": 0.75, "average_precision": 2 / 3}),
        ([1, 0, 1, 0], [1, 2, 3, 4], None, {"roc_auc": 0.25}),
        ([1, 0], np.float32([0.7, 0.1]), None, {"recall@0.7": 1}),
        ([1, 0], [0.0, 0.5], None, {"log_loss": INF}),
    ],
)
def test_edge_values(y, s, w, expected):
    assert values(y, s, *expected, w=w) == pytest.approx(tuple(expected.values()), abs=1e-15)


def test_sums_are_wide_and_do_not_cancel():
    narrow = fc.evaluate_arrays(
        [1, 1, 1, 0], [4, 3, 2, 1], sample_weight=np.float32([2**24, 1, 1, 1])
    )
    assert narrow.confusion(at=2)["tp"].item() == 16_777_218
    mixed = fc.evaluate_arrays([0, 1, 0], [3, 2, 1], sample_weight=[1e12, 1, 1e-12])
    assert mixed.confusion(at=2)["tn"].item() == mixed.confusion()["tn"][1] == 1e-12


def test_thresholds_are_the_observed_scores():
    big = fc.evaluate_arrays([0, 1], [2**53, 2**53 + 1])
    assert big.confusion()["threshold"].to_list() == [2**53 + 1, 2**53]
    weightless = fc.evaluate_arrays([0, 1, 0], [0.9, 0.6, 0.3], sample_weight=[0, 1, 1])
    assert weightless.confusion()["threshold"].to_list() == [0.6, 0.3]
    infinite = fc.evaluate_arrays([1, 1, 0, 0], [INF, INF, INF, 0])
    assert infinite.roc().drop("model").rows() == [(None, 0, 0), (INF, 0.5, 1), (0, 1, 1)]
    low_is_bad = fc.evaluate_arrays([1, 0, 1, 0], [500, 600, 550, 700], higher_is_positive=False)
    assert low_is_bad.confusion(at=599.5).drop("model").row(0) == (550, 2, 0, 0, 2)
    assert low_is_bad.lift(2).select("min_score", "max_score").rows() == [(500, 550), (600, 700)]


def test_nobody_selected():
    above = fc.evaluate_arrays([0, 1], [0.2, 0.7]).confusion(at=0.9, metrics="precision")
    assert above.drop("model").row(0) == (None, 0, 0, 1, 1, None)
    unpaid = fc.evaluate_arrays([0, 0, 1], [3, 2, 1]).best_threshold(fc.Payoff(tp=1, fp=-5))
    assert unpaid.select("threshold", "value").row(0) == (None, 0)


def test_constant_scores_have_lift_one_in_every_bin():
    assert fc.evaluate_arrays([1, 1, 0, 0, 0], [0.5] * 5).lift()["lift"].to_list() == pytest.approx(
        [1] * 10
    )


def test_a_cut_on_a_row_is_not_moved_by_rounding():
    ev = fc.evaluate_arrays(np.arange(100) % 2, np.arange(100))
    assert ev.confusion(at="top=0.07").select("threshold", "tp", "fp").row(0) == (93, 4, 3)
    table = ev.lift([0.07, 0.29])
    assert table.select("n", "min_score", "max_score").rows() == [
        (7, 93, 99),
        (22, 71, 92),
        (71, 0, 70),
    ]


def test_one_class_in_a_segment():
    data = pl.DataFrame({"g": list("AABB"), "y": [0, 1, 0, 0], "s": [0.1, 0.9, 0.2, 0.3]})
    ev = fc.evaluate(data, label="y", score="s", by="g")
    assert ev.metrics()["roc_auc"].to_list() == [1, None]
    assert ev.average("roc_auc").row(0) == ("s", "roc_auc", 1, 1, 1)


def test_asah(reference):
    ev = fc.evaluate(
        reference / "aSAH.csv", label="outcome", pos_label="Poor", score=["wfns", "s100b"]
    )
    found = ev.metrics("roc_auc", "partial_auc@fpr=0.1").row(0)[3:]
    assert found == pytest.approx((0.823678861788618, 0.649693339038653), abs=1e-12)
    assert ev.best_threshold("youden").row(1)[1:6] == (0.22, 26, 14, 15, 58)
    error = ev.intervals("roc_auc", method="delong")["std_error"][0]
    assert error**2 == pytest.approx(0.00146991470882363, abs=1e-12)
    test = ev.compare("roc_auc", baseline="s100b", method="delong").row(0, named=True)
    found = test["difference"] / test["std_error"], test["p_value"], test["lower"], test["upper"]
    expected = 2.20898359144091, 0.0271757822291882, 0.0104061769564846, 0.174214419249478
    assert found == pytest.approx(expected, abs=1e-12)


def test_two_class_example(reference):
    ev = fc.evaluate(
        reference / "two_class_example.csv", label="truth", pos_label="Class1", score="Class1"
    )
    *ranking, brier = ev.metrics("roc_auc", "average_precision", "brier").row(0)[3:]
    assert ranking == pytest.approx([0.939313857389967, 0.9465570239988341], abs=1e-12)
    assert brier == pytest.approx(0.10561859, abs=5e-9)


def test_hpc_one_vs_rest(reference):
    classes = ["VF", "F", "M", "L"]
    ev = fc.evaluate(reference / "hpc_cv.csv", label="obs", score=classes, classes=classes)
    macro = ev.average("roc_auc", weighted_by="equal")["value"].item()
    assert macro == pytest.approx(0.8692636277122696, abs=1e-12)


def test_loans(reference):
    ev = fc.evaluate(
        reference / "loan_scores.csv", label="outcome", pos_label="default", score="p_default"
    )
    assert ev.metrics()["roc_auc"].item() == pytest.approx(0.6917108731135807, abs=1e-12)
    assert ev.confusion(at=0.5).select("tp", "fn", "fp", "tn").row(0) == (14336, 8335, 8148, 14523)
