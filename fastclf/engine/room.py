"""How much memory there is, and the refusal of results that would not fit it."""

import re
import sys
from pathlib import Path

from fastclf.engine import cgroups
from fastclf.errors import InputError

_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_ALWAYS_FITS = 32e6  # not worth a system call


def parse_size(size: str | int) -> int:
    """Bytes, from a number or text such as '500MB' or '2 GiB'."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]i?)?b?", str(size).strip().lower())
    if not match or not float(match[1]):
        raise InputError(f"memory_limit must be a size such as '500MB' or '2GiB', not {size!r}.")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def available() -> int:
    """The bytes that this process can still take: the least that any limit on it leaves."""
    if sys.platform != "linux":
        import psutil

        return psutil.virtual_memory().available
    import resource

    text = Path("/proc/meminfo").read_bytes() + Path("/proc/self/status").read_bytes()
    sizes = {name: int(size) * 1024 for name, size in re.findall(rb"(\w+):\s+(\d+) kB", text)}
    left = [sizes[b"MemAvailable"], *cgroups.memory_left()]
    for kind, used in ((resource.RLIMIT_AS, b"VmSize"), (resource.RLIMIT_DATA, b"VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left.append(limit - sizes[used])
    return max(min(left), 0)


def fits(rows: int, columns: int, limit: int | None) -> bool:
    size = _bytes(rows, columns)
    return size < _ALWAYS_FITS or size < min(available(), limit or size + 1)


def check_fits(rows: int, columns: int, limit: int | None, remedy: str) -> None:
    if not fits(rows, columns, limit):
        room = min(available(), limit) if limit else available()
        raise InputError(
            f"The result would have {rows:,} rows and need about "
            f"{_bytes(rows, columns) / 1e9:,.2f} GB of memory, "
            f"but only {room / 1e9:,.2f} GB can be used. {remedy}"
        )


def _bytes(rows: int, columns: int) -> int:
    return 2 * 8 * rows * columns  # the parts, and the whole that they are joined into
