"""Which key tells the time, be it a date or text that spells one."""

import polars as pl

from fastclf.results.state import State

_SPELLINGS = ("%Y-%m-%d", "%Y/%m/%d", "%Y-%m", "%Y/%m", "%B %Y", "%Y-%m-%d %H:%M:%S")
_QUARTERS = {"Q1": "01", "Q2": "04", "Q3": "07", "Q4": "10"}


def times(key: pl.Series) -> pl.Series | None:
    """When each value starts by its own clock, if the key is one of dates, months or quarters."""
    if key.dtype == pl.Date:
        return key.cast(pl.Datetime)
    if key.dtype == pl.Datetime:
        return key.dt.replace_time_zone(None)
    if key.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return None
    text = key.cast(pl.String).str.replace(r"^(\d{4})[- ]?(Q\d)$", "$1-$2")
    text = text.str.replace_many(_QUARTERS)
    for spelling in _SPELLINGS:
        found = text.str.to_datetime(spelling, strict=False)
        # "10-12" parses too, as a month of the year 10.
        if found.null_count() == key.null_count() and (found.dt.year() > 1000).all():
            return found
    return None


def time_key(state: State) -> str | None:
    """The first `by` column that holds two or more periods."""
    for name in state.request.by:
        found = times(state.levels[0].keys[name].unique().drop_nulls())
        if found is not None and len(found) > 1:
            return name
    return None
