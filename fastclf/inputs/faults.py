"""What is wrong with a column, in a form that adds up over batches."""

from typing import Any, NamedTuple

import numpy as np

from fastclf.engine.types import Array, BoolArray
from fastclf.errors import InputError


class Fault(NamedTuple):
    """`rows` rows of `column` have `cause`; the first is row `first`, and holds `example`."""

    column: str
    cause: str
    remedy: str
    rows: int
    first: int
    example: Any

    @classmethod
    def where(cls, bad: BoolArray, values: Array, column: str, cause: str, remedy: str) -> "Fault":
        first = int(bad.argmax())
        return cls(column, cause, remedy, int(np.count_nonzero(bad)), first, values.item(first))

    def error(self) -> InputError:
        rows = "1 row" if self.rows == 1 else f"{self.rows:,} rows"
        example = "null" if self.example is None else repr(self.example)
        return InputError(
            f"{self.column!r} {self.cause} in {rows}. The first is row {self.first} "
            f"(counting from 0): {example}. {self.remedy}"
        )


def add_faults(earlier: list[Fault], later: list[Fault], offset: int) -> list[Fault]:
    """The faults of two batches, the second of which starts at row `offset`."""
    merged = {fault[:2]: fault for fault in earlier}
    for fault in later:
        seen = merged.get(fault[:2], fault._replace(rows=0, first=fault.first + offset))
        merged[fault[:2]] = seen._replace(rows=seen.rows + fault.rows)
    return list(merged.values())
