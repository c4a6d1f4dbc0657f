"""Temporary storage that cannot be left behind."""

import contextlib
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from fastclf.errors import ScratchError


class Scratch:
    """One file that only this process can open: it has no name, so it goes with its descriptor."""

    def __init__(self) -> None:
        with self._explained():
            self._file = tempfile.TemporaryFile(prefix="fastclf-")  # noqa: SIM115
        self._lock = threading.Lock()
        self._finalizer = weakref.finalize(self, _discard, self._file)

    def put(self, value: object) -> int:
        """Store `value`, and return its handle."""
        with self._lock, self._explained():
            handle = self._file.seek(0, 2)
            pickle.dump(value, self._file, protocol=5)
            self._file.flush()
        return handle

    def get(self, handle: int) -> Any:
        with self._lock:
            self._file.seek(handle)
            return pickle.load(self._file)

    def close(self) -> None:
        self._finalizer()

    @staticmethod
    @contextlib.contextmanager
    def _explained() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ScratchError(
                f"Cannot write scratch data under {tempfile.gettempdir()!r}: {error.strerror}. "
                "Free some disk space, or set TMPDIR to a folder that has more."
            ) from error


def _discard(file: Any) -> None:
    with contextlib.suppress(OSError):  # a last flush to a full disk; the file closes all the same
        file.close()
