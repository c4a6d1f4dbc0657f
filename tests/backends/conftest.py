import pytest

from fastclf.backends import disk


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(disk, "PART_ROWS", range(300, 301))
