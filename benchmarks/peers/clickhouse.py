"""ClickHouse in its best form."""

import functools

import chdb
import polars as pl

AUC = "arrayROCAUC(groupArray(s), groupArray(y))"
# It would size its hash table by an earlier run of the same query, though that had other data.
SETTINGS = "collect_hash_table_stats_during_aggregation = 0"


@functools.cache
def _connection():
    connection = chdb.connect(":memory:")
    connection.query(f"set {SETTINGS}")
    return connection


def load(data):
    """Make `data` the table `t`, in ClickHouse's own memory, which it reads faster than Arrow.

    Enums and categoricals go in as their integers, so that it has no text to hash. Returns the
    Arrow table, which a query can read as `Python(arrow)`.
    """
    coded = [name for name, dtype in data.schema.items() if dtype in (pl.Enum, pl.Categorical)]
    data = data.with_columns(pl.col("y").cast(pl.UInt8), pl.col(coded).to_physical())
    arrow = data.to_arrow()
    columns = ", ".join(f"{name} {dtype}" for name, dtype in data.schema.items())
    _connection().query(f"create or replace table t ({columns}) engine = Memory")
    _connection().query("insert into t select * from Python(arrow)")
    return arrow


def query(text):
    return _connection().query(text, "ArrowTable")


def auc_by(keys, arrow=None):
    """ClickHouse finds `arrow` by its name, among the variables of the calling frames."""
    table = "t" if arrow is None else "Python(arrow)"
    return query(f"select {keys}, {AUC} as roc_auc from {table} group by {keys}")
