"""Draws docs/performance.svg from that page's tables, so that the two cannot disagree."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_HEADINGS = "### Two threads", "### One thread"


def draw(page: str) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, heading in zip(panels, _HEADINGS, strict=True):
        table = next(part for part in page.split(heading)[1].split("\n\n") if part[:1] == "|")
        (_, *passes), _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
        rows = [row for row in rows if "mean" not in row[0]]
        for column, (name, marker) in enumerate(zip(passes, "os^xxxx", strict=True), 1):
            points = [(float(r[column].split()[0]), r[0]) for r in rows if r[column] != "–"]  # noqa: RUF001
            axes.scatter(*zip(*points, strict=True), label=name, marker=marker)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(title=heading.strip("# "), xscale="log", xlabel="times as fast as the wheel")
        axes.set_xticks([1, 2, 3, 5, 10], ["1", "2", "3", "5", "10"])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].invert_yaxis()
    panels[1].legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


if __name__ == "__main__":
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    draw(PAGE.read_text("utf-8")).savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})
