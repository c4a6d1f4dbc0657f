"""The regression gate: each job's time, in units of `np.sort` timed beside it, against a budget.

    python -m benchmarks.gate            judge; exit 1 on a regression
    python -m benchmarks.gate --record   write this CPU's baseline
    python -m benchmarks.gate --plant J  run job J twice over, to see the gate fail

It runs on one thread, so that a busy second core changes nothing. `np.sort` leans on SIMD far more
than fastclf does, so NumPy is held to AVX2 and baselines are kept by CPU. A CPU with
none borrows the first, scaled by how all jobs differ there together, up to a factor of two.
"""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path

os.environ.update(FASTCLF_THREADS="1", POLARS_MAX_THREADS="1")
os.environ["NPY_DISABLE_CPU_FEATURES"] = "X86_V4 AVX512_ICL AVX512_SPR"

from llvmlite.binding import get_host_cpu_name

from benchmarks.jobs import JOBS, yardstick

BASELINE = Path(__file__).with_name("baseline.json")
ROWS = 1_000_000
TOLERANCE = 1.5
PAIRS, ATTEMPTS = 15, 4
PATIENCE = 1.5  # seconds after which a slow job gets no more turns


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def cost(call, sort):
    """The ratio of best times, with job and yardstick taking turns."""
    call()
    own, unit = [], []
    while len(own) < PAIRS and sum(own) < PATIENCE:
        own.append(seconds(call))
        unit.append(seconds(sort))
    return min(own) / min(unit)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--plant", choices=JOBS)
    arguments = parser.parse_args()
    calls, sort = {name: job(ROWS) for name, job in JOBS.items()}, yardstick(ROWS)
    baselines, machine = json.loads(BASELINE.read_text()), get_host_cpu_name()
    if arguments.record:
        rounds = [{name: cost(call, sort) for name, call in calls.items()} for _ in range(5)]
        baselines[machine] = {n: round(statistics.median(r[n] for r in rounds), 3) for n in calls}
        BASELINE.write_text(json.dumps(baselines, indent=2) + "\n")
        return 0
    if arguments.plant:
        honest = calls[arguments.plant]
        calls[arguments.plant] = lambda: (honest(), honest())
    baseline = baselines.get(machine) or next(iter(baselines.values()))
    if set(baseline) != set(JOBS):
        sys.exit("The jobs have changed. Record a new baseline.")
    if machine not in baselines:
        scale = min(statistics.median(cost(calls[n], sort) / baseline[n] for n in calls), 2)
        baseline = {name: sorts * scale for name, sorts in baseline.items()}
        print(f"No baseline for {machine}: another's is scaled by {scale:.2f}. See --record.")

    for attempt in range(ATTEMPTS):  # noise passes, and a regression stays
        time.sleep(5 * attempt)
        for name in list(calls):
            found = cost(calls[name], sort)
            change = found / baseline[name]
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
