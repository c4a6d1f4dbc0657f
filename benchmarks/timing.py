"""Timing that is fair to several contestants on a noisy machine."""

import math
import time


def race(calls, seconds=2.0, rounds=3):
    """Each call's best time. They take turns, so that a slow spell hits them all."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            deadline = time.perf_counter() + seconds / rounds / len(calls)
            while True:
                start = time.perf_counter()
                result = call()
                stop = time.perf_counter()
                del result
                best[name] = min(best[name], stop - start)
                if stop > deadline:
                    break
    return best


def show(seconds):
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"
