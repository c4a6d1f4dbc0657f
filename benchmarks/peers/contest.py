"""Time contestants that agree, and print the outcome as a row of a Markdown table."""

import numpy as np

from benchmarks.timing import race, show

TIMES = "\N{MULTIPLICATION SIGN}"
PATIENCE = 2.5  # seconds after which a slow contestant is not run again


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def ratio(value):
    return f"{value:.{0 if value >= 20 else 1}f}{TIMES}"


def contest(title, ours, peers, read=lambda result: result, tolerance=1e-9, share=1, **pace):
    """`read` turns any contestant's result into comparable numbers, untimed.

    Peers that do only a `share` of the work have their times scaled up.
    """
    expected = read(ours())

    def check(name, result):
        if name in peers:
            np.testing.assert_allclose(read(result), expected, tolerance, err_msg=name)

    pace = {"seconds": 0.7 * (1 + len(peers)), "patience": PATIENCE} | pace
    times = race({"fastclf": ours, **peers}, check=check, **pace)
    own = times.pop("fastclf")
    (best, fastest), *others = sorted((taken / share, name) for name, taken in times.items())
    rest = ", ".join(f"{name} {ratio(taken / own)}" for taken, name in others)
    row(title, show(own), f"{fastest} {show(best)}", ratio(best / own), rest)


def cost(title, call, name, base):
    """How many times longer `call` takes than `base`, both being ours."""
    call(), base()
    own, other = race({"call": call, "base": base}, seconds=1.5, patience=PATIENCE).values()
    row(title, show(own), f"{name} {show(other)}", f"{own / other:.2f}{TIMES}")
