"""Dates that arrive as text."""

import polars as pl

TYPES = (pl.Date(), pl.Datetime("us"), pl.Datetime("us", "UTC"))

_DAY_FIRST, _MONTH_FIRST = ("%d/%m/%y", "%d/%m/%Y"), ("%m/%d/%y", "%m/%d/%Y")
_UNAMBIGUOUS = ("%Y/%m/%d", "%Y/%B/%d", "%Y%m%d", "%d/%B/%y", "%d/%B/%Y", "%B/%d/%Y")
_DATE = r"^((?:\d{1,4}|[A-Za-z]{3,9})[-/., ]+(?:\d\d?|[A-Za-z]{3,9})[-/., ]+\d{1,4}|\d{8})"
_YEAR_MONTH, _MONTH_YEAR = r"^(\d{4})[-/](\d\d?)$", r"^(\d\d?|[A-Za-z]{3,9})[-/ ](\d{4})$"
_TIME = r"(?:[T ](\d\d?:\d\d.*))?$"
_MOST_DATES = 50_000  # a key with more is no calendar, and reading it every way would be slow


def from_iso(text: pl.Series, dtype: pl.DataType) -> pl.Series:
    """As one of `TYPES`, with null for what is spelled otherwise."""
    text = text.set(~text.str.contains(r"^\d{4}-").fill_null(False), None)
    if dtype == pl.Date:
        return text.str.to_date("%F", strict=False)
    zoned = dtype == TYPES[-1]
    forms = ("%FT%T%.f%#z", "%FT%R%#z") if zoned else ("%FT%T%.f", "%FT%R", "%F")
    text = text.str.replace(" ", "T", literal=True)
    times = text.str.to_datetime(forms[0], time_unit="us", strict=False)
    for form in forms[1:]:
        if times.count() < text.count():
            times = times.fill_null(text.str.to_datetime(form, time_unit="us", strict=False))
    return times


def readings(text: pl.Series) -> list[pl.DataFrame]:
    """Each `text` that may be a date with its `meaning`: with the day first, and with the month."""
    text = text.filter(text.str.contains(f"{_DATE}{_TIME}|{_YEAR_MONTH}|{_MONTH_YEAR}")).unique()
    if not 1 < len(text) <= _MOST_DATES:
        return []
    frame = text.to_frame("text")
    dated = (
        pl.col("text")
        .str.replace(_YEAR_MONTH, "${1}/${2}/1")
        .str.replace(_MONTH_YEAR, "${2}/${1}/1")
    )
    day, time = (dated.str.extract(_DATE + _TIME, group) for group in (1, 2))
    day = day.str.replace_all("[-/., ]+", "/")
    time = time.fill_null("").str.replace_all(r"^0|(:00)*(\.0+)?Z?$", "").replace("0", "")

    def read(forms: tuple[str, ...]) -> pl.DataFrame:
        date = pl.coalesce(day.str.to_date(form, strict=False) for form in forms + _UNAMBIGUOUS)
        return frame.with_columns(meaning=date.cast(pl.String) + time)

    return [read(_DAY_FIRST + _MONTH_FIRST), read(_MONTH_FIRST + _DAY_FIRST)]
