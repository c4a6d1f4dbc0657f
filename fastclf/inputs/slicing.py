"""Key columns: those of `by` and of `slices`, named or given as Polars expressions."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from fastclf.errors import InputError, InputTypeError, check_choice
from fastclf.inputs import key_values
from fastclf.inputs.columns import as_series
from fastclf.inputs.ranges import as_text, find_ranges
from fastclf.inputs.request import GROUP, Key, Request, Slicer

MISSING = "(missing)"
MAX_SLICINGS = 20_100
MAX_CROSSED = 200  # features, which make that many slicings


def parse_keys(value: Any, option: str) -> tuple[Key, ...]:
    """One column name or expression, or several."""
    keys = tuple(_key(item, option) for item in _items(value))
    names = [key.name for key in keys]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{option} names {repeated[0]!r} twice. Name each once.")
    return keys


def parse_slices(value: Any) -> tuple[tuple[Key, ...], ...]:
    """Each slicing's keys. An item is a name, an expression, or a tuple of them to cross."""
    slicings = tuple(parse_keys(item, "slices") for item in _items(value))
    if len(slicings) > MAX_SLICINGS:
        raise InputError(f"At most {MAX_SLICINGS:,} slicings are allowed, not {len(slicings):,}.")
    seen: set[frozenset[str]] = set()
    meanings: dict[str, str] = {}
    for keys in slicings:
        if not keys:
            raise InputError("A slicing in slices names no column.")
        for key in keys:
            if meanings.setdefault(key.name, str(key.expression)) != str(key.expression):
                raise InputError(
                    f"Two slices are called {key.name!r}. Tell them apart by .alias()."
                )
        if (names := frozenset(key.name for key in keys)) in seen:
            raise InputError(f"slices lists {' & '.join(sorted(names))!r} twice. List each once.")
        seen.add(names)
    return slicings


def all_crosses(features: Any, depth: int) -> list[tuple[Any, ...]]:
    """Each feature alone and, at depth 2, each pair."""
    check_choice("depth", depth, [1, 2])
    keys = [
        key.name if key.expression is None else key.expression
        for key in parse_keys(features, "features")
    ]
    if not keys:
        raise InputError("features must name at least one column.")
    if depth == 2 and len(keys) > MAX_CROSSED:
        raise InputError(
            f"A search at depth 2 takes at most {MAX_CROSSED} features, not {len(keys):,}. "
            "Search at depth 1 first, and cross those that matter."
        )
    return [cross for size in range(depth) for cross in itertools.combinations(keys, size + 1)]


def _items(value: Any) -> Iterable[Any]:
    """None, one or several, as several."""
    if value is None:
        return ()
    return (
        value if isinstance(value, Iterable) and not isinstance(value, str | pl.Expr) else [value]
    )


def _key(item: Any, option: str) -> Key:
    if isinstance(item, str):
        return Key(item, (item,))
    if not isinstance(item, pl.Expr):
        raise InputTypeError(
            f"{option} takes column names or Polars expressions, not {type(item).__name__}. "
            "For arrays, use evaluate_arrays."
        )
    if item.meta.has_multiple_outputs() or not item.meta.root_names():
        raise InputError(f"In {option}, {item} must make one column out of named columns.")
    return Key(item.meta.output_name(), tuple(dict.fromkeys(item.meta.root_names())), item)


def key_columns(data: Any, request: Request) -> dict[str, pl.Series]:
    """Every key column of one batch, under the name that the request's groupings use."""
    columns = {key.name: _column(data, key, request.untyped) for key in request.by_keys}
    if request.group is not None:
        columns[GROUP] = as_series(data[request.group], request.group)
    for name, key in request.slice_keys.items():
        values = _column(data, key, request.untyped)
        if request.cuts is None:  # then this batch is all the rows
            values = _sliceable(values, request.untyped)
            cut = _find_cut(lambda: [values], request.slice_bins, whole=True)  # noqa: B023
        else:
            cut = request.cuts[name]
            values = _sliceable(values, request.untyped and cut.dtype != pl.String)
        values = values.cast(cut.dtype)
        columns[name] = (values if cut.ranges is None else cut.ranges.of(values)).alias(name)
    return columns


def with_cuts(request: Request, batches: Callable[[Sequence[str]], Iterable[Any]]) -> Request:
    """Settle how slices are cut, from all the rows, so that every batch is cut alike."""

    def find(key: Key) -> Slicer:
        def values() -> Iterable[pl.Series]:
            columns = (_column(data, key, request.untyped) for data in batches(key.columns))
            return (_sliceable(column, request.untyped) for column in columns)

        return _find_cut(values, request.slice_bins, whole=False)

    return replace(request, cuts={name: find(key) for name, key in request.slice_keys.items()})


def looks_past_its_row(data: Any, request: Request) -> str | None:
    """The name of an expression that needs other rows, as a rank or a window does.

    Polars knows: it takes a slice before working out any other expression, but after these.
    """
    for key in (*request.by_keys, *request.slice_keys.values()):
        if key.expression is not None:
            rows = _roots(data, key, request.untyped).clear().lazy()
            if rows.select(key.expression).slice(1, 1).explain().startswith("SLICE"):
                return key.name
    return None


def named(keys: pl.DataFrame, request: Request, slicing: Sequence[Key]) -> pl.DataFrame:
    """A slicing's keys as results show them: those of `by`, then `slice` and `value`."""
    texts = [as_text(keys[request.slice_column(key)]) for key in slicing]
    texts = [text.fill_null(MISSING) if text.has_nulls() else text for text in texts]
    value = texts[0]
    for text in texts[1:]:
        value = value + " & " + text
    title = pl.Series("slice", [" & ".join(key.name for key in slicing)])
    columns = [keys[name] for name in request.by]
    return pl.DataFrame([*columns, title.new_from_index(0, keys.height), value.alias("value")])


def _column(data: Any, key: Key, untyped: bool) -> pl.Series:
    if key.expression is None:
        return as_series(data[key.name], key.name)
    return _apply(key, _roots(data, key, untyped))


def _roots(data: Any, key: Key, untyped: bool) -> pl.DataFrame:
    columns = (as_series(data[name], name) for name in key.columns)
    return pl.DataFrame([key_values.parsed(column) if untyped else column for column in columns])


def _apply(key: Key, rows: pl.DataFrame) -> pl.Series:
    try:
        return rows.with_columns(key.expression)[key.name]
    except pl.exceptions.PolarsError as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"Cannot work out the key {key.name!r}: {reason}") from error


def _sliceable(values: pl.Series, untyped: bool) -> pl.Series:
    if values.dtype.is_nested() or values.dtype in (pl.Object, pl.Binary):
        raise InputTypeError(
            f"{values.name!r} holds {values.dtype}, which cannot be sliced. "
            "Slice by an expression that gives text, a number or a time."
        )
    values = key_values.parsed(values) if untyped else values
    return values.fill_nan(None) if values.dtype.is_float() and values.is_nan().any() else values


def _find_cut(batches: Callable[[], Iterable[pl.Series]], count: int, whole: bool) -> Slicer:
    heads = [values.clear().to_frame() for values in batches() if values.count()]
    dtype = pl.concat(heads, how="vertical_relaxed").dtypes[0] if heads else pl.String()
    if not (dtype.is_numeric() or dtype.is_temporal()):
        return Slicer(dtype, None)
    return Slicer(
        dtype, find_ranges(lambda: (v.cast(dtype) for v in batches()), dtype, count, whole)
    )
