import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=60,
    deadline=None,
    derandomize=True,
    report_multiple_bugs=False,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=600)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture
def reference():
    """The folder of public data with published values, which is not part of the project."""
    folder = os.environ.get("FASTCLF_REFERENCE")
    if not folder:
        pytest.skip("FASTCLF_REFERENCE is not set")
    return Path(folder)
