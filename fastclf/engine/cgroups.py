"""The limits that a container or a batch job sets on this process, from Linux's control groups."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def cpu_quotas() -> Iterator[int]:
    """The CPUs that each group's quota pays for, rounded up."""
    for group, modern in _groups("cpu"):
        names = ["cpu.max"] if modern else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            quota, period = (int(n) for name in names for n in (group / name).read_text().split())
            if quota > 0:
                yield math.ceil(quota / period)


def memory_left() -> Iterator[int]:
    """Each group's cap, less what all its processes hold. Cached files give way, so are free."""
    for group, modern in _groups("memory"):
        cap, use = ("max", "current") if modern else ("limit_in_bytes", "usage_in_bytes")
        prefix = "" if modern else "total_"
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            left = int((group / f"memory.{cap}").read_text())
            with contextlib.suppress(OSError, KeyError):
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cached = int(stat[f"{prefix}active_file"]) + int(stat[f"{prefix}inactive_file"])
                left -= int((group / f"memory.{use}").read_text()) - cached
            yield left


def _groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's group and of all above it, and whether they are version 2."""
    with contextlib.suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(name.lstrip("/"))
                for group in (own, *own.parents):
                    yield ROOT / "sys/fs/cgroup" / controllers / group, not controllers
