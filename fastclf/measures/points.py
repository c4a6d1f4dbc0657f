"""Operating points: the ways to say where to cut."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import partial
from numbers import Integral, Real

import numpy as np

from fastclf.engine.ranking import Ranking
from fastclf.engine.reduction import Columns, Partial, Reduction
from fastclf.engine.table import Confusion, Table
from fastclf.engine.types import FloatArray
from fastclf.errors import InputError, unknown
from fastclf.measures import confusion
from fastclf.measures.best import Best, Selection, select_nobody, selection
from fastclf.measures.bins import SLACK, Binning, ByScore, ByWeight


class Point(Reduction):
    """A reduction to one confusion matrix a segment."""

    whole_rows = True  # false where a cut can share a row out, so that counts are fractional

    @abstractmethod
    def select(self, columns: Columns, ranking: Ranking) -> Selection: ...


class _Cut(Binning, Point):
    """A point that makes two bins: the selected rows, and the rest."""

    count = 2

    def select(self, columns: Columns, ranking: Ranking) -> Selection:
        pos, neg, _, _, worst_key = self.bins(columns)
        matrix = Confusion(pos[:, 0], neg[:, 0], pos[:, 1], neg[:, 1])
        return Selection(matrix.tp + matrix.fp > 0, worst_key[:, 0], matrix)


@dataclass(frozen=True)
class Threshold(_Cut):
    score: Decimal

    def partial(self, table: Table) -> Partial:
        key = table.scale.last_key(self.score)
        if key is not None:
            return ByScore(np.array([[key]])).partial(table)
        # No key passes, and no edge can say so: put an empty bin before one that holds all.
        _, everything = ByScore(np.empty((1, 0), np.int64)).partial(table)
        columns = [
            np.insert(c, range(len(c)), b) for c, b in zip(everything, self.blank, strict=True)
        ]
        return Partial(2 * table.first, columns)


@dataclass(frozen=True)
class Top(_Cut):
    amount: float
    is_share: bool
    whole_rows = False

    def partial(self, table: Table) -> Partial:
        edge = math.inf if self.is_share and self.amount == 1 else self.amount
        return ByWeight(np.array([edge]), per=self.is_share).partial(table)


def _within_fpr(limit: float, c: Confusion) -> FloatArray:
    return np.where(confusion.fpr(c) <= limit * (1 + SLACK), confusion.recall(c), np.nan)


def _reaching_recall(target: float, c: Confusion) -> FloatArray:
    reached = (
        confusion.recall(c) >= target * (1 - SLACK) if target < 1 else (c.fn == 0) & (c.tp > 0)
    )
    return np.where(reached, 0.0, np.nan)


def _reaching_precision(target: float, c: Confusion) -> FloatArray:
    return np.where(confusion.precision(c) >= target * (1 - SLACK), confusion.recall(c), np.nan)


_BOUNDS: dict[str, Callable[[float, Confusion], FloatArray]] = {
    "fpr": _within_fpr,
    "recall": _reaching_recall,
    "precision": _reaching_precision,
}


@dataclass(frozen=True)
class RateBound(Point):
    """The real threshold that best meets a bound on one rate."""

    rate: str
    bound: float

    @property
    def _search(self) -> Best:
        return Best(partial(_BOUNDS[self.rate], self.bound))

    def partial(self, table: Table) -> Partial:
        return self._search.partial(table)

    def merge(self, parts: Sequence[Partial]) -> Partial:
        return self._search.merge(parts)

    def select(self, columns: Columns, ranking: Ranking) -> Selection:
        if self.rate != "fpr":
            return selection(columns)
        # Selecting nobody meets any bound on the FPR, wherever both rates are defined.
        defined = np.where(np.minimum(*ranking.totals) > 0, 1.0, np.nan)
        return selection(columns, Confusion(*(defined * cell for cell in select_nobody(ranking))))


def parse_point(point: object) -> Point:
    """A point from its spelling: a number, `top=0.1`, `k=100`, `fpr=0.01` and so on."""
    if isinstance(point, Real | Decimal) and not isinstance(point, bool):
        text = str(point if isinstance(point, Integral | Decimal) else float(point))
    elif isinstance(point, str):
        text = point
    else:
        raise InputError(f"A point is a number or text such as 'top=0.1', not {point!r}.")
    kind, equals, amount = (part.strip() for part in text.rpartition("="))
    number = parse_number(amount, f"the point {text!r}")
    if not equals:
        return Threshold(number)
    value = float(number)
    if kind == "k":
        if not 0 < value < math.inf:
            raise InputError(f"In the point {text!r}, k must be above 0.")
        return Top(value, is_share=False)
    if kind != "top" and kind not in _BOUNDS:
        raise unknown("kind of point", kind, ["top", "k", *_BOUNDS])
    if not 0 <= value <= 1 or (kind == "top" and value == 0):
        lowest = "above 0" if kind == "top" else "from 0"
        raise InputError(f"In the point {text!r}, {kind} is a share {lowest} up to 1: 10% is 0.1.")
    return Top(value, is_share=True) if kind == "top" else RateBound(kind, value)


def parse_number(text: str, where: str) -> Decimal:
    """As a Decimal, since a threshold on integer or decimal scores can be finer than a float."""
    try:
        number = Decimal(text)
        if not number.is_nan():
            return number
    except InvalidOperation:
        pass
    raise InputError(f"In {where}, {text!r} is not a number. Write it as in 0.5 or top=0.1.")
