"""The memory of a Polars text column, borrowed through Arrow's C stream interface.

PyArrow could do this too, but it is no dependency, and importing it takes longer than most jobs.
"""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_int64, c_void_p

import numpy as np
import polars as pl

from fastclf.engine.types import IntArray

_Release = CFUNCTYPE(None, c_void_p)
_Get = CFUNCTYPE(c_int, c_void_p, c_void_p)


class _Schema(ctypes.Structure):
    _fields_ = (
        ("format", c_char_p),
        *((name, c_void_p) for name in ("name", "metadata")),
        *((name, c_int64) for name in ("flags", "n_children")),
        *((name, c_void_p) for name in ("children", "dictionary")),
        ("release", _Release),
        ("private_data", c_void_p),
    )


class _Array(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("length", "null_count", "offset")),
        *((name, c_int64) for name in ("n_buffers", "n_children")),
        ("buffers", POINTER(c_int64)),
        *((name, c_void_p) for name in ("children", "dictionary")),
        ("release", _Release),
        ("private_data", c_void_p),
    )


class _Stream(ctypes.Structure):
    _fields_ = (("get_schema", _Get), ("get_next", _Get))  # its capsule uses the rest


_stream_in = ctypes.PYFUNCTYPE(POINTER(_Stream), ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def string_views(text: pl.Series, loans: ExitStack) -> Iterator[tuple[IntArray, IntArray]]:
    """Each chunk's views, as two words a row, and the addresses of the buffers that they refer to.

    All of it stays valid until `loans` closes.
    """
    capsule = text.__arrow_c_stream__()
    stream, schema = _stream_in(capsule, b"arrow_array_stream"), _Schema()
    if stream.contents.get_schema(stream, byref(schema)) or schema.format not in (b"vu", b"vz"):
        raise RuntimeError(f"Polars {pl.__version__} did not export its text as string views.")
    schema.release(byref(schema))
    while True:
        chunk = _Array()
        if stream.contents.get_next(stream, byref(chunk)):
            raise RuntimeError(f"Polars could not export the column {text.name!r}.")
        if not chunk.release:
            return
        loans.callback(chunk.release, byref(chunk))
        if chunk.length:
            _validity, views, *buffers, _sizes = chunk.buffers[: chunk.n_buffers]
            shape = chunk.offset + chunk.length, 2
            words = np.ctypeslib.as_array(ctypes.cast(views, POINTER(c_int64)), shape)
            yield words[chunk.offset :], np.array(buffers, np.int64)
