"""The regression gate: each job's time, in units of `np.sort` timed beside it, against a budget.

    python -m benchmarks.gate            judge; exit 1 on a regression
    python -m benchmarks.gate --record   write this architecture's baseline
    python -m benchmarks.gate --plant J  run job J twice over, to see the gate fail

It runs on one thread, so that a busy second core changes nothing. `np.sort` leans on SIMD far more
than fastclf does, so NumPy is held to AVX2 and baselines are kept by architecture.
"""

import argparse
import json
import os
import platform
import statistics
import sys
import time
from pathlib import Path

os.environ.update(FASTCLF_THREADS="1", POLARS_MAX_THREADS="1")
os.environ["NPY_DISABLE_CPU_FEATURES"] = "X86_V4 AVX512_ICL AVX512_SPR"

from benchmarks.jobs import JOBS, yardstick

BASELINE = Path(__file__).with_name("baseline.json")
ROWS = 1_000_000
TOLERANCE = 1.5
PAIRS, ATTEMPTS = 15, 4


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def cost(call, sort):
    """The ratio of best times, with job and yardstick taking turns."""
    call()
    own, unit = zip(*((seconds(call), seconds(sort)) for _ in range(PAIRS)), strict=True)
    return min(own) / min(unit)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--plant", choices=JOBS)
    arguments = parser.parse_args()
    calls, sort = {name: job(ROWS) for name, job in JOBS.items()}, yardstick(ROWS)
    baselines, machine = json.loads(BASELINE.read_text()), platform.machine()
    if arguments.record:
        rounds = [{name: cost(call, sort) for name, call in calls.items()} for _ in range(5)]
        baselines[machine] = {n: round(statistics.median(r[n] for r in rounds), 3) for n in calls}
        BASELINE.write_text(json.dumps(baselines, indent=2) + "\n")
        return 0
    if set(baselines.get(machine, ())) != set(JOBS):
        sys.exit(f"There is no full baseline for {machine}. Record one on a known good commit.")
    if arguments.plant:
        honest = calls[arguments.plant]
        calls[arguments.plant] = lambda: (honest(), honest())

    for attempt in range(ATTEMPTS):  # noise passes, and a regression stays
        time.sleep(5 * attempt)
        for name in list(calls):
            found = cost(calls[name], sort)
            change = found / baselines[machine][name]
            print(f"{name:16} {found:7.2f} sorts  {change:5.2f} of baseline", flush=True)
            if change <= TOLERANCE:
                del calls[name]
        if not calls:
            print("Speed gate: passed")
            return 0
    print(f"Speed gate: FAILED. Over {TOLERANCE} times the baseline: {', '.join(calls)}")
    return 1


if __name__ == "__main__":
    sys.exit(main())
