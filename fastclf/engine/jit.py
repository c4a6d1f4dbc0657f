"""How every kernel is compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, register_jitable

from fastclf.engine.cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])

int64 = cast(Callable[[Any], int], np.int64)
"""A cast for kernels, where `int` would keep a narrow or unsigned type."""


def kernel(function: F) -> F:
    """Compile a serial loop that releases the GIL and divides as NumPy does.

    Threads come from `threads.run`, because Numba's `parallel=True` survives neither a fork nor
    two calling threads. `fastmath` is off because infinite scores and NaN results are ordinary.
    """
    compiled: Any = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    compiled._cache = KernelCache(function)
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
