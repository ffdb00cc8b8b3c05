"""Draws the first table of the benchmarks page, so that the page stays the one place for each figure.

python -m benchmarks.chart
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"\| (?P<work>[^|]+) \| (?P<peer>[^|]+) \| (?P<speed>[\d.]+)x")


def main():
    table = next(part for part in (DOCS / "benchmarks.md").read_text().split("\n\n") if part.startswith("|"))
    rows = [match for line in table.splitlines() if (match := ROW.match(line))]
    figure = Figure(figsize=(10, 1 + 0.45 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    bars = axes.barh(places, [float(row["speed"]) for row in rows], 0.6)
    axes.bar_label(bars, [f"{row['speed']}x" for row in rows], padding=3, size=9)
    axes.margins(0.08, 0.01)
    axes.set_yticks(places, [f"{row['work']}\nbeside {row['peer']}".replace("`", "") for row in rows], size=9)
    axes.set_xlabel("times as fast as the peer (small models, fp32, two CPU cores)")
    axes.invert_yaxis()
    figure.savefig(DOCS / "pictures" / "speed.png", dpi=90)


if __name__ == "__main__":
    main()
