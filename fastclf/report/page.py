"""Fill the template and write it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
import vl_convert
from altair.utils.schemapi import debug_mode
from markupsafe import Markup

from fastclf.inputs.request import names
from fastclf.output import atomic, text
from fastclf.report.content import THIN, Content
from fastclf.results.state import State
from fastclf.version import __version__

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fastclf.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _svg(chart: Any) -> Markup:
    """Drawn here rather than in the browser, so that the page prints, and reads without scripts."""
    return Markup(vl_convert.vegalite_to_svg(chart.to_dict(validate=False), allowed_base_urls=[]))


_TEMPLATES.filters |= {"svg": _svg, "cell": text.cell, "cells": text.cells}


def write_report(
    state: State,
    path: Path,
    title: str | None = None,
    baseline: str | None = None,
    metrics: str | Iterable[str] = (),
) -> Path:
    atomic.check_target(path, state.files)
    content = Content(state, names(metrics, "metrics"), baseline)
    with debug_mode(False):  # Altair would check each of our charts against its schema
        page = _TEMPLATES.get_template("template.html").render(
            title=title or "Classifier evaluation", report=content, version=__version__, thin=THIN
        )
    with atomic.replacing(path) as out:
        out.write(page.encode())
    return path
