"""Altair charts of an evaluation."""

from fastclf.errors import needs_extra

with needs_extra("plot", "Drawing charts"):
    from fastclf.plot.charts import Plot

__all__ = ["Plot"]
