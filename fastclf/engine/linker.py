"""Make stored machine code callable without importing Numba.

The code is just what Numba compiled, Python wrapper and all. It needs three of Numba's C
extensions, which load in a millisecond without the package around them.
"""

import functools
import importlib.machinery
import importlib.util
import itertools
import pickle
import sys
from collections.abc import Callable
from ctypes import c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import binding as llvm

# Wrappers unpickle the classes of their results, and Numba's function for that imports Numba.
_UNPICKLE = """
@loads = external global i8
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare void @Py_DecRef(ptr)

define ptr @numba_unpickle(ptr %data, i32 %size, ptr %hash) {
    %length = sext i32 %size to i64
    %bytes = call ptr @PyBytes_FromStringAndSize(ptr %data, i64 %length)
    %object = call ptr @PyObject_CallOneArg(ptr @loads, ptr %bytes)
    call void @Py_DecRef(ptr %bytes)
    ret ptr %object
}
"""
_loads = functools.cache(pickle.loads)
_serial = itertools.count()


class MachineCode(NamedTuple):
    """One kernel, compiled for one kind of arguments."""

    object_file: bytes
    entry: str  # the symbol of the Python wrapper
    imports: list[str]  # the symbols that it uses and does not define
    environment: str  # the symbol through which the wrapper finds `constants`
    constants: list[Any]


def link(code: MachineCode, name: str) -> Callable[..., Any]:
    """Each kernel gets a namespace of its own, so symbols from two processes cannot clash."""
    engine, symbols, _ = _runtime()
    builder = llvm.JITLibraryBuilder().add_object_img(code.object_file).add_current_process()
    for symbol in symbols.keys() & code.imports:
        builder.import_symbol(symbol, symbols[symbol])
    builder.export_symbol(code.entry).export_symbol(code.environment)
    library = builder.link(engine, f"kernel{next(_serial)}")

    functions, module = numba_module("_dynfunc"), sys.modules[__name__]
    environment = functions.Environment(vars(module))
    environment.consts.extend(code.constants)
    c_void_p.from_address(library[code.environment]).value = id(environment)
    return functions.make_function(module, name, "", library[code.entry], environment, library)


@functools.cache
def _runtime() -> tuple[Any, dict[str, int], Any]:
    """LLVM's linker, the addresses of Numba's C helpers, and what keeps ours alive."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    engine = llvm.create_lljit_compiler(suppress_errors=True)
    builder = llvm.JITLibraryBuilder().add_ir(_UNPICKLE).add_current_process()
    builder.import_symbol("loads", id(_loads)).export_symbol("numba_unpickle")
    ours = builder.link(engine, "runtime")

    memory = numba_module("core.runtime._nrt_python")
    memory.memsys_use_cpython_allocator()  # as Numba will, if it is imported later
    symbols = {f"NRT_{name}": at for name, at in memory.c_helpers.items()} | memory.c_helpers
    symbols |= {f"numba_{name}": at for name, at in numba_module("_helperlib").c_helpers.items()}
    return engine, symbols | {"numba_unpickle": ours["numba_unpickle"]}, ours


@functools.cache
def numba_module(name: str) -> Any:
    """One of Numba's modules that imports no other."""
    full_name = f"numba.{name}"
    if full_name in sys.modules:
        return sys.modules[full_name]
    package: Any = importlib.util.find_spec("numba")
    folder = Path(package.origin).parent.joinpath(*name.split(".")[:-1])
    spec: Any = importlib.machinery.PathFinder.find_spec(full_name, [str(folder)])
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules.pop(full_name, None)  # so that a later import of Numba binds it to its package
    return module
