import shlex
from datetime import date

import polars as pl
from click.testing import CliRunner

from fastclf.cli import main
from tests.support import synthetic

DATA = synthetic().with_columns(
    pl.col("y").cast(pl.Int64) + 1, ts=date(2024, 1, 1) + pl.duration(days=pl.int_range(600) % 70)
)
COLUMNS = "--label y --pos-label 2 --score a --score b"


def run(line, code=0, **options):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False, **options)
    assert result.exit_code == code, result.output
    return result


def table(line, **options):
    assert run(f"{line} --output out.parquet", **options).stdout == ""
    return pl.read_parquet("out.parquet")
