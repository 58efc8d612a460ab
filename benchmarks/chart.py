"""Draws the first table of docs/performance.md, so that the page and its chart can't disagree."""

import re
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"\| (.+?) \| (.+?) \| ([\d.]+)x \| (?:([\d.]+)x )?\|")
AHEAD, BEHIND = "#2a7ab0", "#d1603d"


def main() -> None:
    rows = ROW.findall((DOCS / "performance.md").read_text().split("\n## ")[0])
    ratios = [float(ratio) for _, _, ratio, _ in rows]
    aims = {place: float(aim) for place, (*_, aim) in enumerate(rows) if aim}

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "inferry", "font.size": 9})
    figure = Figure(figsize=(8.5, 0.8 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.barh(
        [f"{workload}, over {peer}" for workload, peer, _, _ in rows],
        [ratio - 1 for ratio in ratios],
        left=1,
        color=[AHEAD if ratio >= 1 else BEHIND for ratio in ratios],
    )
    axes.scatter(aims.values(), aims.keys(), marker="|", s=120, color="black", label="Our aim")
    axes.set_xscale("log", base=2)
    ticks = [0.75, 1, 1.5, 2, 3, 4, 6, 8]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set(xlabel="Inferry's speed over the fastest peer's", ylim=(len(rows) - 0.5, -0.5))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", alpha=0.25)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
