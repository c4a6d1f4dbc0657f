"""What a page is made of, and how its numbers are spelt."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fastclf.errors import InputError
from fastclf.output import text

Row = Mapping[str, Any]
Tone = Literal["good", "bad", "plain"]


class Cell(NamedTuple):
    text: str
    small: str = ""  # a second line
    tone: Tone = "plain"
    colour: str = ""  # of a model, as in the charts
    hint: str = ""  # shown on hover
    bar: Sequence[float] = ()  # lower, estimate, upper and a reference, as shares of the cell


class Table(NamedTuple):
    """The first cell of each row names it. Where columns would not fit, rows wrap as tiles."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell | str]]
    caption: str = ""
    tiles: bool = False  # at any width


class Finding(NamedTuple):
    tone: Tone
    claim: str
    detail: str = ""


@dataclass
class Section:
    """Its `findings` go to the top of the page, and link back to it."""

    id: str
    heading: str
    lead: str = ""
    charts: list[Any] = field(default_factory=list)
    sliders: list[dict[str, Any]] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @contextlib.contextmanager
    def unless_refused(self) -> Iterator[None]:
        """What these rows cannot give is replaced by the reason."""
        try:
            yield
        except InputError as reason:
            self.notes.append(str(reason))


def number(value: float | None) -> str:
    return "undefined" if value is None else text.cell(value)


def signed(value: float | None) -> str:
    return "+" * (value is not None and value > 0) + number(value)


def count(value: float) -> str:
    return text.cell(value, "n")


def percent(value: float | None) -> str:
    return "undefined" if value is None else f"{100 * value:#.3g}".rstrip(".") + "%"


def p_value(value: float | None) -> str:
    if value is None:
        return "undefined"
    return "< 0.001" if value < 0.001 else f"{value:.3f}"


def interval(row: Row) -> str:
    return (
        "no interval"
        if row["lower"] is None
        else f"{number(row['lower'])} to {number(row['upper'])}"
    )


def estimate(row: Row) -> Cell:
    return Cell(number(row["estimate"]), interval(row), hint=row.get("method", ""))


def difference(row: Row) -> Cell:
    return Cell(signed(row["difference"]), interval(row), hint=row.get("method", ""))


def listing(names: Sequence[str], most: int = 3) -> str:
    """
    >>> listing(["a"]), listing(["a", "b", "c"]), listing(["a", "b", "c", "d", "e"])
    ('a', 'a, b and c', 'a, b, c and 2 more')
    """
    *first, last = (
        names if len(names) <= most + 1 else [*names[:most], f"{len(names) - most:,} more"]
    )
    return f"{', '.join(first)} and {last}" if first else last
