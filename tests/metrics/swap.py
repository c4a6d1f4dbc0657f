"""A pytest plugin that runs scikit-learn's own installed tests with our functions swapped in.

    python -m tests.metrics.swap [--any-wording]

Tests that never call one of ours are left out of the count. `--any-wording` stops `pytest.raises`
and `pytest.warns` from matching text, to reach the assertions that follow a reworded message.
"""

import collections
import functools
import os
import re
import sys

import pytest
import sklearn.metrics

import fastclf.metrics

MODULES = [f"sklearn.metrics.tests.test_{name}" for name in ("classification", "ranking", "common")]
REWORDED = r"Regex pattern did not match|identical leading characters"


class Swap:
    def __init__(self):
        self.called, self.outcomes = False, collections.defaultdict(list)
        for name in fastclf.metrics.__all__:
            if hasattr(sklearn.metrics, name):
                setattr(sklearn.metrics, name, self.watched(getattr(fastclf.metrics, name)))

    def watched(self, function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            self.called = True
            return function(*args, **kwargs)

        return call

    def pytest_runtest_setup(self):
        self.called = False

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and self.called and not report.skipped:
            reworded = re.search(REWORDED, report.longreprtext)
            outcome = "passed" if report.passed else "reworded" if reworded else "other"
            self.outcomes[outcome].append(report.nodeid.partition("::")[2])


def any_wording(expect):
    return lambda *args, match=None, **kwargs: expect(*args, **kwargs)


if __name__ == "__main__":
    swap = Swap()
    if "--any-wording" in sys.argv:
        pytest.raises, pytest.warns = any_wording(pytest.raises), any_wording(pytest.warns)
    options = ["-q", "--tb=short", "-c", os.devnull, "-p", "no:cacheprovider"]
    pytest.main([*options, "--pyargs", *MODULES], [swap])
    for outcome, tests in swap.outcomes.items():
        print(f"{len(tests):5} {outcome}", *(tests if outcome == "other" else []), sep="\n        ")
