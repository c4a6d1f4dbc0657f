"""The same jobs under pytest-benchmark: `pytest benchmarks/test_jobs.py`."""

import pytest

from benchmarks.jobs import JOBS


@pytest.mark.parametrize("rows", [100_000, 4_000_000])
@pytest.mark.parametrize("job", JOBS)
def test_job(benchmark, job, rows):
    call = JOBS[job](rows)
    first = call()  # compile
    assert str(benchmark(call)) == str(first)
