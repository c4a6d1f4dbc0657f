"""How every kernel is compiled and cached."""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import caching, cgutils, types
from numba.extending import intrinsic, register_jitable

F = TypeVar("F", bound=Callable[..., Any])

int64 = cast(Callable[[Any], int], np.int64)
"""A cast for kernels, where `int` would keep a narrow or unsigned type."""

_ENGINE = sorted(Path(__file__).parent.glob("*.py"))


@functools.cache
def _stamp(module: str) -> list[float]:
    """Numba watches only a kernel's own file, but compiles its callees into it. Watch those too."""
    imported = (getattr(value, "py_func", None) for value in vars(sys.modules[module]).values())
    files = {Path(function.__code__.co_filename) for function in imported if function}
    return [path.stat().st_mtime for path in sorted(files.union(_ENGINE))]


class _FilePerSignature:
    """Numba's store, with one index per signature.

    Numba numbers a function's cache files as it meets signatures, so two processes that compile
    different signatures at once can each load the other's machine code.
    """

    def __init__(self, folder: str, name: str, stamp: object) -> None:
        self.folder, self.name, self.stamp = folder, name, stamp

    def _file(self, key: tuple[Any, ...]) -> Any:
        signature_and_cpu = hashlib.sha256(repr(key[:2]).encode()).hexdigest()[:12]
        name = f"{self.name}-{signature_and_cpu}"
        return caching.IndexDataCacheFile(self.folder, name, self.stamp)

    def load(self, key: tuple[Any, ...]) -> Any:
        return self._file(key).load(key)

    def save(self, key: tuple[Any, ...], data: object) -> None:
        with contextlib.suppress(OSError):  # a full disk costs a later compile, not this result
            self._file(key).save(key, data)


class _Cache(caching.FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp(), _stamp(function.__module__)
        self._cache_file = _FilePerSignature(self.cache_path, self._impl.filename_base, stamp)


def kernel(function: F) -> F:
    """Compile a serial loop that releases the GIL and divides as NumPy does.

    Threads come from `threads.run`, because Numba's `parallel=True` survives neither a fork nor
    two calling threads. `fastmath` is off because infinite scores and NaN results are ordinary.
    """
    compiled: Any = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with contextlib.suppress(RuntimeError):  # no writable cache folder: compile in each process
        compiled._cache = _Cache(function)
    return cast(F, compiled)


def helper(function: F) -> F:
    """Compile a function into the kernels that call it. Python can call it too, uncompiled."""
    options = {"error_model": "numpy", "forceinline": True, "no_cfunc_wrapper": True}
    return cast(F, register_jitable(_nrt=False, **options)(function))


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start fetching `array[index]` into cache. An index out of bounds is harmless."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        flags = [cgutils.int32_t(flag) for flag in (1, 3, 1)]  # to write, keep close, data
        kind = ir.FunctionType(ir.VoidType(), [address.type, *(flag.type for flag in flags)])
        llvm = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(llvm, [address, *flags])

    return types.void(array, types.intp), build
