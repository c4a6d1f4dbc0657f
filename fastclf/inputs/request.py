"""What the caller asked to evaluate, checked before any data is read."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fastclf.errors import InputError, InputTypeError, check_choice, unknown

MARKERS = ("model", "class", "overall")
"""The columns by which `counts()` tells apart rows that must never be added together."""


def names(value: str | Iterable[str] | None, option: str) -> tuple[str, ...]:
    """One column name or several, as a tuple."""
    if value is None:
        return ()
    found = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    for name in found:
        if not isinstance(name, str):
            raise InputTypeError(
                f"{option} takes column names, not {type(name).__name__}. "
                "For arrays, use evaluate_arrays."
            )
    if repeated := [name for name, count in Counter(found).items() if count > 1]:
        raise InputError(f"{option} names {repeated[0]!r} twice. Name each once.")
    return found


@dataclass(frozen=True)
class Request:
    """Either `label` (with `weight`), or `counts`: the columns of positives and of negatives.

    `untyped` marks text from a file that people may have typed, so that labels match whatever their
    case or padding, and keys that are all plain integers sort and come back as integers.
    """

    scores: tuple[str, ...]
    label: str | None = None
    by: tuple[str, ...] = ()
    weight: str | None = None
    counts: tuple[str, ...] = ()
    pos_label: Any = None
    classes: tuple[Any, ...] = ()
    higher_is_positive: bool = True
    missing: str = "raise"
    overall: bool = False
    untyped: bool = False

    def __post_init__(self) -> None:
        check_choice("missing", self.missing, ["raise", "drop"])
        for option in ("higher_is_positive", "overall"):
            check_choice(option, getattr(self, option), [True, False])
        if not self.scores:
            raise InputError("score must name at least one column.")
        if not self.counts and not isinstance(self.label, str):
            kind = type(self.label).__name__
            raise InputTypeError(f"label takes a column name, not {kind}. See evaluate_arrays.")
        if not isinstance(self.weight, str | None):
            raise InputTypeError(f"weight takes a column name, not {type(self.weight).__name__}.")
        if self.classes:
            if self.pos_label is not None:
                raise InputError("Pass classes or pos_label, not both.")
            if len(self.classes) != len(self.scores) or len(set(self.classes)) < len(self.classes):
                raise InputError(
                    f"classes must name one distinct class for each of the {len(self.scores)} "
                    f"score columns, in the same order, but is {list(self.classes)}."
                )
        if self.counts and self.overall and (marks := {*MARKERS} & {*self.by}):
            raise InputError(
                f"overall=True would add together the counts of every {min(marks)!r}. "
                "Filter to one value and drop that key, or leave overall out."
            )
        if not isinstance(self.pos_label, Hashable):
            raise InputTypeError(f"pos_label takes one label, not {self.pos_label!r}.")
        if patterns := [key for key in self.by if key.startswith("^") and key.endswith("$")]:
            raise InputError(f"Polars would read the key {patterns[0]!r} as a pattern. Rename it.")
        ours = ["overall"] * self.overall + [self.model_column] * self.adds_model_column
        check_no_clash(self.by, ours)

    @property
    def model_column(self) -> str:
        return "class" if self.classes else "model"

    @property
    def adds_model_column(self) -> bool:
        return self.model_column not in self.by or len(self.scores) > 1

    @property
    def groupings(self) -> list[tuple[str, ...]]:
        """The key columns of each way in which the rows are to be split."""
        return [self.by, ()] if self.overall and self.by else [self.by]

    @property
    def numbers(self) -> tuple[str, ...]:
        return (*self.scores, *self.counts, *names(self.weight, "weight"))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys((*names(self.label, "label"), *self.numbers, *self.by)))


def check_no_clash(keys: Sequence[str], ours: Iterable[str]) -> None:
    for name in ours:
        if name in keys:
            raise InputError(
                f"The key column {name!r} has the name of a result column. Rename it first."
            )


def check_columns(wanted: Iterable[str], present: Sequence[Any]) -> None:
    for name in wanted:
        if name not in present:
            raise unknown("column", name, map(str, present))
        if list(present).count(name) > 1:
            raise InputError(f"The data has several columns named {name!r}. Rename all but one.")
