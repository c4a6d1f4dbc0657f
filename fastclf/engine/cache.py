"""Compiled kernels on disk, one file each, named by all that went into the machine code.

Numba's own cache goes stale when a callee in another file changes, and two processes that compile
at once can swap its files.
"""

import contextlib
import functools
import hashlib
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
from numba.core import caching, compiler, serialize


def _describe(code: CodeType, names: dict[str, Any]) -> Iterator[object]:
    yield code.co_code, code.co_names, code.co_varnames
    for constant in code.co_consts:
        yield from _describe(constant, names) if isinstance(constant, CodeType) else [constant]
    for name in code.co_names:
        value = getattr(names.get(name), "py_func", names.get(name))
        if isinstance(value, FunctionType):
            yield _fingerprint(value)
        elif isinstance(value, type):
            yield getattr(value, "_fields", None)
        elif not (isinstance(value, ModuleType) or callable(value)):
            yield value


@functools.cache
def _fingerprint(function: Callable[..., Any]) -> str:
    """Of a function's code, and of the functions and constants that it uses."""
    parts = [function.__module__, *_describe(function.__code__, function.__globals__)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class KernelCache(caching.NullCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _path(self, signature: Any, context: Any) -> Path:
        made_by = sys.version, numba.__version__, context.codegen().magic_tuple()
        key = repr((_fingerprint(self._function), signature, made_by))
        folder = os.environ.get("NUMBA_CACHE_DIR") or Path(__file__).parent / "__pycache__"
        digest = hashlib.sha256(key.encode()).hexdigest()[:24]
        return Path(folder, f"{self._function.__name__}-{digest}.nbc")

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        with contextlib.suppress(Exception):  # absent or damaged: compile again
            stored = serialize.pickle.loads(self._path(signature, context).read_bytes())
            return compiler.CompileResult._rebuild(context, *stored)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        path = self._path(signature, compiled.target_context)
        with contextlib.suppress(OSError):  # a full disk costs a later compile, not this result
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
            draft.write_bytes(serialize.dumps(compiled._reduce()))
            draft.replace(path)
