"""Refuse at once where Polars would hang."""

import functools
import os

import polars as pl

from fastclf.engine.forks import refuse_dead_pool


def check_polars_runs() -> None:
    _check(os.getpid())


@functools.cache
def _check(process: int) -> None:
    refuse_dead_pool(pl.thread_pool_size)
