"""Key columns of any dtype as one integer a row that sorts as the keys do, nulls last."""

import numpy as np
import polars as pl

from fastclf.engine import threads
from fastclf.engine.ranking import MemoryRanking
from fastclf.engine.reduction import Fold
from fastclf.engine.rows import Codes, row_of
from fastclf.engine.table import Table
from fastclf.engine.types import Array, IntArray
from fastclf.errors import InputTypeError
from fastclf.inputs.columns import is_wide, to_numpy
from fastclf.inputs.factorize import factorize
from fastclf.inputs.key_values import argsort, needs_tidying, tidied

_CHUNK = 1 << 17


def encode(keys: pl.DataFrame, untyped: bool = False, ordered: bool = True) -> Codes:
    """The code of each row's segment. Not every code in the range need occur.

    Unless `ordered`, codes only tell segments apart, which spares sorting the distinct keys.
    """
    codes = Codes()
    for series in keys:
        codes = combine(codes, _encode_one(series, untyped))
    return codes


def describe(
    keys: pl.DataFrame, codes: Codes, ranking: MemoryRanking, untyped: bool
) -> pl.DataFrame:
    """The keys of each of the ranking's segments, in memory of their own."""
    if not keys.width:
        return keys
    series = keys.to_series()
    is_own_code = codes.values.dtype.kind == "i"  # the codes that we assign are unsigned
    if is_own_code and series.dtype.is_signed_integer() and not series.has_nulls():
        values = np.add(ranking.codes, codes.low, dtype=np.int64)
        return pl.Series(series.name, values).cast(series.dtype).to_frame()
    (rows,) = ranking.reduce(Fold(_last_rows, join=np.maximum))
    return pl.DataFrame([tidied(s) if needs_tidying(s, untyped) else s for s in keys[rows]])


def groups(keys: pl.DataFrame, untyped: bool = False) -> tuple[IntArray, pl.DataFrame]:
    """Number the distinct rows of `keys` from 0, in order, and list them."""
    values, low, high = encode(keys, untyped)
    offsets, example = values.astype(np.int64) - low, np.full(high - low + 1, -1)
    example[offsets] = np.arange(len(offsets))
    present = example >= 0
    return (present.cumsum() - 1)[offsets], keys[example[present]]


def _last_rows(table: Table) -> list[Array]:
    return [row_of(table.block.tags[table.block.ends - 1])]


def _is_narrow(span: int, rows: int) -> bool:
    """Whether integers can be their own codes. A wider range would waste the sort's digits."""
    return span < min(4 * rows + (1 << 16), 2**32 - 1)


def _encode_one(series: pl.Series, untyped: bool) -> Codes:
    dtype, physical = series.dtype, series.to_physical()
    if dtype == pl.Object:
        raise InputTypeError(f"The key {series.name!r} holds Python objects. Convert it to text.")
    if series.null_count() == len(series):
        return Codes(np.zeros(len(series), np.uint32))
    if dtype == pl.Boolean:
        physical = series.cast(pl.UInt8)
    if physical.dtype.is_integer() and not is_wide(physical.dtype):
        values = to_numpy(physical.fill_null(strategy="max") if series.has_nulls() else physical)
        low, high = threads.extremes(values)
        if _is_narrow(high - low, len(series)) and high < 2**63 - 1:
            if series.has_nulls():
                values, high = (
                    np.where(series.is_null(), np.int64(high + 1), values.astype(np.int64)),
                    high + 1,
                )
            if dtype != pl.Categorical:  # whose integers are in order of appearance
                return Codes(values, low, high)
            return _numbered(series, values.astype(np.int64), untyped)[0]
        if not series.has_nulls():
            return _numbered(series, values.astype(np.int64, copy=False), untyped)[0]
    codes, examples = _numbered(series, _hashes(series), untyped)
    if not _agree(series, codes.values, examples):  # two keys had one hash
        exact = series.rank("dense").cast(pl.Int64).fill_null(0)
        codes, examples = _numbered(series, exact.to_numpy(), untyped)
    if needs_tidying(series, untyped) and not (trimmed := tidied(examples)).equals(examples):
        merged = _encode_one(trimmed, untyped)
        return merged._replace(values=merged.values[codes.values])
    return codes


def _hashes(series: pl.Series) -> IntArray:
    hashes = np.empty(len(series), np.uint64)

    def fill(start: int) -> None:
        hashes[start : start + _CHUNK] = series.slice(start, _CHUNK).hash().to_numpy()

    threads.run(fill, range(0, len(series), _CHUNK), len(series))
    return hashes.view(np.int64)


def _numbered(series: pl.Series, identities: IntArray, untyped: bool) -> tuple[Codes, pl.Series]:
    codes, rows = factorize(identities, lambda rows: argsort(series[rows].to_frame(), untyped))
    return Codes(codes, 0, len(rows) - 1), series.gather(rows).rechunk()


def _agree(series: pl.Series, codes: Array, examples: pl.Series) -> bool:
    def agree(start: int) -> bool:
        claimed = examples.gather(pl.Series(codes[start : start + _CHUNK]))
        return claimed.eq_missing(series.slice(start, _CHUNK)).all()

    return all(threads.run(agree, range(0, len(series), _CHUNK), len(series)))


def combine(major: Codes, minor: Codes) -> Codes:
    """Codes for the pairs, in order of `major` and then `minor`. `major` may be `Codes()`."""
    if not len(major.values):
        return minor
    size, radix = len(major.values), minor.high - minor.low + 1
    high = (major.high - major.low + 1) * radix - 1
    narrow = _is_narrow(high, size)
    values = np.empty(size, np.uint32 if narrow else np.uint64)

    def fill(start: int) -> None:
        first, second = (
            (codes.values[start : start + _CHUNK].astype(np.int64) - codes.low).view(np.uint64)
            for codes in (major, minor)
        )
        values[start : start + _CHUNK] = first * radix + second

    threads.run(fill, range(0, size, _CHUNK), size)
    if narrow:
        return Codes(values, 0, high)
    codes, rows = factorize(values.view(np.int64), lambda rows: values[rows].argsort())
    return Codes(codes, 0, len(rows) - 1)
