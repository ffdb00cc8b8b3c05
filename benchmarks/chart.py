"""Draws the first table of the benchmarks page, so that the page stays the one place for each figure.

python -m benchmarks.chart
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(
    r"\| (?P<work>[^|]+) \| (?P<peer>[^|]+) \| (?P<told>[\d.]+)x \| (?P<untold>[\d.]+)x \| (?P<target>[\d.]+)x"
)


def main():
    rows = [match for line in (DOCS / "benchmarks.md").read_text().splitlines() if (match := ROW.match(line))]
    figure = Figure(figsize=(10, 1 + 0.6 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    for column, label, shift in (("told", "told the step", -0.2), ("untold", "given only the devices", 0.2)):
        bars = axes.barh([place + shift for place in places], [float(row[column]) for row in rows], 0.38, label=label)
        axes.bar_label(bars, fmt="%.2fx", label_type="center", color="white", size=8)
    axes.scatter([float(row["target"]) for row in rows], places, s=500, c="black", marker="|", label="target")
    axes.set_yticks(places, [f"{row['work']}\nbeside {row['peer']}".replace("`", "") for row in rows], size=9)
    axes.set_xlabel("times as fast as the peer (GPT-2, fp32, two CPU cores)")
    axes.invert_yaxis()
    axes.legend(loc="lower right", frameon=False, markerscale=0.5)
    figure.savefig(DOCS / "pictures" / "speed.png", dpi=90)


if __name__ == "__main__":
    main()
