"""Draws the first table of docs/performance.md, so that the page and its chart can't disagree."""

from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = ("#3a9a5c", "#e0a030", "#2a7ab0")  # of each machine


def read_table() -> list[list[str]]:
    page = (DOCS / "performance.md").read_text("utf-8").split("\n## ")[0]
    lines = (line for line in page.splitlines() if line.startswith("| "))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def main() -> None:
    (_, _, *machines, _), *rows = read_table()

    def ratios(column: int, offset: float = 0) -> dict[float, float]:
        return {i + offset: float(row[column][:-1]) for i, row in enumerate(rows) if row[column]}

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "inferry", "font.size": 9})
    figure = Figure(figsize=(8.5, 0.8 + 0.34 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for i, (machine, colour) in enumerate(zip(machines, COLOURS, strict=True)):
        bars = ratios(2 + i, 0.28 * (i - 1))
        axes.barh([*bars], [x - 1 for x in bars.values()], 0.28, 1, color=colour, label=machine)
    aims = ratios(-1)
    axes.scatter(aims.values(), aims.keys(), marker="|", s=160, color="black", label="Aim")
    axes.set_yticks(range(len(rows)), [f"{workload}, over {peer}" for workload, peer, *_ in rows])
    axes.set_xscale("log", base=2)
    ticks = [0.75, 1, 1.5, 2, 3, 4, 6, 8]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set(xlabel="Inferry's speed over the peer's", ylim=(len(rows) - 0.5, -0.5))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", alpha=0.25)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
