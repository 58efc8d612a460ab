"""Draws the first table of docs/performance.md, so that the page and its chart can't disagree."""

from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"Xeon": "#3a9a5c", "Zen 5": "#2a7ab0", "Zen 3": "#e0a030"}


def read_table() -> list[list[str]]:
    page = (DOCS / "performance.md").read_text("utf-8").split("\n## ")[0]
    lines = (line for line in page.splitlines() if line.startswith("| "))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def main() -> None:
    _, *rows = read_table()
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "inferry", "font.size": 9})
    figure = Figure(figsize=(8.5, 0.8 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for machine, colour in COLOURS.items():
        if own := {i: ratio for i, (*_, cpu, ratio) in enumerate(rows) if cpu == machine}:
            lengths = [float(ratio.removesuffix("x")) - 1 for ratio in own.values()]
            bars = axes.barh([*own], lengths, 0.6, 1, color=colour, label=machine)
            axes.bar_label(bars, [*own.values()], padding=3)
    axes.set_yticks(range(len(rows)), [f"{workload}, over {peer}" for workload, peer, *_ in rows])
    axes.set_xscale("log", base=2)
    ticks = [0.75, 1, 1.5, 2, 3, 4, 6]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.margins(x=0.12)
    axes.use_sticky_edges = False
    axes.set(xlabel="Inferry's speed over the peer's", ylim=(len(rows) - 0.5, -0.5))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", alpha=0.25)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
