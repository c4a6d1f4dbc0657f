import os
import shutil

import polars as pl
import pytest
from playwright.sync_api import sync_playwright

import fastclf as fc
from tests.support import assert_same, synthetic

NAMES = ["</script><b>", "서울", "two  spaces &amp;"]
MODEL = "</script><img src=x>"
DATA = (
    synthetic(900)
    .with_columns(
        pl.when(pl.int_range(900) < 5)
        .then(pl.lit("tiny"))
        .otherwise(pl.col("g").replace_strict(range(3), NAMES))
        .alias("g")
    )
    .rename({"b": MODEL})
)


def test_in_a_browser(tmp_path):
    if not (browser_path := os.environ.get("FASTCLF_CHROMIUM") or shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    ev = fc.evaluate(DATA, label="y", score=["a", MODEL], by="g")
    url = ev.report(tmp_path / "report.html", title="<i>May</i>").as_uri()
    complaints, requests = [], []
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=browser_path) as browser,
    ):
        page = browser.new_page(offline=True)
        for event in ("console", "pageerror"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        assert page.inner_text("h1") == "<i>May</i>"
        assert page.locator("b, i, img").count() == 0
        assert all(name in page.inner_text("#weakest table") for name in [*NAMES, MODEL])
        assert "tiny" in page.inner_text("#thin")
        assert page.locator("#charts svg").count() == 8

        pooled = fc.evaluate(DATA, label="y", score="a")
        interval = pooled.intervals("roc_auc").row(0, named=True)
        assert f"{interval['lower']:.4f} to {interval['upper']:.4f}" in page.inner_text("#headline")
        assert "delong" in page.inner_text("#comparison")
        slider = page.locator(".slider").first
        slider.locator("input").fill("40")
        at, *cells = (
            slider.locator(f"[data-show={n}]").inner_text() for n in ("at", "tp", "fp", "fn", "tn")
        )
        assert pooled.confusion(at=at).row(0)[1:] == (float(at), *map(int, cells))

        page.emulate_media(media="print")
        page.set_viewport_size({"width": 700, "height": 1000})
        assert page.evaluate("document.documentElement.scrollWidth") <= 700
    assert (complaints, requests) == ([], [url])


@pytest.mark.parametrize("weight", [None, "w"])
def test_pooling_later_equals_pooling_at_once(weight):
    late, early = (
        fc.evaluate(synthetic(), label="y", score=["a", "b"], by=by, weight=weight)
        for by in ("g", None)
    )
    assert_same(
        fc.Evaluation(late.state.pooled()).compare(baseline="a", resamples=9),
        early.compare(baseline="a", resamples=9),
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"score": ["a", MODEL], "memory_limit": 1, "overall": True, "by": "g"},
            "pairing models needs all rows",
        ),
        ({"score": ["a", MODEL], "classes": [True, False]}, "Classes cannot be compared"),
        (
            {"score": "k", "higher_is_positive": False, "weight": "w", "by": "a"},
            "No segment has enough data",
        ),
    ],
)
def test_what_cannot_be_shown_is_explained(tmp_path, options, expected):
    assert expected in fc.evaluate(DATA, label="y", **options).report(
        tmp_path / "r.html"
    ).read_text("utf-8")


def test_it_neither_overwrites_its_input_nor_mixes_models(tmp_path):
    DATA.write_csv(path := tmp_path / "data.csv")
    with pytest.raises(fc.InputError, match="is an input"):
        fc.evaluate(path, label="y", score="a").report(path)
    with pytest.raises(fc.InputError, match="mix the rows of different values of 'model'"):
        fc.evaluate(DATA.rename({"k": "model"}), label="y", score="a", by="model").report(
            tmp_path / "r.html"
        )
