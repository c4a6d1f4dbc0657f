"""How much memory there is, and the refusal of results that would not fit it."""

import contextlib
import re
from pathlib import Path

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
    import psutil

    process = psutil.Process()
    usage = process.memory_info()
    room = [psutil.virtual_memory().available, *(limit - usage.rss for limit in _cgroup_limits())]
    if hasattr(psutil, "RLIMIT_AS"):
        for kind, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                room.append(limit - used)
    return max(int(min(room)), 0)


def _cgroup_limits(root: Path = Path("/")) -> list[int]:
    """A container's or a batch job's caps: those of this process's group and of all above it."""
    limits = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            name = "memory.limit_in_bytes" if controller else "memory.max"
            for group in (Path(path[1:]), *Path(path[1:]).parents):
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    limits.append(
                        int((root / "sys/fs/cgroup" / controller / group / name).read_text())
                    )
    return limits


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
