"""Find what is wrong with the values of one batch, and which of its rows can be used."""

import numpy as np
import polars as pl

from fastclf.engine.types import Array, BoolArray
from fastclf.inputs import numbers
from fastclf.inputs.columns import (
    Column,
    as_floats,
    check_numeric,
    missing_rows,
)
from fastclf.inputs.faults import Fault
from fastclf.inputs.findings import Findings
from fastclf.inputs.request import Request

MAX_AMOUNT = 1e18  # times any weight, it stays finite
MAX_COUNT = 2.0**53


def inspect(
    columns: dict[str, Column], group: pl.Series | None, request: Request, findings: Findings
) -> BoolArray | None:
    """Record what is wrong with the values. Returns the rows to use, or None for all."""
    gaps: dict[str, BoolArray] = {}
    absent: list[BoolArray] = []
    outside: dict[str, tuple[Array, int, int]] = {}
    scores = set(request.score_names)
    groups = [] if group is None else [(group.name, group)]
    for name, column in (*columns.items(), *groups):
        nans, is_graded = 1, isinstance(column.dtype, pl.Enum) and name in scores
        if is_graded:
            remedy = "Probability metrics need numbers."
            findings.improbable.append(Fault(name, "is a grade", remedy, len(column), 0, column[0]))
        elif name in scores or name in request.numbers:
            check_numeric(column)
            values = as_floats(column) if isinstance(column, pl.Series) else column
        if name in scores and not is_graded:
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
            nans, zeros, faults = numbers.check_weights(values, name)
            findings.faults += faults
            absent += [] if zeros is None else [zeros]
        if nans and (nulls := missing_rows(column)) is not None:
            gaps[name] = nulls
            if request.missing == "raise":
                first = int(nulls.argmax())
                example = column[first] if isinstance(column, pl.Series) else column.item(first)
                remedy = "Fix those rows, or pass missing='drop' to leave them out."
                rows = int(nulls.sum())
                findings.faults.append(Fault(name, "is null or NaN", remedy, rows, first, example))

    missing = unused = np.logical_or.reduce([*gaps.values()]) if gaps else None
    if missing is not None:
        unscored = np.logical_and.reduce([gaps.get(name, missing & False) for name in scores])
        findings.scored = int(np.sum(missing > unscored))
        findings.gaps = {name for name, nulls in gaps.items() if (nulls > unscored).any()}
    findings.dropped = 0 if missing is None else int(missing.sum())
    if len(absent) == max(len(request.counts), 1):  # a row of no weight is as if absent
        weightless = np.logical_and.reduce(absent)
        unused = weightless if missing is None else weightless | missing
    for name, (values, rows, first) in outside.items():
        if unused is not None:
            _, rows, first = numbers.outliers(np.where(unused, 0, values), 0.0, 1.0)
        findings.improbable += [numbers.improbable(values, name, rows, first)] if rows else []
    return None if unused is None else ~unused
