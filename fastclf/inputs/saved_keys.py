"""Keys of a result that was saved and read again, beside those of an evaluation."""

import polars as pl

from fastclf.output import text


def restored(saved: pl.Series, dtype: pl.DataType) -> pl.Series:
    """A column as it was before it was written, with null for what cannot be of that type."""
    if saved.dtype == dtype:
        return saved
    spelt = text.plain(saved).cast(pl.String)
    if dtype.is_integer():
        spelt = spelt.str.strip_suffix(".0")  # pandas makes floats of integers beside a null
    if dtype == pl.Boolean:
        return spelt.str.to_lowercase().replace_strict({"true": True, "false": False}, default=None)
    try:
        if dtype == pl.Time:
            return spelt.str.to_time()
        if dtype in (pl.Date, pl.Datetime):
            zone = getattr(dtype, "time_zone", None)
            spelt = spelt.str.to_datetime(
                time_unit=getattr(dtype, "time_unit", None), time_zone=zone
            )
        return spelt.cast(dtype)
    except pl.exceptions.PolarsError:
        return pl.Series(saved.name, dtype=dtype).clear(len(saved))


def alike(ours: pl.Series, saved: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Both sides of a key in one dtype: ours if every saved value fits it, or else text."""
    if ours.dtype != pl.String and (typed := restored(saved, ours.dtype)).count() == saved.count():
        return ours, typed
    ours, saved = (text.plain(key).cast(pl.String) for key in (ours, saved))
    if (ours == "").any() and not (ours.has_nulls() or (saved == "").any()):
        saved = saved.fill_null("")  # a workbook has one blank for both
    is_exact = saved.is_in(ours.implode()).fill_null(True)
    return ours, saved.zip_with(is_exact, text.unescaped(saved))
