"""The manual's pages, and the fenced blocks in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
SHELLS, PYTHONS = ("sh", "bash", "shell", "console"), ("python", "py")

_EXCUSE = r"(?:not run: |run by |from )(?:(?!-->).)+"
_BLOCK = re.compile(
    rf"^(?:<!-- (?P<excuse>{_EXCUSE}) -->\s*)?```(?P<language>\w*)\n(?P<text>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)
_COMPARISON = re.compile(r"^\|[^|]+\| Inferry \|\n\|---\|---\|\n((?:\|.+\n)+)", re.MULTILINE)


class Block(NamedTuple):
    line: int
    language: str
    text: str
    excuse: str | None

    @property
    def file(self):
        """The file that it holds or changes, which a comment on its first line names."""
        return (found := re.match(r"# ([\w./-]+\.\w+)\n", self.text)) and found[1]

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines() if self.language in SHELLS else []
        return [line for line in lines if line.strip() and not line.startswith("#")]

    @property
    def promises(self):
        return re.findall(r"# => (.+)", self.text)


class Page:
    def __init__(self, path):
        self.path, self.text = path, path.read_text()
        self.prose = _BLOCK.sub("", self.text)
        whole = re.search(rf"<!-- page ({_EXCUSE}) -->", self.text, re.DOTALL)
        self.blocks = [
            Block(
                self.text.count("\n", 0, found.start("text")),
                found["language"],
                found["text"],
                found["excuse"] or (whole and whole[1]),
            )
            for found in _BLOCK.finditer(self.text)
        ]

    def __str__(self):
        return self.path.name

    @property
    def steps(self):
        """The blocks that a reader would save or run."""
        active = (each for each in self.blocks if each.file or each.language in SHELLS + PYTHONS)
        return [each for each in active if not each.excuse]

    @property
    def spans(self):
        """The code in its prose, except what a comparison quotes from another program."""
        prose = self.prose
        for theirs, _ in self.comparisons:
            prose = prose.replace(f"\n| {theirs} |", "\n|")
        return [" ".join(each.split()) for each in re.findall(r"`([^`]+)`", prose)]

    @property
    def comparisons(self):
        """The rows of the tables that set another program beside Inferry."""
        rows = "".join(_COMPARISON.findall(self.prose)).splitlines()
        return [row.strip("| ").split(" | ") for row in rows]

    @property
    def links(self):
        return re.findall(r"\]\(([^)\s]+)\)", self.prose)

    @property
    def anchors(self):
        """As GitHub makes them."""
        headings = re.findall(r"^#+ (.+)", self.prose, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


PAGES = [Page(path) for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))]
