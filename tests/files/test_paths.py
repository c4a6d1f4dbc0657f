import gzip

import polars as pl
import pytest

import fastclf as fc

TEXT = "y,p\n0,0.1\n1,0.9\n"


def write(path, text=TEXT):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def sizes(data, by=()):
    return fc.evaluate(data, label="y", score="p", by=by).metrics().select(*by, "n").rows()


@pytest.mark.parametrize("pattern", ["", "*", "*/*.csv"])
def test_each_row_of_a_folder_is_read_once(tmp_path, pattern):
    root = tmp_path / "data"
    write(root / "month=1/a.csv")
    for junk in ("a.csv.bak", "a.csv~", "~$a.csv", ".a.csv.crc"):
        write(root / "month=1" / junk)
    (root / "month=2").symlink_to(write(tmp_path / "elsewhere/a.csv").parent)
    (root / "latest").symlink_to(root / "month=2")
    (root / "month=1/up").symlink_to(root)
    assert sizes(root / pattern, ["month"]) == [(1, 2), (2, 2)]


def test_a_likely_copy_is_named_unless_it_is_listed(tmp_path):
    first, second = write(tmp_path / "a.csv"), write(tmp_path / "a.csv.1")
    with pytest.raises(fc.InputError, match=r"a.csv.1' may be a copy of 'a.csv'"):
        sizes(tmp_path)
    assert sizes([first, str(second), first]) == [(4,)]
    with pytest.raises(FileNotFoundError, match=r"b\.csv"):
        sizes([first, tmp_path / "b.csv"])


@pytest.mark.parametrize("pattern", ["", "*/*.csv", "**/*.csv", "month=1"])
@pytest.mark.parametrize(
    ("marker", "kind"), [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_no_folder_or_glob_reads_a_tables_removed_files(tmp_path, pattern, marker, kind):
    named = write(tmp_path / "month=1/a.csv")
    write(tmp_path / marker)
    with pytest.raises(fc.InputError, match=f"{kind} table"):
        sizes(tmp_path / pattern)
    assert sizes([named]) == [(2,)]


@pytest.mark.parametrize("form", ["csv", "ndjson", "parquet"])
def test_empty_parts(tmp_path, form):
    write(tmp_path / f"part-0.{form}", "")
    (tmp_path / f"part-1.{form}.gz").write_bytes(gzip.compress(b""))
    with pytest.raises(fc.InputError, match="is empty"):
        sizes(tmp_path)
    data = pl.read_csv(TEXT.encode())
    for part, rows in ((2, data.clear()), (3, data)):
        getattr(rows, f"write_{form}")(tmp_path / f"part-{part}.{form}")
    assert sizes(tmp_path) == [(2,)]


@pytest.mark.parametrize("copy", ["a (1).csv", "a - Copy.csv", "a copy 2.csv"])
def test_a_file_managers_copy_is_refused(tmp_path, copy):
    for name in ("a.csv", copy):
        (tmp_path / name).write_text("y,p\n0,0.1\n1,0.9\n")
    with pytest.raises(fc.InputError, match=r"may be a copy of 'a\.csv'"):
        fc.evaluate(tmp_path, label="y", score="p")
