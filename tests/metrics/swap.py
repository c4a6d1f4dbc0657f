"""Run scikit-learn's own installed tests with our functions swapped in.

    python -m tests.metrics.swap

It fails unless the tests that fail are exactly those of `EXPECTED`. Our messages have their own
wording, so `pytest.raises` and `pytest.warns` match the class alone.
"""

import functools
import os
import sys

import pytest
import sklearn.metrics

import fastclf.metrics

MODULES = [f"sklearn.metrics.tests.test_{name}" for name in ("classification", "ranking", "common")]
FEWEST_PASSES = 1500  # fewer would mean that the swap no longer reaches the tests
EXPECTED = {
    "test_confusion_matrix_dtype",  # wants int64 to wrap around
    "test_confusion_matrix_at_thresholds_positional_args_deprecation",  # here a TypeError
}


class Swap:
    """A pytest plugin that records the outcome of each test that calls one of ours."""

    def __init__(self):
        self.called, self.passed, self.failed = False, 0, {}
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
        if report.failed:
            self.failed[report.nodeid.partition("::")[2]] = report.longreprtext
        self.passed += report.when == "call" and report.passed and self.called


def any_wording(expect):
    return lambda *args, match=None, **kwargs: expect(*args, **kwargs)


def main():
    swap = Swap()
    pytest.raises, pytest.warns = any_wording(pytest.raises), any_wording(pytest.warns)
    options = ["-qq", "--tb=short", "--no-summary", "-c", os.devnull, "-p", "no:cacheprovider"]
    status = pytest.main([*options, "-k", "not array_api", "--pyargs", *MODULES], [swap])
    problems = [f"{test}\n{why}" for test, why in swap.failed.items() if test not in EXPECTED]
    problems += [f"{test} no longer fails." for test in EXPECTED if test not in swap.failed]
    if status != pytest.ExitCode.TESTS_FAILED or swap.passed < FEWEST_PASSES:
        problems.append(f"The run is incomplete: {status!r}.")
    print(
        *problems, f"{swap.passed} passed on our functions, {len(swap.failed)} failed.", sep="\n\n"
    )
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
