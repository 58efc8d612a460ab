"""Whatever Python passes to the native module, the worst outcome is an exception."""

import numpy as np
import pytest

from inferry.engine._native import Activation, Precision, Program, View, draw

TABLE = np.ones((10, 8), np.float32)


def begun():
    program = Program("portable", Precision.fp32, 1, 40, 64)
    x, y = (View(program.add_buffer(8), 0, 8) for _ in range(2))
    program.add_embed(x, TABLE, False, None)
    return program, x, y


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        (([10], 0, [0], 1), "vocabulary"),
        (([-1], 0, [0], 1), "vocabulary"),
        (([1], 64, [0, 1, 0], 1), "context"),
        (([1], -1, [0], 1), "context"),
        (([1], 32, [0], 1), "too few pages"),
        (([1], 0, [2], 1), "outside the cache"),
        (([1], 0, [0], 2), "wanted"),
        (([1] * 41, 0, [0, 1], 1), "too many"),
    ],
)
def test_feeds(feed, message):
    program, x, y = begun()
    program.add_attention(y, x, x, x, 4, 1.0, 0)
    program.finish(y, 2)
    with pytest.raises(ValueError, match=message):
        program.run([feed])
    assert program.run([([9], 0, [1], 1)]).tolist() == [[1] * 8]


def test_shapes():
    program, x, y = begun()
    none = [None] * 5
    for message, attempt in {
        "outside its buffer": lambda: program.add_select(y, View(0, 1, 8)),
        "no such buffer": lambda: program.add_select(y, View(2, 0, 8)),
        "fewer positions": lambda: program.add_embed(y, TABLE, True, None),
        "must be floats": lambda: program.add_embed(y, TABLE.astype(np.int8), False, None),
        "differ in width": lambda: program.add_linear(y, x, [TABLE], *none, Activation.none, None),
        "norm's widths": lambda: program.add_norm(y, x, TABLE[0, :3], None, 0.1, False),
        "into heads": lambda: program.add_attention(y, x, x, x, 3, 1.0, 0),
        "not finished": lambda: program.run([]),
        "no such row": lambda: draw("portable", 1, TABLE, [(10, 1, 0, 1, 0, 0.5)]),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()
