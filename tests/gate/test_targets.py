"""Selecting nobody makes no mistakes, and must pass no rule for that."""

import pytest

import fastclf as fc


@pytest.mark.parametrize("point", ["precision", "overall.precision"])
def test_a_precision_that_cannot_be_reached_fails(point):
    ev = fc.evaluate_arrays([0, 1, 0, 1], [0.9, 0.8, 0.7, 0.1])
    verdict = fc.check(ev, [{"metric": f"fpr@{point}=0.95", "max": 0.1}])
    assert not verdict
    assert "no threshold reaches that precision" in str(verdict)
    assert fc.check(ev, [{"metric": f"recall@{point}=0.5", "min": 0.5}])
