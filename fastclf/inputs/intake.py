"""One batch of columns in; samples for the engine out, with findings that add up over batches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fastclf.engine.rows import AMOUNTS, MAX_ROWS, NO_WEIGHTS, Sample
from fastclf.engine.types import Array, BoolArray
from fastclf.errors import InputError, warn
from fastclf.inputs import labels, numbers, slicing
from fastclf.inputs.columns import (
    Column,
    as_column,
    as_floats,
    check_numeric,
    keep,
    missing_rows,
)
from fastclf.inputs.faults import Fault, add_faults
from fastclf.inputs.request import Request
from fastclf.inputs.scores import sortable

MAX_AMOUNT = 1e18  # times any weight, it stays finite
MAX_COUNT = 2.0**53


@dataclass
class Findings:
    """What validation saw. Nothing is judged until `verdict`, when all batches are in."""

    rows: int = 0
    dropped: int = 0
    used: int = 0
    unlabelled: int = 0  # of the dropped rows, those that lack only a label
    faults: list[Fault] = field(default_factory=list)
    improbable: list[Fault] = field(default_factory=list)  # faults only for probability metrics
    labels: Counter[Any] = field(default_factory=Counter)
    fractional: bool = False  # whether counts are sums of weights, and no numbers of rows
    unused_keys: list[pl.DataFrame] = field(default_factory=list)  # of rows that were left out
    whole_column_key: str | None = None  # an expression that a batch alone cannot work out
    batches: int = 1

    def __add__(self, later: "Findings") -> "Findings":
        return Findings(
            self.rows + later.rows,
            self.dropped + later.dropped,
            self.used + later.used,
            self.unlabelled + later.unlabelled,
            add_faults(self.faults, later.faults, self.rows),
            add_faults(self.improbable, later.improbable, self.rows),
            Counter(dict((self.labels + later.labels).most_common(labels.MOST_LABELS + 1))),
            self.fractional or later.fractional,
            self.unused_keys + later.unused_keys,
            self.whole_column_key or later.whole_column_key,
            self.batches * bool(self.rows) + later.batches * bool(later.rows),
        )

    def verdict(self, request: Request) -> None:
        """Raise for the first thing wrong, and warn of rows dropped."""
        if self.faults:
            raise self.faults[0].error()
        if self.whole_column_key and self.batches > 1:
            raise InputError(
                f"The key {self.whole_column_key!r} depends on other rows, and this job runs in "
                "parts. Add it to the data as a column first."
            )
        if not self.rows:
            raise InputError("The data has no rows. Check the filter or file that produced it.")
        if self.dropped == self.rows:
            raise InputError(f"No rows are left: all {self.rows:,} have a null or NaN value.")
        if not self.used:
            raise numbers.no_weight(request.weight or " + ".join(request.counts))
        if request.label is not None:
            labels.check(self.labels, request)
        if self.dropped:
            warn(f"Dropped {self.dropped:,} of {self.rows:,} rows for a null or NaN value.")

    def check_probabilities(self, request: Request, use: str) -> None:
        if reason := self.why_no_probabilities(request, use):
            raise InputError(reason)

    def why_no_probabilities(self, request: Request, use: str) -> str | None:
        if self.improbable:
            return str(self.improbable[0].error())
        if not all(request.directions):
            other = "-score" if request.from_logits else "1 - score"
            return (
                f"{use} needs the probability of the positive class, but higher_is_positive is "
                f"False. Evaluate {other} instead."
            )
        return None


class Batch(NamedTuple):
    """One sample for each score column (none if there are faults, or no rows), and their keys.

    `origin` is each sample row's row in the input, where the two differ.
    """

    findings: Findings
    samples: Sequence[Sample] = ()
    keys: pl.DataFrame = pl.DataFrame()
    origin: Array | None = None


def intake(data: Any, request: Request) -> Batch:
    """Validate and convert the columns that `request` names. `data[name]` gives each."""
    wanted = dict.fromkeys(
        ([request.label] if request.label is not None else []) + [*request.numbers]
    )
    columns = {name: as_column(data[name], name) for name in wanted}
    keys = slicing.key_columns(data, request)
    findings = Findings(rows=numbers.check_lengths(columns | keys))
    if findings.rows * (2 if request.counts else 1) > MAX_ROWS:
        raise InputError(
            f"{findings.rows:,} rows are more than one in-memory evaluation can number. "
            "Pass a LazyFrame or a path, which is evaluated in parts."
        )
    if not findings.rows:
        return Batch(findings)
    findings.whole_column_key = slicing.looks_past_its_row(data, request)
    usable = _inspect(columns, request, findings)
    frame = pl.DataFrame(keys)
    if usable is not None and keys:
        findings.unused_keys = [frame.filter(~usable).unique()]
    origin = None if usable is None else np.flatnonzero(usable)
    findings.used = findings.rows if origin is None else len(origin)
    if findings.faults or not findings.used:
        return Batch(findings)
    if usable is not None:
        columns = {name: keep(column, usable) for name, column in columns.items()}
        frame = frame.filter(usable) if keys else frame

    scores = [
        sortable(columns[name], direction, request.from_logits)
        for name, direction in zip(request.scores, request.directions, strict=True)
    ]
    weights = NO_WEIGHTS if request.weight is None else as_floats(columns[request.weight])
    payloads = {}
    if request.amount is not None:
        amounts = as_floats(columns[request.amount])
        payloads[AMOUNTS] = amounts * weights if len(weights) else amounts
    if not request.labelled:
        outcomes = [np.zeros(findings.used, np.uint8)] * len(scores)
    elif request.label is not None:
        outcomes, findings.labels = labels.encode(columns[request.label], request)
        if blanks := labels.blanks(findings.labels, request):
            return intake(data.with_columns(data[request.label].replace(blanks, None)), request)
    else:  # each row of counts becomes a positive row and a negative one, where it has any
        counts = np.concatenate([as_floats(columns[name]) for name in request.counts])
        cells = np.flatnonzero(counts)
        rows = cells % findings.used
        outcomes = [(cells < findings.used).view(np.uint8)] * len(scores)
        weights = counts[cells]
        findings.fractional = bool((weights != np.floor(weights)).any()) or _are_saved_weights(
            columns, request
        )
        scores = [(values[rows], scale) for values, scale in scores]
        frame = frame[rows] if keys else frame
        origin = rows if origin is None else origin[rows]
    samples = [
        Sample(y, *s, weights, payloads=payloads, frequencies=bool(request.counts))
        for y, s in zip(outcomes, scores, strict=True)
    ]
    return Batch(findings, samples, frame, origin)


def _are_saved_weights(columns: dict[str, Column], request: Request) -> bool:
    """`counts()` writes numbers of rows as integers, and sums of weights, even whole, as floats."""
    if (request.scores, request.counts) != (("score",), ("positives", "negatives")):
        return False
    return all(getattr(columns[name].dtype, "kind", "") == "f" for name in request.counts)


def _inspect(columns: dict[str, Column], request: Request, findings: Findings) -> BoolArray | None:
    """Record what is wrong with the values. Returns the rows to use, or None for all."""
    gaps: dict[str, BoolArray] = {}
    absent: list[BoolArray] = []
    outside: dict[str, tuple[Array, int, int]] = {}
    for name, column in columns.items():
        nans, is_graded = 1, isinstance(column.dtype, pl.Enum) and name in request.scores
        if is_graded:
            remedy = "Probability metrics need numbers."
            findings.improbable.append(Fault(name, "is a grade", remedy, len(column), 0, column[0]))
        elif name in request.numbers:
            check_numeric(column)
            values = as_floats(column) if isinstance(column, pl.Series) else column
        if name in request.scores and not is_graded:
            nans, rows, first = numbers.outliers(values, 0.0, 1.0)
            outside |= {name: (values, rows, first)} if rows and not request.from_logits else {}
        if name == request.amount:
            nans, rows, first = numbers.outliers(values, 0.0, MAX_AMOUNT)
            if rows:
                cause, remedy = f"is negative or above {MAX_AMOUNT:g}", "Fix those amounts."
                findings.faults.append(Fault(name, cause, remedy, rows, first, values.item(first)))
        if name in request.counts:
            _, rows, first = numbers.outliers(values, -np.inf, MAX_COUNT)
            if rows:
                cause, remedy = "is above 2**53", "Larger counts are not exact. Scale them down."
                findings.faults.append(Fault(name, cause, remedy, rows, first, values.item(first)))
        if name == request.weight or name in request.counts:
            nans, odd, _ = numbers.outliers(values, numbers.SMALLEST, numbers.MAX_WEIGHT)
            if odd:
                findings.faults += numbers.weight_faults(as_floats(values), name)
                absent.append(values == 0)
        if nans and (nulls := missing_rows(column)) is not None:
            gaps[name] = nulls
            if request.missing == "raise":
                first = int(nulls.argmax())
                example = column[first] if isinstance(column, pl.Series) else column.item(first)
                remedy = "Fix those rows, or pass missing='drop' to leave them out."
                rows = int(nulls.sum())
                findings.faults.append(Fault(name, "is null or NaN", remedy, rows, first, example))

    missing = unused = np.logical_or.reduce([*gaps.values()]) if gaps else None
    if request.label in gaps:
        others = [nulls for name, nulls in gaps.items() if name != request.label]
        findings.unlabelled = int(np.sum(gaps[request.label] > np.logical_or.reduce(others)))
    findings.dropped = 0 if missing is None else int(missing.sum())
    if len(absent) == max(len(request.counts), 1):  # a row of no weight is as if absent
        weightless = np.logical_and.reduce(absent)
        unused = weightless if missing is None else weightless | missing
    for name, (values, rows, first) in outside.items():
        if unused is not None:
            _, rows, first = numbers.outliers(np.where(unused, 0, values), 0.0, 1.0)
        findings.improbable += [numbers.improbable(values, name, rows, first)] if rows else []
    return None if unused is None else ~unused
