import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner

import fastclf as fc
from fastclf.cli import main
from fastclf.cli.output import as_table
from fastclf.output import atomic
from tests.support import assert_same, python, synthetic

DATA = synthetic().with_columns(pl.col("y").cast(pl.Int64) + 1)
COLUMNS = "--label y --pos-label 2 --score a --score b --by g"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.write_csv("data.csv")
    DATA.write_parquet("data.parquet")


def run(line, code=0, **options):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False, **options)
    assert result.exit_code == code, result.stderr
    return result


@pytest.mark.parametrize("file", ["data.csv", "data.parquet"])
@pytest.mark.parametrize(
    ("line", "ask"),
    [
        ("evaluate", lambda ev: ev.metrics()),
        (
            "evaluate -m ks --intervals --resamples 20 --seed 3 --cluster k",
            lambda ev: ev.intervals("ks", resamples=20, seed=3, cluster="k"),
        ),
        ("lift --bins 4 --ties keep", lambda ev: ev.lift(4, "keep")),
        ("lift --bins 0.1,0.5", lambda ev: ev.lift([0.1, 0.5])),
        ("threshold", lambda ev: ev.best_threshold("f1")),
        ("threshold --payoff tp=3,fp=-1", lambda ev: ev.best_threshold(fc.Payoff(3, -1))),
        (
            "threshold --at 0.5 --at fpr=0.1 -m mcc",
            lambda ev: ev.confusion([0.5, "fpr=0.1"], "mcc"),
        ),
        ("curve --kind pr --max-points 5", lambda ev: ev.pr(5)),
        (
            "compare -m gini --baseline B --adjust bh",
            lambda ev: ev.compare("gini", baseline="b", adjust="bh"),
        ),
    ],
)
def test_commands_give_the_librarys_tables(line, ask, file):
    assert run(f"{line} {file} {COLUMNS} --output out.parquet").stdout == ""
    assert_same(
        pl.read_parquet("out.parquet"),
        ask(fc.evaluate(DATA, label="y", pos_label=2, score=["a", "b"], by="g")),
    )


def test_formats_and_standard_input():
    line = "evaluate - --label y --score s -m roc_auc -m log_loss --missing drop --format "
    found = {
        form: run(line + form, input="y,s\n0,0.5\n1,0\n1,0.7\n1,\n")
        for form in ("table", "csv", "json", "markdown")
    }
    assert found["table"].stdout.splitlines()[2].split() == ["s", "3", "2", "0.50000000", "inf"]
    assert found["csv"].stdout == "model,n,positives,roc_auc,log_loss\ns,3,2,0.5,inf\n"
    assert json.loads(found["json"].stdout) == [
        {"model": "s", "n": 3, "positives": 2, "roc_auc": 0.5, "log_loss": "inf"}
    ]
    assert found["markdown"].stdout.splitlines()[2] == "| s | 3 | 2 | 0.5000 | inf |"
    assert found["csv"].stderr == "Warning: Dropped 1 of 4 rows for a null or NaN value.\n"
    assert "recall@POINT" in run("metrics").stdout


def test_a_wide_table_continues_below_with_its_keys():
    table = as_table(fc.evaluate(DATA, label="y", pos_label=2, score="a").lift(), 80)
    assert max(map(len, table.splitlines())) <= 80
    assert table.count("model  bin") > 1
    assert "cumulative_capture_rate" in table


def test_users_text_stays_text():
    names = ["=1+1", "+x", "-x", "@x", "\x1b[2J"]
    DATA.with_columns(
        pl.col("g").replace_strict(range(3), names[:3]),
        k=pl.lit(names[3]),
        n2=-1,
        e=pl.lit(names[4]),
    ).rename({"g": "=g", "a": "=a"}).write_parquet("odd.parquet")
    line = "evaluate odd.parquet --label y --pos-label 2 --score =a --by =g --by k --by n2 --by e"
    rows = list(csv.reader(io.StringIO(run(f"{line} --format csv").stdout)))
    assert [row[0] for row in rows] == ["'=g", "'+x", "'-x", "'=1+1"]
    assert (rows[1][1], rows[1][2], rows[1][4]) == ("'@x", "-1", "'=a")
    assert r"\x1b[2J" in run(line).stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate data.csv --label y --score a", "Pass --pos-label to say"),
        ("evaluate data.csv --score a", "Missing option '--label'"),
        (f"evaluate none.csv {COLUMNS}", "No file is at 'none.csv'"),
        (f"evaluate data.csv {COLUMNS} -m f1", "'f1@0.5'"),
        (f"evaluate data.csv {COLUMNS} --cluster k", "only applies with --intervals"),
        (f"evaluate data.csv {COLUMNS} --output ./data.csv", "is an input"),
        (f"evaluate *.parquet {COLUMNS} --output data.parquet", "is an input"),
        (f"evaluate data.csv {COLUMNS} --output no/where.csv", "a folder that exists"),
        (f"lift data.csv {COLUMNS} -o out.xlsx", "Pass --format"),
        (f"compare data.csv {COLUMNS} --memory-limit 1kB", "runs in parts"),
        (f"evaluate data.csv {COLUMNS} --memory-limit 1kB --intervals", "runs in parts"),
        (f"lift data.csv {COLUMNS} --bins ten", "'ten' is not a number"),
        (f"threshold data.csv {COLUMNS} --payoff hit=3", "tp=100,fp=-5"),
        ("compare data.csv --label y --pos-label 2 --score a", "two or more models"),
        (f"check data.csv {COLUMNS} --rules data.csv", "Cannot read the rules"),
    ],
)
def test_a_mistake_is_exit_two_and_a_message(line, message):
    before = Path("data.csv").read_bytes()
    result = run(line, code=2)
    assert (result.stdout, Path("data.csv").read_bytes()) == ("", before)
    assert message in result.stderr


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "out/result.csv").parent.mkdir()
    path.write_text("old")
    path.chmod(0o600)
    with pytest.raises(ZeroDivisionError), atomic.replacing(path) as out:
        out.write(b"new") / 0
    assert [(file, file.read_text()) for file in path.parent.iterdir()] == [(path, "old")]
    with atomic.replacing(path) as out:
        out.write(b"new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


@pytest.mark.parametrize(("floor", "code"), [(0.7, 0), (0.99, 1)])
def test_check(floor, code):
    data = '[data]\nlabel = "y"\npos_label = 2\nscore = "b"\nby = "g"\n'
    Path("rules.toml").write_text(f'{data}[[rule]]\nmetric = "roc_auc"\nmin = {floor}\n')
    result = run(
        "check data.csv --rules rules.toml --score a --json o.json --junit o.xml --markdown o.md",
        code,
    )
    assert result.stdout.startswith("FAIL" if code else "PASS")
    assert json.loads(Path("o.json").read_text())["rules"][0]["results"][0]["model"] == "a"
    assert f'failures="{code}"' in Path("o.xml").read_text()
    assert f"{1 - code} of 1 rules passed" in Path("o.md").read_text()
    assert "is an input" in run("check data.csv --rules rules.toml --json rules.toml", 2).stderr


def test_report():
    assert run(f"report data.csv {COLUMNS} -m ks --title May").stderr == "Wrote report.html\n"
    assert "<h1>May</h1>" in Path("report.html").read_text("utf-8")


def test_help_loads_nothing_heavy():
    python("""
    import sys
    from fastclf.cli import main
    main(["evaluate", "--help"], standalone_mode=False)
    assert not {"numpy", "numba", "polars"} & set(sys.modules)
    """)


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_progress_shows_on_a_terminal_only():
    code = "import time; from fastclf.output.progress import progress\n"
    code += "with progress('Resampling', 2, 'rows') as advance: time.sleep(1.2); advance(1)"
    assert python(code).stderr == ""
    screen, terminal = os.openpty()
    pytest.importorskip("termios").tcsetwinsize(terminal, (24, 80))
    subprocess.run([sys.executable, "-c", code], stderr=terminal, check=True)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert b"Resampling:  50%" in shown.read(1000)
