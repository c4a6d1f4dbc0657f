import json
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest

import fastclf as fc
from tests.support import assert_same, engine, python, synthetic

CHARTS = ["roc", "pr", "gains", "lift", "ks", "confusion", "thresholds", "calibration", "segments"]
NAMES = ["</script><b>", "서울", "a.b['c']"]


@pytest.fixture(scope="module")
def ev():
    data = synthetic().with_columns(pl.col("g").replace_strict(range(3), NAMES))
    return fc.evaluate(
        data.rename({"g": "shop.id", "b": 'b"[1]'}),
        label="y",
        score=["a", 'b"[1]'],
        by="shop.id",
        overall=True,
    )


def rows(chart):
    return pl.DataFrame(
        [row for values in chart.to_dict()["datasets"].values() for row in values],
        infer_schema_length=None,
    )


@pytest.mark.parametrize("name", CHARTS)
def test_each_chart_draws_every_model_and_segment_as_typed(ev, name, tmp_path):
    chart = getattr(ev.plot, name)()
    chart.save(tmp_path / "chart.svg")
    shown = "\n".join(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert all(text in shown for text in [*NAMES, 'b"[1]', "all segments"])
    assert name in ("calibration", "segments") or '"title": "threshold"' in chart.to_json()
    assert name != "confusion" or ("actual" in shown and "predicted" in shown)


def test_png(ev, tmp_path):
    ev.plot.roc().save(tmp_path / "roc.png")
    assert (tmp_path / "roc.png").read_bytes().startswith(b"\x89PNG")


def test_the_numbers_drawn():
    plot = fc.evaluate_arrays([1, 0, 0, 0, 1, 0, 0, 0], [8, 7, 6, 5, 4, 3, 2, 1]).plot
    perfect = rows(plot.gains()).filter(guide="perfect")
    assert perfect.select("cumulative_fraction", "cumulative_capture_rate").rows() == [
        (0, 0),
        (0.25, 1),
        (1, 1),
    ]
    by_bin = rows(plot.lift(4, cumulative=False))
    assert by_bin["lift"].to_list() == [2, 0, 2, 0, 1, 1, 1, 1, 4, 0, 0, 0]
    assert rows(plot.lift(4, cumulative=True)).filter(guide="perfect")[
        "cumulative_lift"
    ].to_list() == pytest.approx([4, 2, 4 / 3, 1])
    assert rows(plot.ks()).drop_nulls("ks").select("at", "ks").rows() == [("8", 0.5)]
    cells = rows(plot.confusion(at=4)).select("actual", "predicted", "count").rows()
    assert sorted(cells) == [
        ("negative", "negative", 3),
        ("negative", "positive", 3),
        ("positive", "negative", 0),
        ("positive", "positive", 2),
    ]


@pytest.mark.parametrize("name", CHARTS)
def test_large_data_and_many_segments_make_small_charts_that_say_so(name):
    data = synthetic(100_000).with_columns(g=np.random.default_rng(0).zipf(1.3, 100_000))
    spec = json.dumps(
        getattr(fc.evaluate(data, label="y", score=["a", "b"], by="g").plot, name)().to_dict()
    )
    assert len(spec) < 1_000_000
    assert f"largest of {data['g'].n_unique():,} segments" in spec


@pytest.mark.parametrize("name", CHARTS)
def test_one_class_and_infinite_scores_still_draw(name):
    scores = [0.1, 0.5] if name == "calibration" else [-np.inf, 0.5]
    assert json.dumps(
        getattr(fc.evaluate_arrays([0, 0], scores).plot, name)().to_dict(), allow_nan=False
    )


@pytest.mark.parametrize("limit", [None, 1])
def test_a_choice_of_segments_keeps_their_results(limit, monkeypatch):
    monkeypatch.setattr("fastclf.backends.budget.PART_ROWS", range(100, 101))
    with engine(40):
        ev = fc.evaluate(
            synthetic(segments=9), label="y", score="a", by="g", weight="w", memory_limit=limit
        )
    some = fc.Evaluation(ev.state.only(np.array([1, 2, 5, 7])).only(np.array([0, 1, 3])))
    for ask in (lambda e: e.metrics(), lambda e: e.roc(), lambda e: e.intervals("roc_auc")):
        assert_same(ask(some), ask(ev).filter(pl.col("g").is_in([1, 2, 7])))


def test_a_missing_extra_gives_the_install_hint():
    code = "import sys, fastclf; sys.modules['altair'] = None; "
    code += "fastclf.evaluate_arrays([0, 1], [1, 2]).plot"
    assert 'pip install ".[plot]"' in python(code, check=False).stderr
