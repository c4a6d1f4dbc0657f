"""A fork copies Polars' thread pool but not its threads, so a child would wait for them forever."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from fastclf.errors import InputError

_FORKED_WITHOUT_EXEC = 0x40  # among the flags that Linux keeps for a process


def refuse_dead_pool(start_pool: Callable[[], object]) -> None:
    """Raise if Polars would hang. A child whose parent never started the pool is fine.

    Args:
        start_pool: Starts Polars' threads, unless it believes that they are running.
    """
    with contextlib.suppress(OSError):  # no /proc, on systems that do not fork by default
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        if not int(flags) & _FORKED_WITHOUT_EXEC:
            return
        before = set(Path("/proc/self/task").iterdir())
        start_pool()
        if set(Path("/proc/self/task").iterdir()) - before:
            return
        if not any((thread / "comm").read_bytes() == b"polars-0\n" for thread in before):
            raise InputError(
                "This process was forked from one that had used Polars, which would hang here. "
                "Start workers with multiprocessing.get_context('spawn') or 'forkserver', or use "
                "fastclf.metrics, which works after a fork."
            )
