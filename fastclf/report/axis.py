"""Which key a report follows, and which of its values the others are set against."""

from typing import Any, Literal, NamedTuple

import polars as pl

from fastclf.errors import InputError, unknown
from fastclf.inputs.request import MARKERS
from fastclf.results import periods, references
from fastclf.results.state import State

_DEVELOPMENT = ("train", "training", "dev", "development")
_FEW = 6  # values of a key, for it to be contrasted unasked


class Axis(NamedTuple):
    """Among `peers`, such as regions, a difference is no change for the worse."""

    key: str
    reference: Any
    kind: Literal["time", "samples", "peers"]


def choose(state: State, over: str | None, reference: Any) -> Axis | None:
    """Unless told: time, from its first period; or a training sample; or a key's largest value."""
    if over is not None and over not in state.request.by:
        if not state.request.by:
            raise InputError(f"over compares the values of a key. Evaluate with by={over!r}.")
        raise unknown("key", over, state.request.by)
    keys = [key for key in state.request.by if key not in MARKERS] if over is None else [over]
    found = [axis for key in keys if (axis := _default(state, key, over is not None))]
    axis = min(found, key=lambda a: ["time", "samples", "peers"].index(a.kind), default=None)
    if reference is None:
        return axis
    if axis is None:
        raise InputError("reference is a value of a key with several. Name that key with over.")
    references.resolve(state, axis.key, reference)  # refuses a value that the key lacks
    return Axis(axis.key, reference, "time" if axis.kind == "time" else "samples")


def _default(state: State, name: str, asked: bool) -> Axis | None:
    key = state.levels[0].keys[name]
    values = key.unique(maintain_order=True).drop_nulls()
    if len(values) < 2:
        return None
    if (times := periods.times(values)) is not None:
        return Axis(name, values[times.arg_min() or 0], "time")
    if len(values) > _FEW and not asked:
        return None
    if trained := [value for value in values if str(value).lower() in _DEVELOPMENT]:
        return Axis(name, trained[0], "samples")
    if asked:
        return Axis(name, values.sort()[0], "samples")
    rows = state.sizes()[0].sum(axis=0)[: len(key)]
    sizes = pl.DataFrame({"value": key, "rows": rows}).drop_nulls().group_by("value").sum()
    return Axis(name, sizes.sort("rows", "value")["value"][-1], "peers")
