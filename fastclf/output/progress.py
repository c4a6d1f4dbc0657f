"""A line of progress on stderr, for a terminal only, once a job has run for a second."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

DELAY, INTERVAL = 1.0, 0.1  # seconds


@contextlib.contextmanager
def progress(what: str, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """Yields a function that takes the amount just done. Any thread may call it."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    done, due, line, lock = 0, time.monotonic() + DELAY, "", threading.Lock()

    def advance(amount: int) -> None:
        nonlocal done, due, line
        with lock:
            done += amount
            if (now := time.monotonic()) >= due:
                count = f"{done / total:4.0%} of {total:,}" if total else f"{done:,}"
                due, line = now + INTERVAL, f"{what}: {count} {unit}"
                print(f"\r{line}", end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
