import pytest

from tests.cli.common import DATA


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.write_csv("data.csv")
    DATA.write_parquet("data.parquet")
