"""Extra peak memory for scalar metrics, in bytes a row. Linux only.

python -m benchmarks.memory
"""

import ctypes
import gc
import itertools
import re
from pathlib import Path

import fastclf as fc

ROWS = 10_000_000


def status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def extra_peak(call):
    """The most that the resident set grows during `call`, once compiling is out of the way."""
    call()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


CASES = {
    "one segment": (1, "integer", None),
    "weighted": (1, "integer", "w"),
    "10,000 keys": (10_000, "integer", None),
    "1,000,000 keys": (1_000_000, "integer", None),
    "10,000 text keys": (10_000, "text", None),
    "1,000,000 32-character ids": (1_000_000, "text ids", None),
    "100,000 keys of Zipf sizes": (100_000, "zipf", None),
    "10,000 keys, weighted": (10_000, "integer", "w"),
    "1,000,000 keys, weighted": (1_000_000, "integer", "w"),
}


def report(title, data, **options):
    def call(*names):
        return lambda: fc.evaluate(data, label="y", score="s", **options).metrics(*names)

    peaks = (extra_peak(call(*names)) / ROWS for names in (["roc_auc"], []))
    print(f"| {title} | {' | '.join(f'{peak:.1f}' for peak in peaks)} |", flush=True)


if __name__ == "__main__":
    from benchmarks import workloads  # not above, where it would add Polars to scale.py's peaks

    print("| 10M rows | AUC | the five default metrics |\n| --- | --- | --- |")
    for title, (segments, keys, weight) in CASES.items():
        by = "g" if segments > 1 else None
        report(title, workloads.frame(ROWS, segments, keys), by=by, weight=weight)
    data, names = workloads.featured(ROWS), list(workloads.FEATURES)
    report("16 slicings", data, slices=names)
    report("their 120 crosses", data, slices=list(itertools.combinations(names, 2)))
