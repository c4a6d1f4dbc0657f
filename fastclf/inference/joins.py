"""What ties sorted rows back to the input: their clusters."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fastclf.engine.types import Array


class Joins(NamedTuple):
    clusters: Callable[[Any], Array] | None = None
