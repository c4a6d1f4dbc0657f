"""A progress bar on stderr, for a terminal only, once a job has run for a second."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(what: str, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """Yields a function that takes the amount just done."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(
        desc=what, total=total, unit=f" {unit}", unit_scale=True, delay=1, leave=False
    ) as bar:
        yield bar.update
