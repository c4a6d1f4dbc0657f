"""Compile the kernels for ordinary inputs before any job needs them."""

import os
import subprocess
import sys
from pathlib import Path

from fastclf.engine import cache, cpu


def fill_cache(portable: bool = False) -> Path:
    """Compile all that the cache lacks, and return its folder.

    Args:
        portable: Compile for any recent processor of this family, not for this one alone.
    """
    folder = cache.writable_folder()
    target = cpu.PORTABLE if portable else cpu.targets()[0]
    # Numba reads its target once, on import. Naming one also sets a wheel's own kernels aside.
    settings = {"NUMBA_CPU_NAME": target.name, "NUMBA_CPU_FEATURES": target.features}
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-P", "-m", "fastclf.precompile.workload"]
    subprocess.run(command, env=os.environ | settings, check=True)
    return folder
