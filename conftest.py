import pytest


@pytest.fixture(autouse=True)
def _own_registry():
    """Forget the metrics that a test or a docstring's example registers."""
    from fastclf.measures import METRICS

    before = dict(METRICS)
    yield
    METRICS.clear()
    METRICS.update(before)
