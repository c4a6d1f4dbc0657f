import pytest

from fastclf.backends import budget


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(budget, "PART_ROWS", range(300, 301))
