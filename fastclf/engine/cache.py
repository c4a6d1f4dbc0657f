"""Compiled kernels on disk, one file each, named by all that went into the machine code.

    module.kernel - digest of the code, Python and Numba - digest of the arguments and CPU

So a file never goes stale, survives a reinstall or a copy, and can be written by many processes
at once. Whatever goes wrong here costs a compile, never a result.
"""

import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import pickle
import time
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fastclf.engine import cpu, linker
from fastclf.errors import InputError

SHIPPED = Path(__file__).parent / "kernels"  # filled in release wheels
_KEPT_SECONDS = 30 * 24 * 3600  # for another version's files, which may share the folder
_SETTINGS = "BOUNDSCHECK", "DEBUGINFO", "LOOP_VECTORIZE", "OPT", "SLP_VECTORIZE"


def writable_folder() -> Path:
    """Where new kernels go."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    raise InputError(f"Cannot write to {folder}. Set NUMBA_CACHE_DIR to a writable folder.")


def load(function: Callable[..., Any], kinds: Hashable) -> Callable[..., Any] | None:
    with contextlib.suppress(Exception):  # Numba's internals have changed
        stem = _stem(function)
        for target in cpu.targets():
            for folder in [*_folders(), SHIPPED]:
                if code := _read(folder / _name(stem, kinds, target)):
                    return linker.link(code, function.__name__)
    return None


def store(function: Callable[..., Any], kinds: Hashable, code: linker.MachineCode) -> None:
    with contextlib.suppress(Exception):  # as above, or there is no room
        folder, stem = writable_folder(), _stem(function)
        _write(folder / _name(stem, kinds, cpu.targets()[0]), pickle.dumps(code))
        for path in folder.glob(f"{stem.partition('-')[0]}-*.kernel"):
            age = time.time() - path.stat().st_mtime
            if age > _KEPT_SECONDS and not path.name.startswith(stem):
                path.unlink()


def _folders() -> list[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen)]
    personal = os.environ.get("XDG_CACHE_HOME") or Path(os.path.expanduser("~"), ".cache")
    return [Path(__file__).parent / "__pycache__", Path(personal, "fastclf")]


def _read(path: Path) -> linker.MachineCode | None:
    """The checksum matters: damaged machine code would run, and crash or miscount."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        checksum, content = stored[:32], stored[32:]
        if checksum == _checksum(path, content):
            return pickle.loads(content)
    return None


def _write(path: Path, content: bytes) -> None:
    draft = path.with_stem(f"{path.stem}-{os.urandom(8).hex()}")
    try:
        draft.write_bytes(_checksum(path, content) + content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _name(stem: str, kinds: Hashable, target: cpu.Processor) -> str:
    return f"{stem}-{_digest(kinds, target)}.kernel"


def _stem(function: Callable[..., Any]) -> str:
    digest = _digest(_toolchain(), *_describe(function, set()))
    return f"{function.__module__}.{function.__name__}-{digest}"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@functools.cache
def _toolchain() -> str:
    compiler: Any = importlib.util.find_spec("fastclf.engine.compiler")
    return _digest(
        importlib.machinery.EXTENSION_SUFFIXES[0],  # Python's version, ABI and platform
        linker.numba_module("_version").get_versions()["version"],
        [os.environ.get(f"NUMBA_{setting}") for setting in _SETTINGS],
        compiler.loader.get_source(compiler.name),
    )


def _describe(value: Any, seen: set[FunctionType]) -> Iterator[object]:
    """All that Numba reads of a value: of a function, its code and whatever that names."""
    if isinstance(value, FunctionType):
        function = getattr(value, "__wrapped__", value)
        yield function.__module__, function.__qualname__
        if function not in seen and not function.__module__.startswith("numpy"):
            seen.add(function)
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
            named = _named(function.__code__, function.__globals__)
            yield from _describe((function.__code__, function.__defaults__, *cells, *named), seen)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, value.co_argcount
        yield from _describe(value.co_consts, seen)
    elif isinstance(value, tuple):
        yield len(value), getattr(value, "_fields", None)
        for item in value:
            yield from _describe(item, seen)
    elif isinstance(value, np.ndarray | np.generic):
        yield value.dtype, value.shape, value.tobytes()
    elif isinstance(value, ModuleType) or callable(value):
        yield getattr(value, "__name__", None), getattr(value, "_fields", None)
    else:
        yield value


def _named(code: CodeType, names: dict[str, Any]) -> Iterator[Any]:
    """The globals that `code` may read, and the attributes that it may read of our modules."""
    for value in (names[name] for name in code.co_names if name in names):
        yield value
        if isinstance(value, ModuleType) and value.__name__.startswith("fastclf."):
            yield from (vars(value).get(name) for name in code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _named(constant, names)
