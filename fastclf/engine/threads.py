"""One thread pool for all kernels, safe to use from many threads and after a fork."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from fastclf.engine import cgroups
from fastclf.engine.types import Array, frozen
from fastclf.errors import InputError

T = TypeVar("T")
R = TypeVar("R")

MIN_ROWS_PER_THREAD = 60_000  # with fewer, waking a thread costs more than it saves

_setting: int | None = None
_local = threading.local()


def set_threads(count: int | None) -> None:
    """Use at most `count` threads. `None` goes back to `FASTCLF_THREADS`, or every allowed CPU."""
    global _setting
    if count is not None and (not isinstance(count, Integral) or count < 1):
        raise InputError(f"The thread count must be a whole number of 1 or more, not {count!r}.")
    _setting = None if count is None else int(count)


def get_threads() -> int:
    """How many threads a large job would use now."""
    if _setting is not None:
        return _setting
    if text := os.environ.get("FASTCLF_THREADS"):
        if not text.isdecimal() or int(text) < 1:
            raise InputError(f"FASTCLF_THREADS must be a whole number of 1 or more, not {text!r}.")
        return int(text)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cpus or 1, *_quotas()])


@functools.cache
def _quotas() -> list[int]:
    return list(cgroups.cpu_quotas())


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Keep this thread's work on this thread, because the other cores are busy."""
    before, _local.alone = getattr(_local, "alone", False), True
    try:
        yield
    finally:
        _local.alone = before


def _threads_for(rows: int) -> int:
    if rows < 2 * MIN_ROWS_PER_THREAD or getattr(_local, "alone", False):
        return 1
    return min(get_threads(), rows // MIN_ROWS_PER_THREAD)


@functools.cache
def _pool() -> futures.Executor:
    return futures.ThreadPoolExecutor(1024, "fastclf")  # its threads are started on demand


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child has the pool, not its threads


def run(task: Callable[[T], R], items: Sequence[T], rows: int) -> list[R]:
    """`task` of each item, in order, on as many threads as a job of `rows` rows can use."""
    count = 1 if len(items) < 2 else min(_threads_for(rows), len(items))
    if count == 1:
        return [task(item) for item in items]
    results: list[Any] = [None] * len(items)
    waiting = iter(range(len(items)))

    def work() -> None:
        try:
            with alone():
                for index in waiting:
                    results[index] = task(items[index])
        finally:
            for _ in waiting:  # after an error or Ctrl-C, leave the other threads nothing to start
                pass

    others = []
    try:
        for _ in range(count - 1):
            others.append(_pool().submit(work))
    except RuntimeError as error:
        if "shutdown" not in str(error):  # a thread that outlives the main one works alone
            raise
    work()
    for other in others:
        if not other.cancel():
            other.result()
    return results


def stripes(rows: int) -> list[slice]:
    """`rows` rows as one slice a thread."""
    count = _threads_for(rows)
    return [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)]


def striped(task: Callable[[slice], R], rows: int) -> list[R]:
    """`task` of each thread's slice of `rows` rows."""
    return run(task, stripes(rows), rows)


def extremes(values: Array) -> tuple[Any, Any]:
    """The least and greatest of `values`, in one pass. Both are NaN if any value is."""
    values = frozen(values)
    if len(values) < 2 * MIN_ROWS_PER_THREAD:
        return values.min().item(), values.max().item()
    size = 1 << 19
    chunks = [values[i : i + size] for i in range(0, len(values), size)]
    found = np.array(run(lambda chunk: (chunk.min(), chunk.max()), chunks, len(values)))
    return found.min().item(), found.max().item()
