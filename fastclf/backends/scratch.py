"""Temporary storage that cannot be left behind."""

import contextlib
import mmap
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastclf.errors import ScratchError

_ALIGNMENT = 64


class Extent(NamedTuple):
    """Where a value is in the file: its pickle, and then each of its arrays."""

    starts: list[int]
    sizes: list[int]

    @property
    def stop(self) -> int:
        return self.starts[-1] + self.sizes[-1]

    def load(self, data: Any, origin: int) -> Any:
        """The value, whose arrays are views of `data`: the file's bytes from `origin` on."""
        view, spans = memoryview(data), zip(self.starts, self.sizes, strict=True)
        pickled, *arrays = (view[start - origin :][:size] for start, size in spans)
        return pickle.loads(pickled, buffers=arrays)


class Scratch:
    """One file that only this process can open: it has no name, so it goes with its descriptor."""

    def __init__(self) -> None:
        with self._explained():
            self._file = tempfile.TemporaryFile(prefix="fastclf-")  # noqa: SIM115
        self._lock = threading.Lock()
        self._finalizer = weakref.finalize(self, _discard, self._file)

    def put(self, value: object) -> Extent:
        arrays: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(value, protocol=5, buffer_callback=arrays.append)
        extent = Extent([], [])
        with self._lock, self._explained():
            self._file.seek(0, 2)
            for data in (memoryview(pickled), *(array.raw() for array in arrays)):
                self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
                extent.starts.append(self._file.tell())
                extent.sizes.append(self._file.write(data))
            self._file.flush()
        return extent

    def get(self, extent: Extent) -> Any:
        origin = extent.starts[0]
        data = bytearray(extent.stop - origin)
        with self._lock:
            self._file.seek(origin)
            self._file.readinto(data)
        return extent.load(data, origin)

    def view(self, extent: Extent) -> Any:
        """As `get`, but arrays are read only where touched. They hold a descriptor while alive."""
        origin = extent.starts[0] - extent.starts[0] % mmap.ALLOCATIONGRANULARITY
        size = extent.stop - origin
        return extent.load(
            mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_COPY, offset=origin), origin
        )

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
