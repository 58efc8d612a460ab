"""From a label for each token to the stretches of text that they mark."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from inferry.engine.executors.base import Floats
from inferry.tasks.scores import softmax
from inferry.tasks.tokenizer import Offsets

# Begins, inside, ends or last, single or unit. A label without one counts as inside.
_LABEL = re.compile(r"(?:([BIELSU])[-_])?(.*)", re.DOTALL)


class Span(NamedTuple):
    label: str
    score: float
    start: int  # in characters, as Python counts them
    end: int
    text: str


def find_spans(text: str, offsets: Offsets, logits: Floats, labels: Sequence[str]) -> list[Span]:
    """A word has the label of its first token. A span's score is the mean of its words'."""
    runs: list[tuple[str, list[tuple[int, int, float]]]] = []
    open_kind = None
    for token, start, end in _words(text, offsets):
        best = int(logits[token].argmax())
        match = _LABEL.fullmatch(labels[best])
        assert match
        place, kind = match.groups()
        if labels[best] == "O":
            open_kind = None
            continue
        if kind != open_kind or place in ("B", "S", "U"):
            runs.append((kind, []))
        runs[-1][1].append((start, end, softmax(logits[token])[best]))
        open_kind = None if place in ("E", "L", "S", "U") else kind
    spans = []
    for kind, words in runs:
        start, end = words[0][0], words[-1][1]
        spans.append(Span(kind, fmean(score for *_, score in words), start, end, text[start:end]))
    return spans


def _words(text: str, offsets: Offsets) -> Iterator[tuple[int, int, int]]:
    """The first token of each, and its characters."""
    word = None
    for token, (start, end) in enumerate(offsets.tolist()):
        start = end - len(text[start:end].lstrip())
        if start == end:
            continue
        if word and (start < word[2] or all(map(_is_of_word, text[word[2] - 1 : start + 1]))):
            word = word[0], word[1], end
            continue
        if word:
            yield word
        word = token, start, end
    if word:
        yield word


def _is_of_word(character: str) -> bool:
    """Chinese and Japanese have no spaces, so each of their tokens is a word."""
    is_letter = unicodedata.category(character)[0] in "LMN"
    return is_letter and (
        unicodedata.east_asian_width(character) != "W" or "가" <= character <= "힣"
    )
