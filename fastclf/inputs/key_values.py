"""What the values of a key mean: which are the same, and how they sort.

The keys of an untyped file are text as it was typed. These functions take a key's distinct values,
all at once.
"""

import contextlib
from typing import Any

import polars as pl

from fastclf.engine.types import Array
from fastclf.errors import InputError, warn
from fastclf.inputs import dates
from fastclf.inputs.labels import BLANKS

_ZERO_DECIMALS = r"\.0+$"
_TYPOGRAPHY = dict(zip("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--", strict=True))


def needs_tidying(series: pl.Series, untyped: bool) -> bool:
    return untyped and series.dtype == pl.String


def tidied(text: pl.Series) -> pl.Series:
    """One spelling for values that differ by padding, by Unicode form, or as '1' and '1.0' do."""
    text = text.str.strip_chars().replace("", None)
    if not _is_ascii(text):
        text = text.str.normalize("NFC")
    if not text.str.contains(".0", literal=True).any():
        return text
    number, spelling = pl.col("number"), pl.col("text")
    frame = pl.DataFrame({"number": _whole_numbers(text), "text": text})
    shortest = pl.when(number.is_null()).then(spelling).otherwise(spelling.min().over(number))
    return frame.select(shortest).to_series().alias(text.name)


def canonical(text: pl.Series) -> pl.Series:
    """`tidied`, in a spelling that does not depend on which other values came with it."""
    text = tidied(text)
    return _whole_numbers(text).cast(pl.String).fill_null(text).alias(text.name)


def argsort(keys: pl.DataFrame, untyped: bool) -> Array:
    """The order that rows of keys have as codes."""
    columns = []
    for series in keys:
        if needs_tidying(series, untyped) and (numbers := _whole_numbers(series)).count():
            columns.append(numbers)
        columns.append(series)
    frame = pl.DataFrame({str(i): column for i, column in enumerate(columns)})
    return frame.select(pl.arg_sort_by(frame.columns, nulls_last=True)).to_series().to_numpy()


def as_typed(keys: pl.DataFrame, quoted: bool = False) -> pl.DataFrame:
    """Whole numbers as integers, unless `quoted` as text. Lookalikes in the rest get a warning."""
    keys = keys if quoted else with_integers(keys)
    for series in keys:
        if series.dtype == pl.String and len(found := _lookalikes(series)):
            warn(f"{_describe(series.name, found[0])} They are evaluated apart.")
    return keys


def with_integers(keys: pl.DataFrame) -> pl.DataFrame:
    numbers = ((s, _whole_numbers(s)) for s in keys if s.dtype == pl.String)
    return keys.with_columns(n for s, n in numbers if n.count() == s.count() > 0)


def _whole_numbers(text: pl.Series) -> pl.Series:
    """Null for all else. '007' is a name, since as a number it would be written back as '7'."""
    if text.str.contains(".0", literal=True).any():
        text = text.str.replace(_ZERO_DECIMALS, "")
    numbers = text.cast(pl.Int64, strict=False)
    return pl.select(pl.when(numbers.cast(pl.String) == text).then(numbers)).to_series()


def parsed(text: pl.Series, dtype: pl.DataType | None = None) -> pl.Series:
    """Text that is all numbers, ISO dates or ISO datetimes, as that type. Other columns stay.

    Pass the `dtype` that one batch got, to have every later batch agree with it.

    >>> parsed(pl.Series([" 7", "NA", "2.5"])).to_list()
    [7.0, None, 2.5]
    """
    if text.dtype != pl.String or dtype == pl.String:
        return text
    values = text.str.strip_chars()
    blanks = [form(blank) for blank in BLANKS for form in (str.lower, str.upper, str.title)]
    values = values.replace([*{*blanks, "NaN"}], None)
    sample = values.drop_nulls().head(100)  # which rules most types out at no cost
    for kind in (pl.Int64(), pl.Float64(), *dates.TYPES) if dtype is None else [dtype]:
        if dtype is None and (sample.is_empty() or _converted(sample, kind).has_nulls()):
            continue
        converted = _converted(values, kind)
        if (strays := values.filter(converted.is_null()).drop_nulls()).is_empty():
            return converted
    if dtype is not None:
        raise InputError(f"{text.name!r} holds {dtype} in its first rows, but later {strays[0]!r}.")
    return text


def _converted(text: pl.Series, dtype: pl.DataType) -> pl.Series:
    if dtype.is_temporal():
        return dates.from_iso(text, dtype)
    names = text.str.contains(r"^0\d|^\d{19,}$")  # such as 007, or an id too long for a number
    return text.set(names.fill_null(False), None).cast(dtype, strict=False)


def matching(key: pl.Series, value: Any, untyped: bool = False) -> pl.Series:
    """Which keys equal a value that a user gave. Dates, and a file's numbers, may come as text."""
    if needs_tidying(key, untyped) and value is not None:
        spellings = tidied(pl.concat([key, pl.Series(key.name, [str(value)])]))
        keys, given = spellings.head(-1), spellings.tail(1)
        for alike in _lookalikes(keys):
            if (alike == given).any():
                raise InputError(f"{value!r} is ambiguous. {_describe(key.name, alike)}")
        if (found := keys.eq_missing(given)).any():
            return found
    with contextlib.suppress(pl.exceptions.PolarsError, TypeError):
        wanted = pl.Series([value])
        if isinstance(value, str) and key.dtype.is_temporal():
            zone = getattr(key.dtype, "time_zone", None)
            wanted = wanted.str.replace(r"^(\d{4}-\d\d)$", "${1}-01")  # a month is its first day
            wanted = (
                wanted.str.replace(r"^(\d{4})$", "${1}-01-01")
                .str.to_datetime(time_zone=zone)
                .cast(key.dtype)
            )
        elif isinstance(value, str) and key.dtype.is_integer():
            key, wanted = key.cast(pl.String), wanted.str.replace(_ZERO_DECIMALS, "")
        elif value is not None and (isinstance(value, str) or key.dtype == pl.String):
            key, wanted = key.cast(pl.String), wanted.cast(pl.String)
        return key.eq_missing(wanted)
    return pl.repeat(False, len(key), eager=True)


def _lookalikes(text: pl.Series) -> pl.Series:
    """Lists of the values that differ only by letter case or typography, or spell one date."""
    readings = dates.readings(text)
    folded = _folded(text)
    if not folded.equals(text) and folded.hash().n_unique() < len(text):  # quick for a million ids
        readings.append(pl.DataFrame({"text": text, "meaning": folded}))
    spellings = pl.col("text")
    groups = [
        frame.filter(pl.col("meaning").is_duplicated())
        .drop_nulls()
        .group_by("meaning")
        .agg(spellings.unique().sort())
        .filter(spellings.list.len() > 1)["text"]
        for frame in readings
    ]
    return pl.concat([pl.Series("text", dtype=pl.List(pl.String)), *groups]).sort()


def _folded(text: pl.Series) -> pl.Series:
    if not _is_ascii(text):
        text = text.str.normalize("NFKC").str.replace_many(_TYPOGRAPHY)
    return text.str.to_lowercase()


def _is_ascii(text: pl.Series) -> bool:
    return text.str.len_bytes().equals(text.str.len_chars())


def _describe(name: str, alike: pl.Series) -> str:
    name = name.lstrip("\1\2")  # which mark the columns of a group and of a slice
    return (
        f"The key {name!r} has both {alike[0]!r} and {alike[1]!r}, which may mean the same. "
        "Spell them one way, or if they differ, use a format with types, such as Parquet."
    )
