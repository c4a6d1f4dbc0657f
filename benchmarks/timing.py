"""Timing that is fair to several contestants on a noisy machine."""

import math
import time


def race(calls, seconds=2.0, rounds=3, patience=math.inf, check=None):
    """Each call's best time. They take turns, so that a slow spell hits them all.

    One that has taken `patience` seconds in all sits out the later rounds. `check` is given each
    call's name and first result.
    """
    best, spent = dict.fromkeys(calls, math.inf), dict.fromkeys(calls, 0.0)
    for _ in range(rounds):
        for name, call in calls.items():
            deadline = time.perf_counter() + seconds / rounds / len(calls)
            while spent[name] < patience:
                start = time.perf_counter()
                result = call()
                stop = time.perf_counter()
                if check and not spent[name]:
                    check(name, result)
                del result
                best[name] = min(best[name], stop - start)
                spent[name] += stop - start
                if stop > deadline:
                    break
    return best


def show(seconds):
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"
