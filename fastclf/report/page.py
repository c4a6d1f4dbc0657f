"""Gather the sections, fill the template and write it."""

from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from altair.utils.schemapi import debug_mode

from fastclf.errors import InputError, warn
from fastclf.inputs.request import names
from fastclf.output import atomic
from fastclf.report import (
    axis,
    calibration,
    changes,
    classes,
    cutoffs,
    overall,
    segments,
    settings,
    weakness,
)
from fastclf.report.renderer import renderer
from fastclf.report.subject import Subject
from fastclf.results.state import State

SECTIONS = (
    overall.headline,
    overall.comparison,
    classes.matrix,
    cutoffs.charts,
    calibration.calibration,
    changes.changes,
    weakness.weak,
    segments.largest,
    cutoffs.sliders,
    cutoffs.deciles,
    settings.settings,
)
NO_CHARTS = (
    "The charts are left out, because their renderer stopped. It cannot start under a limit on "
    "virtual memory, such as `ulimit -v`."
)

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FunctionLoader(
        lambda name: resources.files("fastclf.report").joinpath(name).read_text("utf-8")
    ),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def check_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm", ""):
        raise InputError(
            f"A report is an HTML page, so {path.name!r} would not open. Name it "
            f"{path.with_suffix('.html').name!r}. For a PDF, print the page from a browser."
        )


def write_report(
    state: State,
    path: Path,
    title: str | None = None,
    baseline: str | None = None,
    metrics: str | Iterable[str] = (),
    over: str | None = None,
    reference: Any = None,
) -> Path:
    atomic.check_target(path, state.files)
    check_path(path)
    followed, sections = axis.choose(state, over, reference), []
    with renderer() as draw, debug_mode(False):  # else Altair checks each chart against its schema
        subject = Subject(state, names(metrics, "metrics"), baseline, followed)
        for section in (section for make in SECTIONS for section in make(subject)):
            section.charts = [draw(chart) for chart in section.charts]
            sections.append(section)
    for section in sections:
        section.charts = [svg.result() for svg in section.charts]
        if not all(section.charts):
            section.charts, section.notes = [], [NO_CHARTS, *section.notes]
    if any(NO_CHARTS in section.notes for section in sections):
        warn(NO_CHARTS)
    page = _TEMPLATES.get_template("template.html").render(
        title=title or "Classifier evaluation",
        summary=settings.summary(subject),
        sections=sections,
        weighted=subject.weighted,
    )
    with atomic.replacing(path) as out:
        out.write(page.encode())
    return path
