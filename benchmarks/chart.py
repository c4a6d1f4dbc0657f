"""Draw the first two tables of docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

import altair as alt
import polars as pl

DOCS = Path(__file__).parents[1] / "docs"

if __name__ == "__main__":
    text = (DOCS / "benchmarks.md").read_text("utf-8").partition("## Other inputs")[0]
    line = r"^\| ([^|]+) \|[^|]+\|[^|]+\| ([\d.]+)\u00d7 \|"
    rows = re.findall(line, text.replace("`", ""), re.M)
    data = pl.DataFrame(rows, ["work", "ratio"], orient="row").cast({"ratio": pl.Float64})
    low, high = min(data["ratio"].min() / 1.1, 1), data["ratio"].max() * 2
    base = alt.Chart(data).encode(
        alt.X("ratio", title="times faster than the fastest peer").scale(
            type="log", domain=[low, high], nice=False
        ),
        alt.Y("work", title=None, sort=None).axis(labelLimit=400),
    )
    bars = base.mark_bar(color="#0072b2").encode(x2=alt.datum(1))
    labels = base.mark_text(align="left", dx=4).encode(text="ratio")
    (bars + labels).properties(width=380).save(DOCS / "benchmarks.svg")
