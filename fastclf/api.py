"""The functions that users call."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import polars as pl

from fastclf.backends.abilities import Needs
from fastclf.backends.driver import Placement
from fastclf.engine.memory import parse_size
from fastclf.errors import InputError
from fastclf.evaluation import Evaluation
from fastclf.inputs.opening import open_source
from fastclf.inputs.request import Request, names
from fastclf.inputs.slicing import parse_keys, parse_slices
from fastclf.inputs.sources import Source
from fastclf.results.state import State

if TYPE_CHECKING:
    from fastclf.gate import Verdict

Names = str | Iterable[str]
Keys = str | pl.Expr | Iterable[Any] | None


def evaluate(
    data: Any,
    *,
    label: str | None = None,
    score: Names,
    by: Keys = None,
    slices: Keys = None,
    slice_bins: int = 5,
    weight: str | None = None,
    amount: str | None = None,
    pos_label: Any = None,
    higher_is_positive: bool | Mapping[str, bool] = True,
    from_logits: bool = False,
    missing: str = "raise",
    overall: bool = False,
    classes: Iterable[Any] | None = None,
    memory_limit: str | int | None = None,
    scheduler: Any = None,
    encoding: str | None = None,
    sheet: str | None = None,
    needs: Needs | None = None,
) -> Evaluation:
    """Sort each score column of a table once, within each segment.

    Args:
        data: A Polars DataFrame or LazyFrame; a pandas, PyArrow, DuckDB or other Arrow table; a
            Dask DataFrame; or a path, glob or folder.
        label: The column of true labels.
        score: One score column, or one for each model.
        by: Key columns, whose distinct values are the segments.
        weight: A column of sampling weights.
        pos_label: The positive label. Needed unless labels are Boolean, {0, 1} or {-1, 1}.
        higher_is_positive: False if low scores mean positive, as with a credit score.
        missing: `"drop"` leaves out rows with a null or NaN label, score or weight, and warns.
        overall: Also give rows for all segments pooled.
        classes: For one-vs-rest, the label that each score column predicts.
        memory_limit: A size such as `"1GB"`, past which the work goes through the disk. By
            default, the memory that the process may use.
        scheduler: A Dask client or scheduler address to run on.
        encoding: A text file's encoding, if it is not UTF-8.
        sheet: A workbook's sheet, if several have the columns.
        needs: What will be asked, so that a back end that cannot do it refuses before the work.

    >>> import fastclf as fc, polars as pl
    >>> df = pl.DataFrame({"y": [0, 1, 0, 1], "p": [1, 9, 7, 3], "shop": ["a", "a", "b", "b"]})
    >>> fc.evaluate(df, label="y", score="p", by="shop").metrics("roc_auc").rows()
    [('a', 'p', 2, 1, 1.0), ('b', 'p', 2, 1, 0.0)]
    """
    request = Request(
        names(score, "score"),
        label,
        parse_keys(by, "by"),
        weight,
        pos_label=pos_label,
        from_logits=from_logits,
        amount=amount,
        slices=parse_slices(slices),
        slice_bins=slice_bins,
        classes=() if classes is None else tuple(classes),
        higher_is_positive=higher_is_positive,
        missing=missing,
        overall=overall,
    )
    return _evaluate(open_source(data, encoding, sheet), request, memory_limit, scheduler, needs)


def evaluate_arrays(
    y_true: Any,
    y_score: Any,
    *,
    sample_weight: Any = None,
    pos_label: Any = None,
    higher_is_positive: bool = True,
    missing: str = "raise",
) -> Evaluation:
    """Evaluate lists, NumPy arrays, Series or CPU tensors. The model is called `"score"`.

    >>> import fastclf as fc
    >>> fc.evaluate_arrays([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]).metrics()["roc_auc"].item()
    0.75
    """
    request = Request(
        ("score",),
        "y_true",
        weight=None if sample_weight is None else "sample_weight",
        pos_label=pos_label,
        higher_is_positive=higher_is_positive,
        missing=missing,
    )
    arrays = {"y_true": y_true, "score": y_score, "sample_weight": sample_weight}
    return _evaluate(Source(arrays, "arrays"), request)


def evaluate_counts(
    data: Any,
    *,
    score: Names,
    positives: str,
    negatives: str,
    by: Keys = None,
    slices: Keys = None,
    slice_bins: int = 5,
    higher_is_positive: bool = True,
    missing: str = "raise",
    overall: bool = False,
    memory_limit: str | int | None = None,
    scheduler: Any = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Evaluation:
    """Evaluate rows that say how many positives and negatives have a score, which may repeat.

    Counts are frequencies: results, intervals too, are those of the rows they stand for. The other
    arguments are those of `evaluate`.

    >>> import fastclf as fc, polars as pl
    >>> df = pl.DataFrame({"s": [0.9, 0.1], "pos": [30, 10], "neg": [20, 40]})
    >>> ev = fc.evaluate_counts(df, score="s", positives="pos", negatives="neg")
    >>> ev.metrics("recall@0.5").row(0)
    ('s', 100, 40, 0.75)
    """
    request = Request(
        names(score, "score"),
        by_keys=parse_keys(by, "by"),
        slices=parse_slices(slices),
        slice_bins=slice_bins,
        counts=names([positives, negatives], "positives and negatives"),
        higher_is_positive=higher_is_positive,
        missing=missing,
        overall=overall,
    )
    return _evaluate(open_source(data, encoding, sheet), request, memory_limit, scheduler)


def check(evaluation: Evaluation, rules: Any) -> "Verdict":
    """Judge an evaluation by rules: a TOML file, or its `[[rule]]` tables as dictionaries.

    A rule fails where its metric is undefined, and if it matches no segment.

    >>> import fastclf as fc
    >>> ev = fc.evaluate_arrays([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    >>> fc.check(ev, [{"metric": "roc_auc", "min": 0.7}]).assert_passed()
    """
    if not isinstance(evaluation, Evaluation):
        raise InputError("check takes an Evaluation. Make one with fastclf.evaluate.")
    from fastclf.gate import judge

    return judge.check(evaluation.state, rules)


def _evaluate(
    source: Source,
    request: Request,
    memory_limit: str | int | None = None,
    scheduler: Any = None,
    needs: Needs | None = None,
) -> Evaluation:
    limit = None if memory_limit is None else parse_size(memory_limit)
    return Evaluation(State.of(source, request, Placement(limit, scheduler, needs or {})))
