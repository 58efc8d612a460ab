"""The arrays that UTC, PaddleNLP's zero-shot classifier, reads.

    [CLS] [O-MASK] label [O-MASK] label ... [SEP] text_a [SEP] text_b [SEP]

Each label's block counts its own positions, and can't see the other blocks.
"""

from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

INPUTS = (
    "input_ids",
    "token_type_ids",
    "position_ids",
    "attention_mask",
    "omask_positions",
    "cls_positions",
)
_BLOCKED = -10000


class UtcPrompt(NamedTuple):
    ids: list[int]
    types: list[int]
    positions: list[int]
    edges: list[int]  # where each label's block starts, and then the first [SEP]


class UtcFormat(NamedTuple):
    cls: int
    sep: int
    pad: int
    omask: int
    num_positions: int

    @staticmethod
    def overhead(labels: list[list[int]]) -> int:
        """The tokens of a prompt that are not its texts'."""
        return 4 + sum(1 + len(label) for label in labels)

    def prompt(self, labels: list[list[int]], a: list[int], b: list[int], limit: int) -> UtcPrompt:
        """The texts are cut to fit `limit`, which must be at least the overhead."""
        room = limit - self.overhead(labels)
        if len(a) + len(b) > room:
            # A text that needs no more than its half leaves the rest to the other.
            half = room // 2
            a, b = (x[: room - len(y) if len(y) <= half else half] for x, y in ((a, b), (b, a)))
        blocks = [[self.omask, *label] for label in labels]
        edges = list(accumulate(map(len, blocks), initial=1))
        ids = [self.cls, *chain(*blocks), self.sep, *a, self.sep, *b, self.sep]
        types = [0] + [1] * (edges[-1] - 1) + [0] * (1 + len(a)) + [1] * (1 + len(b)) + [0]
        counts = chain([0], *(range(len(each)) for each in blocks), range(len(a) + len(b) + 2), [0])
        return UtcPrompt(ids, types, [min(each, self.num_positions - 1) for each in counts], edges)

    def batch(self, prompts: list[UtcPrompt]) -> dict[str, NDArray[Any]]:
        length = max(len(prompt.ids) for prompt in prompts)
        mask = np.full((len(prompts), 1, length, length), _BLOCKED, np.float32)
        for [own], prompt in zip(mask, prompts, strict=True):
            size, end = len(prompt.ids), prompt.edges[-1]
            own[:size, :size] = 0
            own[1:end, 1:end] = _BLOCKED
            for start, stop in pairwise(prompt.edges):
                own[start:stop, start:stop] = 0
        arrays = (
            _padded([prompt.ids for prompt in prompts], self.pad),
            _padded([prompt.types for prompt in prompts], 0),
            _padded([prompt.positions for prompt in prompts], 0),
            mask,
            _padded([prompt.edges[:-1] for prompt in prompts], 0),
            np.array([prompt.edges[-1] for prompt in prompts], np.int64),
        )
        return dict(zip(INPUTS, arrays, strict=True))


def _padded(rows: list[list[int]], padding: int) -> NDArray[np.int64]:
    width = max(map(len, rows))
    return np.array([row + [padding] * (width - len(row)) for row in rows], np.int64)
