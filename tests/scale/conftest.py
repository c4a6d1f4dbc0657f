import pytest

from fastclf.scale import spill


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(spill, "PART_ROWS", range(300, 301))
