import json
from xml.etree import ElementTree

import polars as pl
import pytest

import fastclf as fc
from tests.support import synthetic

ODD = "a|b<i>\x01"
LONELY = synthetic(4).with_columns(g=pl.lit(ODD), y=False)  # its AUC is undefined
DATA = pl.concat([synthetic(3000).with_columns(pl.col("g").cast(pl.String)), LONELY])
AUC = {"metric": "roc_auc"}


@pytest.fixture(scope="module")
def ev():
    return fc.evaluate(DATA, label="y", score=["a", "b"], by="g")  # AUCs near 0.86 and 0.76


@pytest.mark.parametrize(
    ("rule", "passes"),
    [
        ({"min": 0.7}, True),
        ({"min": 0.8}, False),
        ({"min": 0.8, "model": "a"}, True),
        ({"min": 0.7, "max": 0.8}, False),
        ({"min": 0.0, "scope": "segments"}, False),
        ({"min": 0.7, "min_rows": 10}, True),
        ({"min": 0.7, "min_positives": 1}, True),
        ({"min": 0.0, "min_rows": 10**6}, False),
        ({"min": 0.7, "where": {"g": [0, "1"]}}, True),
        ({"min": 0.0, "where": {"g": ["0", "nowhere"]}}, False),
        ({"min": 0.0, "where": {"g": ["0", ODD]}, "min_rows": 10}, False),
        ({"min": 0.0, "where": {"g": []}}, False),
        ({"baseline": "b"}, True),
        ({"baseline": "a", "margin": 0.05}, False),
        ({"baseline": "a", "margin": 0.2}, True),
        ({"baseline": "a", "margin": 0.9, "scope": "segments"}, False),
        ({"baseline": "b", "metric": "brier"}, True),
        ({"baseline": "a", "metric": "brier"}, False),
        ({"metric": "precision@2", "min": 0.0}, False),
    ],
    ids=str,
)
def test_rules(ev, rule, passes):
    assert fc.check(ev, [AUC | rule]).passed is passes


def test_a_margin_is_judged_on_the_interval_not_the_estimate(ev):
    found = (
        fc.evaluate(DATA, label="y", score=["a", "b"])
        .compare("roc_auc", baseline="a")
        .row(0, named=True)
    )
    for margin, passes in ((1e-4 - found["difference"], False), (1e-4 - found["lower"], True)):
        assert bool(fc.check(ev, [AUC | {"baseline": "a", "margin": margin}])) is passes


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([], "no rules"),
        ({"rules": [AUC]}, "Did you mean 'rule'"),
        ([AUC | {"mni": 0.5}], "Rule 1: Unknown key.*Did you mean 'min'"),
        ([AUC], "either min"),
        ([{"min": 1}], "no metric"),
        ([{"metric": "auc", "min": 1}], "Did you mean 'roc_auc'"),
        ([AUC | {"min": "0.5"}], "min must be of type"),
        ([AUC | {"min": float("nan")}], "min must be of type"),
        ([AUC | {"min": 0.5, "margin": 0.1}], "only applies with a baseline"),
        ([AUC | {"baseline": "a", "margin": -0.1}], "0 or more"),
        ([AUC | {"baseline": "c"}], "Unknown model 'c'"),
        ([AUC | {"min": 0.5, "scope": "each"}], "scope must be"),
        ([AUC | {"min": 0.5, "where": {"region": "north"}}], "Unknown key in where: 'region'"),
        (
            {"data": {"higher_is_positive": False}, "rule": [AUC | {"min": 0}]},
            "evaluation has True",
        ),
        ("nowhere.toml", "Cannot read the rules"),
    ],
)
def test_bad_rules(ev, rules, message):
    with pytest.raises(fc.InputError, match=message):
        fc.check(ev, rules)


def test_rules_that_cannot_apply():
    with pytest.raises(fc.InputError, match="no `by` keys"):
        fc.check(fc.evaluate(DATA, label="y", score="a"), [AUC | {"min": 0, "scope": "segments"}])


def test_every_format_tells_the_same_story(ev):
    rules = [
        AUC | {"min": 0.7},
        AUC | {"min": 0.7, "scope": "segments"},
        AUC | {"min": 0, "min_rows": 10**6},
    ]
    verdict = fc.check(ev, rules)
    found = json.loads(verdict.to_json())
    assert [found["passed"], *(rule["passed"] for rule in found["rules"])] == [
        False,
        True,
        False,
        False,
    ]
    assert found["rules"][1]["results"][-1] == {
        "segment": {"g": ODD},
        "model": "b",
        "n": 4,
        "value": None,
        "status": "undefined",
    }
    assert found["rules"][2]["skipped"] == 8
    junit = ElementTree.fromstring(verdict.to_junit())
    assert (junit.get("tests"), junit.get("failures"), len(junit.findall(".//failure"))) == (
        "12",
        "3",
        3,
    )
    assert r"a\|b&lt;i>\\x01" in verdict.to_markdown()
    with pytest.raises(AssertionError, match="FAIL: 1 of 3 rules passed"):
        verdict.assert_passed()
