"""Finds the passages that answer a question, in a folder of Markdown files.

python examples/search.py ./docs "How do I turn on TLS?"
"""

import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import inferry


class Passage(NamedTuple):
    file: Path
    text: str


def read_passages(folder: Path) -> list[Passage]:
    return [
        Passage(file, text)
        for file in sorted(folder.rglob("*.md"))
        for section in file.read_text("utf-8").split("\n#")
        for text in textwrap.wrap(section, 500)
    ]


def main(folder: str, question: str) -> None:
    passages = read_passages(Path(folder))

    embedder = inferry.Embedder("sentence-transformers/all-MiniLM-L6-v2", precision="int8")
    vectors = embedder.embed([passage.text for passage in passages])

    similarities = vectors @ embedder.embed(question)
    candidates = [passages[i] for i in similarities.argsort()[-20:]]

    reranker = inferry.Reranker("cross-encoder/ms-marco-MiniLM-L6-v2", precision="int8")
    for index, score in reranker.rank(question, [each.text for each in candidates], top_n=3):
        file, text = candidates[index]
        print(f"{score:.2f} {file}: {textwrap.shorten(text, 100)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
