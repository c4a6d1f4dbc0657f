"""Arithmetic in which NaN and infinity are ordinary results."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numpy as np

P = ParamSpec("P")
R = TypeVar("R")


def quiet(function: Callable[P, R]) -> Callable[P, R]:
    """Without NumPy's warnings. Before NumPy 2, threads would share one `@np.errstate`'s state."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        with np.errstate(all="ignore"):
            return function(*arguments, **options)

    return call
