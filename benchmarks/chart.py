"""Draw the first table of docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

import altair as alt
import polars as pl

DOCS = Path(__file__).parents[1] / "docs"

if __name__ == "__main__":
    table = (DOCS / "benchmarks.md").read_text("utf-8").split("\n## ")[2]
    rows = re.findall(r"^\| (.+?) \|.+\| ([\d.]+)\u00d7 \|", table.replace("`", ""), re.M)
    data = pl.DataFrame(rows, ["work", "ratio"], orient="row").cast({"ratio": pl.Float64})
    base = alt.Chart(data).encode(
        alt.X("ratio", title="times faster than the fastest peer").scale(
            type="log", domain=[1, 150], nice=False
        ),
        alt.Y("work", title=None, sort=None).axis(labelLimit=320),
    )
    bars = base.mark_bar(color="#0072b2").encode(x2=alt.datum(1))
    labels = base.mark_text(align="left", dx=4).encode(text="ratio")
    (bars + labels).properties(width=380).save(DOCS / "benchmarks.svg")
