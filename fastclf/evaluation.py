"""The `Evaluation` that users hold. Its methods check their arguments and hand over."""

import html
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from fastclf import memory, summaries, uncertainty
from fastclf.engine.ranking import Ranked
from fastclf.engine.table import Confusion
from fastclf.engine.types import Array
from fastclf.errors import InputError, check_choice
from fastclf.inputs.request import names as column_names
from fastclf.layout import Layout, Piece
from fastclf.measures import Measure, best, compute, curves, resolve, tables
from fastclf.measures.best import Payoff, Selection
from fastclf.measures.bins import ByWeight
from fastclf.measures.lines import Cell, Lines, Scores, Whole, as_counts, in_batches
from fastclf.measures.names import confusion_formula
from fastclf.measures.points import parse_point
from fastclf.measures.registry import reduce_each

if TYPE_CHECKING:
    from fastclf.plot import Plot

DEFAULT_METRICS = ("roc_auc", "gini", "average_precision", "ks", "lift@top=0.1")


class Evaluation:
    """Scores sorted once, ready for any question. Made by `evaluate` and its siblings.

    Every method returns a Polars DataFrame that starts with the `by` columns and then `model`,
    sorted by keys (nulls last) and then by model. An undefined value is null.
    """

    def __init__(
        self,
        layout: Layout,
        origin: str,
        clusters: Callable[[Any], Array] | None = None,
        memory_limit: int | None = None,
    ) -> None:
        self._layout, self._origin = layout, origin
        self._clusters, self._memory_limit = clusters, memory_limit
        self._files: Sequence[Path] = ()

    def metrics(self, *names: str) -> pl.DataFrame:
        """`n`, `positives` and one column for each metric named.

        >>> import fastclf as fc
        >>> ev = fc.evaluate_arrays([1, 0, 1, 0], [0.9, 0.8, 0.7, 0.1])
        >>> ev.metrics("roc_auc", "recall@k=1").row(0, named=True)
        {'model': 'score', 'n': 4, 'positives': 2, 'roc_auc': 0.75, 'recall@k=1': 0.5}
        """
        measures, layout = self._measures(names), self._layout

        def lines(ranked: Ranked) -> Lines:
            pos, neg = ranked.sizes
            whole = not layout.findings.fractional
            columns = {"n": as_counts(pos + neg, whole), "positives": as_counts(pos, whole)}
            if layout.request.weight is not None:
                pos, neg = ranked.totals
                columns |= {"total_weight": pos + neg, "positive_weight": pos}
            values = compute([measure.recipe for measure in measures], ranked)
            return Lines(columns | {m.name: v for m, v in zip(measures, values, strict=True)})

        return layout.each(lines)

    def confusion(self, at: Any = None, metrics: str | Iterable[str] = ()) -> pl.DataFrame:
        """`threshold`, `tp`, `fp`, `fn`, `tn` and the confusion `metrics`, at one point or at all.

        `threshold` is the last score selected. With a list of points, a final column `at` repeats
        each as it was given.
        """
        shown = column_names(metrics, "metrics")
        if at is None:
            return self._every_threshold(shown)
        rates, whole = {name: _rate(name) for name in shown}, self._layout.whole
        listed = isinstance(at, Iterable) and not isinstance(at, str)
        spellings = list(at) if listed else [at]
        if not spellings:
            raise InputError("at lists no points. Pass at least one, or None for every threshold.")
        self._check_fits(len(spellings), 10 + len(rates), "Ask for fewer points.")
        points = [parse_point(spelling) for spelling in spellings]
        whole = whole and all(point.whole_rows for point in points)

        def lines(ranked: Ranked) -> list[Lines]:
            found = []
            for text, point, columns in zip(
                spellings, points, reduce_each(points, ranked), strict=True
            ):
                chosen = point.select(columns, ranked)
                values = {name: rate(chosen.confusion) for name, rate in rates.items()}
                label = {"at": str(text)} if listed else {}
                found.append(Lines({**_matrix(chosen, ranked, whole), **values, **label}))
            return found

        return self._layout.each(lines)

    def roc(self, max_points: int | None = None) -> pl.DataFrame:
        """`threshold`, `fpr` and `tpr`, from (0, 0). `max_points` thins to real points."""
        return self._named_curve(max_points, origin=True, fpr="fpr", tpr="tpr")

    def pr(self, max_points: int | None = None) -> pl.DataFrame:
        """`threshold`, `recall` and `precision`, with no invented end point."""
        return self._named_curve(max_points, recall="recall", precision="precision")

    def gains(self, max_points: int | None = None) -> pl.DataFrame:
        """`threshold`, `cumulative_fraction`, `cumulative_capture_rate` and `cumulative_lift`."""
        return self._named_curve(
            max_points,
            cumulative_fraction="selection_rate",
            cumulative_capture_rate="recall",
            cumulative_lift="lift",
        )

    def lift(self, bins: int | Iterable[float] = 10, ties: str = "split") -> pl.DataFrame:
        """The decile table: equal-weight bins, best first, or bins that end at given fractions.

        `ties="split"` shares a tie pro rata between bins. `"keep"` leaves it whole in the bin
        where it starts, and may give fewer bins.
        """
        check_choice("ties", ties, ["split", "keep"])
        split, columns = ties == "split", 20
        if isinstance(bins, Iterable) and not isinstance(bins, str):
            binning = ByWeight(tables.cumulative_fractions(bins), 1, split)
            self._bins(binning.count, columns)
        else:
            binning = ByWeight.equal(self._bins(bins, columns), split)
        whole = self._layout.whole and not split
        return self._layout.each(partial(in_batches, lambda r: tables.lift(r, binning, whole)))

    def best_threshold(self, objective: str | Payoff) -> pl.DataFrame:
        """The strictest threshold that is best by a confusion metric or a `Payoff`.

        Selecting nobody is a candidate; its threshold is null.
        """
        if isinstance(objective, Payoff):
            search = best.Best(objective, tolerance=best.ROUNDING)
        else:
            search = best.for_metric(confusion_formula(objective, "best_threshold"))

        def lines(ranked: Ranked) -> Lines:
            chosen, value = best.best_threshold(search, ranked)
            return Lines({**_matrix(chosen, ranked, self._layout.whole), "value": value})

        return self._layout.each(lines)

    def average(self, *names: str, weighted_by: str = "rows") -> pl.DataFrame:
        """Each model's mean over the segments where a metric is defined. For AUC this is GAUC.

        `weighted_by` is `"rows"`, `"equal"` or `"positives"`. With `classes`, the mean is over the
        classes, within each segment.
        """
        return summaries.average(self._layout, self._measures(names), weighted_by)

    def calibration(self, bins: int = 10, strategy: str = "equal_weight") -> pl.DataFrame:
        """`bin` (1 is the top), `n`, `mean_score` and `response_rate`.

        With `strategy="equal_width"` the bins divide [0, 1] evenly, and empty ones are left out.
        """
        check_choice("strategy", strategy, ["equal_weight", "equal_width"])
        self._layout.findings.check_probabilities(self._layout.request, "calibration")
        count, equal_width = self._bins(bins, 8), strategy == "equal_width"
        whole = self._layout.whole and equal_width
        return self._layout.each(
            partial(in_batches, lambda r: tables.calibration(r, count, equal_width, whole))
        )

    def stability(self, over: str, reference: Any, bins: int = 10) -> pl.DataFrame:
        """`psi` of each value of the key `over` against `reference`, within the other keys."""
        count, references = (
            self._bins(bins, 16),
            summaries.references(self._layout, over, reference),
        )
        return self._layout.frame(
            Piece(0, model, tables.stability(ranked, references, count))
            for model, ranked in enumerate(self._layout.levels[0])
        )

    def intervals(
        self,
        *names: str,
        level: float = 0.95,
        method: str = "auto",
        resamples: int = 1000,
        seed: int = 0,
        cluster: Any = None,
    ) -> pl.DataFrame:
        """A confidence interval for each metric. The bounds are null where data is too thin.

        `method` is `"auto"`, `"delong"`, `"delta"` or `"bootstrap"`. `cluster` names a column (or
        gives an array) whose equal values are resampled together.
        """
        ask = uncertainty.Ask(self._measures(names), level, method, resamples, seed, cluster)
        return uncertainty.intervals(self._layout, ask, self._clusters)

    def compare(
        self,
        *names: str,
        baseline: str,
        level: float = 0.95,
        method: str = "auto",
        resamples: int = 1000,
        seed: int = 0,
        cluster: Any = None,
        adjust: str = "holm",
    ) -> pl.DataFrame:
        """Each model minus `baseline`, paired on the same rows, with an interval and a p-value.

        `p_adjusted` corrects over all the result's rows, by `"holm"` or `"bh"`
        (Benjamini-Hochberg). The other options are those of `intervals`.
        """
        ask = uncertainty.Ask(self._measures(names), level, method, resamples, seed, cluster)
        return uncertainty.compare(self._layout, ask, self._clusters, baseline, adjust)

    def counts(self) -> pl.DataFrame:
        """`score`, `positives` and `negatives` by distinct score, for `evaluate_counts`."""
        self._check_curve_fits(None, 4, "Round the scores first, if fewer would do.")
        return self._layout.each(lambda ranked: curves.counts(ranked, self._layout.whole))

    @property
    def plot(self) -> "Plot":
        """Altair charts, such as `ev.plot.roc()`. Needs the `plot` extra."""
        from fastclf.plot import Plot

        return Plot(self)

    def report(self, path: str | PathLike[str], **options: Any) -> Path:
        """Write a self-contained HTML report. The options are `title`, `baseline` and `metrics`."""
        from fastclf.report import write_report

        return write_report(self, Path(path), **options)

    def __repr__(self) -> str:
        with pl.Config(
            tbl_cols=-1, tbl_width_chars=-1, tbl_hide_column_data_types=True, float_precision=4
        ):
            return f"{summaries.headline(self._layout)}\n{self.metrics()}"

    def _repr_html_(self) -> str:
        table = self.metrics()._repr_html_()
        return f"<p>{html.escape(summaries.headline(self._layout))}</p>{table}"

    def _view(self, layout: Layout) -> "Evaluation":
        """The same sorted rows, seen through part of the layout."""
        return Evaluation(layout, self._origin, self._clusters, self._memory_limit)

    def _measures(self, names: Sequence[str]) -> list[Measure]:
        measures = list({m.name: m for m in map(resolve, names or DEFAULT_METRICS)}.values())
        for measure in measures:
            if measure.metric.family == "probability":
                self._layout.findings.check_probabilities(self._layout.request, measure.name)
        return measures

    def _every_threshold(
        self, metrics: Sequence[str], max_points: int | None = None, origin: bool = False
    ) -> pl.DataFrame:
        cells = {name: _cell(name, self._layout.whole) for name in Confusion._fields}
        return self._curve(curves.Curve(cells | {n: _rate(n) for n in metrics}, max_points, origin))

    def _named_curve(self, max_points: int | None, origin: bool = False, **of: str) -> pl.DataFrame:
        if max_points is not None and (not isinstance(max_points, Integral) or max_points < 2):
            raise InputError(f"max_points must be a whole number of 2 or more, not {max_points!r}.")
        rates = {column: _rate(name) for column, name in of.items()}
        return self._curve(curves.Curve(rates, max_points, origin))

    def _curve(self, curve: curves.Curve) -> pl.DataFrame:
        remedy = "Pass max_points to roc, pr or gains, or at= to confusion."
        self._check_curve_fits(curve.max_points, len(curve.formulas) + 2, remedy)
        return self._layout.each(curve.lines)

    def _check_curve_fits(self, max_points: int | None, columns: int, remedy: str) -> None:
        models = [ranked for level in self._layout.levels for ranked in level]
        columns += self._layout.overhead
        if not memory.fits(sum(ranked.rows for ranked in models), columns, self._memory_limit):
            rows = sum(int(ranked.steps.clip(0, max_points).sum()) for ranked in models)
            memory.check_fits(rows, columns, self._memory_limit, remedy)

    def _bins(self, bins: object, columns: int) -> int:
        count = tables.bin_count(bins)
        self._check_fits(count, columns, "Ask for fewer bins or segments.")
        return count

    def _check_fits(self, rows_a_segment: int, columns: int, remedy: str) -> None:
        layout = self._layout
        memory.check_fits(layout.cells * rows_a_segment, columns + layout.overhead, None, remedy)


def _rate(name: str) -> Callable[[Confusion], Array]:
    return partial(best.apply, confusion_formula(name, "A table of thresholds").define)


def _cell(name: str, whole: bool) -> Callable[[Confusion], Array]:
    return lambda c: as_counts(getattr(c, name), whole)


def _matrix(chosen: Selection, ranked: Ranked, whole: bool) -> dict[str, Cell]:
    threshold = Scores(ranked.scale.decode(np.ascontiguousarray(chosen.key)), chosen.real)
    cells = {name: Whole(v) if whole else v for name, v in chosen.confusion._asdict().items()}
    return {"threshold": threshold, **cells}
