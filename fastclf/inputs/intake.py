"""One batch of columns in; samples for the engine out, with findings that add up over batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fastclf.engine.keys import Scale
from fastclf.engine.rows import AMOUNTS, MAX_ROWS, NO_WEIGHTS, Sample
from fastclf.engine.types import Array, BoolArray, IntArray
from fastclf.errors import InputError
from fastclf.inputs import checks, decisions, labels, numbers, slicing
from fastclf.inputs.columns import (
    Column,
    as_column,
    as_floats,
    keep,
)
from fastclf.inputs.findings import LOST_ROWS, Findings
from fastclf.inputs.matrix import class_columns
from fastclf.inputs.request import GROUP, Request
from fastclf.inputs.scores import sortable

NO_KEYS = pl.DataFrame()


class Batch(NamedTuple):
    """One sample for each model (none if there are faults, or no rows), and their keys.

    `origin` is each sample row's row in the input, where the two differ. With classes, a last
    sample holds their `decisions`, and `repeats` says which row each is of, if any is repeated.
    """

    findings: Findings
    samples: Sequence[Sample] = ()
    keys: pl.DataFrame = NO_KEYS
    origin: Array | None = None
    repeats: IntArray | None = None


def examine(data: Any, request: Request) -> Findings:
    """What `intake` would find, without making anything of the rows."""
    columns, _, usable, findings = _checked(data, request)
    if request.label is not None and findings.used and not findings.faults:
        column = columns[request.label]
        findings.labels = labels.census(column if usable is None else keep(column, usable))[1]
    return findings


def intake(data: Any, request: Request) -> Batch:
    """Validate and convert the columns that `request` names. `data[name]` gives each."""
    columns, keys, usable, findings = _checked(data, request)
    if not findings.rows:
        return Batch(findings)
    frame = pl.DataFrame(keys) if keys else NO_KEYS
    origin = None if usable is None else np.flatnonzero(usable)
    if usable is not None and (request.by or request.slices):
        unused = frame.drop(GROUP, strict=False).filter(~usable)
        findings.unused_keys = [unused.group_by(pl.all()).len(LOST_ROWS)]
    if findings.faults or not findings.used:
        return Batch(findings)
    if usable is not None:
        columns = {name: keep(column, usable) for name, column in columns.items()}
        frame = frame.filter(usable) if keys else frame

    scores = [
        sortable(columns[name], direction, request.from_logits)
        for name, direction in zip(request.score_names, request.directions, strict=True)
    ]
    if request.counts:
        samples, rows = _from_counts(columns, scores, request, findings)
        origin = rows if origin is None else origin[rows]
        return Batch(findings, samples, frame[rows] if keys else frame, origin)
    if request.label is None:
        outcomes = [np.zeros(findings.used, np.uint8)] * len(scores)
    else:
        outcomes, findings.labels = labels.encode(columns[request.label], request)
        if blanks := labels.blanks(findings.labels, request):
            # Blank text is a missing label. It shows only in the census, so start again.
            return intake(data.with_columns(data[request.label].replace(blanks, None)), request)
    weights = NO_WEIGHTS if request.weight is None else as_floats(columns[request.weight])
    payloads = {}
    if request.amount is not None:
        amounts = as_floats(columns[request.amount])
        payloads[AMOUNTS] = amounts * weights if len(weights) else amounts
    pairs = zip(outcomes, scores, strict=True)
    samples = [Sample(y, *score, weights, payloads=payloads) for y, score in pairs]
    if not request.classes:
        return Batch(findings, samples, frame, origin)
    verdicts, repeats = decisions.decide(samples)
    return Batch(findings, [*samples, verdicts], frame, origin, repeats)


def _checked(
    data: Any, request: Request
) -> tuple[dict[str, Column], dict[str, pl.Series], BoolArray | None, Findings]:
    """The columns, the keys, the rows that can be used (None for all), and what was found."""
    columns, keys = _columns(data, request), slicing.key_columns(data, request)
    findings = Findings(rows=numbers.check_lengths(columns | {s.name: s for s in keys.values()}))
    if findings.rows * (2 if request.counts else 1) > MAX_ROWS:
        raise InputError(
            f"{findings.rows:,} rows are more than one in-memory evaluation can number. "
            "Pass a LazyFrame or a path, which is evaluated in parts."
        )
    usable = checks.inspect(columns, keys.get(GROUP), request, findings) if findings.rows else None
    findings.used = findings.rows if usable is None else int(np.count_nonzero(usable))
    return columns, keys, usable, findings


def _columns(data: Any, request: Request) -> dict[str, Column]:
    names = dict.fromkeys(name for name in (request.label, *request.numbers) if name is not None)
    if not request.has_matrix:
        return {name: as_column(data[name], name, graded=name in request.scores) for name in names}
    columns = {name: as_column(data[name], name) for name in names if name not in request.scores}
    return columns | class_columns(data[request.scores[0]], request)


def _from_counts(
    columns: dict[str, Column],
    scores: Sequence[tuple[Array, Scale]],
    request: Request,
    findings: Findings,
) -> tuple[list[Sample], IntArray]:
    """Each row of counts becomes a positive row and a negative one, where it has any."""
    counts = np.concatenate([as_floats(columns[name]) for name in request.counts])
    cells = np.flatnonzero(counts)
    rows, weights = cells % findings.used, counts[cells]
    outcomes = (cells < findings.used).view(np.uint8)
    # `counts()` writes numbers of rows as integers, and sums of weights, even whole, as floats.
    is_ours = (request.scores, request.counts) == (("score",), ("positives", "negatives"))
    are_floats = all(getattr(columns[name].dtype, "kind", "") == "f" for name in request.counts)
    findings.fractional = (is_ours and are_floats) or bool((weights != np.floor(weights)).any())
    samples = [Sample(outcomes, s[rows], scale, weights, frequencies=True) for s, scale in scores]
    return samples, rows
