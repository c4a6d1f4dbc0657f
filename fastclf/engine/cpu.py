"""Which processors' machine code can run here."""

import functools
import os
import platform
from typing import NamedTuple

from llvmlite import binding as llvm


class Processor(NamedTuple):
    """A processor as LLVM names it, and its features beyond those that the name implies."""

    name: str
    features: str = ""


PORTABLE = Processor("x86-64-v3" if platform.machine() in ("x86_64", "AMD64") else "generic")
"""What release wheels are compiled for. Intel has had x86-64-v3 since 2013, and AMD since 2015."""

_X86_64_V3 = (
    "avx avx2 bmi bmi2 cx16 f16c fma lzcnt movbe popcnt sahf sse3 sse4.1 sse4.2 ssse3 xsave"
)


def host() -> Processor:
    return Processor(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@functools.cache
def targets() -> list[Processor]:
    """Best first. The first is the one that Numba compiles for."""
    here = host()
    name = os.environ.get("NUMBA_CPU_NAME")
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if name == "generic" else here.features)
    if name or features != here.features:
        return [Processor(name or here.name, features)]
    needed = _X86_64_V3.split() if PORTABLE.name == "x86-64-v3" else []
    present = here.features.split(",")
    return [here, PORTABLE] if all(f"+{feature}" in present for feature in needed) else [here]
