"""Whatever Python passes to the native module, the worst outcome is an exception."""

import numpy as np
import pytest

from inferry.engine._native import (
    Activation,
    Arena,
    Cache,
    Format,
    Lookup,
    PackedMatrix,
    Pooling,
    Program,
    Scoring,
    View,
    Width,
    draw,
)
from inferry.engine.executors.base import Feed

TABLE = np.ones((10, 8), np.float32)
HEADS = Scoring(4, 1.0, [], 0, [])


def caches(program, slack=0):
    return [Cache(2, max(0, size + slack)) for size in program.page_bytes]


def begun():
    program = Program("portable", Arena(), Width.fp32, 1, 40, 64)
    x, y = (View(program.add_buffer(8), 0, 8) for _ in range(2))
    program.add_embed(x, TABLE, Lookup.token, None)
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
        (([1], 0, [0], 1, [0, 0]), "types and tokens"),
        (([1], 0, [0], 1, [-1]), "type is unknown"),
    ],
)
def test_feeds(feed, message):
    program, x, y = begun()
    program.add_causal_attention(y, x, x, x, HEADS, 0)
    program.finish(y, caches(program))
    with pytest.raises(ValueError, match=message):
        program.run([Feed(*feed)])
    assert program.run([Feed([9], 0, [1], 1)]).tolist() == [[1] * 8]


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        (Feed([1], 0, [], 1, [], [0], 0), "source is empty"),
        (Feed([1], 0, [], 1, [], [0, 1, 0], 65), "longer than the context"),
        (Feed([1], 0, [], 1, [], [0], 33), "too few pages"),
        (Feed([1], 0, [], 1, [], [2], 1), "outside the cache"),
        (Feed([1], 1, [], 1, [], [0], 1), "fed at once"),
        (Feed([1], 0, [], 1, [10], [0], 1), "type is unknown"),
    ],
)
def test_sources_and_types(feed, message):
    program, x, y = begun()
    program.add_embed(y, TABLE, Lookup.type, x)
    program.add_full_attention(x, y, y, y, HEADS)
    program.add_cross_attention(y, x, 4, 1.0)
    with pytest.raises(ValueError, match="too small"):
        program.finish(y, caches(program, -4))
    program.finish(y, caches(program))
    with pytest.raises(ValueError, match=message):
        program.run([feed])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window_pages": [-1, -1]}, "outside the cache"),
        ({"window_pages": [-1]}, "too few pages"),
        ({"state": 2}, "outside the cache"),
        ({"saves": [(1, 2)]}, "outside the cache"),
        ({"saves": [(2, 0)]}, "out of order"),
    ],
)
def test_windows_and_states(changes, message):
    program, x, y = begun()
    program.add_causal_attention(y, x, x, x, HEADS, 5)
    program.add_convolution(x, y, [1.0] * 16, [], Activation.none)
    program.finish(x, caches(program))
    feed = Feed([1], 40, [], 1, window_pages=[-1, 0], saves=[(1, 0)])
    assert program.run([feed]).shape == (1, 8)
    with pytest.raises(ValueError, match=message):
        program.run([feed._replace(**changes)])


def test_shapes():
    program, x, y = begun()

    def matrix(kind=Format.int4, inputs=8, isa="portable", **more):
        return PackedMatrix(isa, Arena(), kind, 10, inputs, **more)

    codes = np.zeros((10, 32), np.uint8)
    for message, attempt in {
        "outside its buffer": lambda: program.add_select(y, View(0, 1, 8)),
        "no such buffer": lambda: program.add_select(y, View(2, 0, 8)),
        "fewer positions": lambda: program.add_embed(y, TABLE, Lookup.position, None),
        "must be floats": lambda: program.add_embed(y, TABLE.astype(np.int8), Lookup.token, None),
        "differ in width": lambda: program.add_linear(y, x, matrix(), Activation.none, None),
        "outside their matrix": lambda: matrix().pack(1, 1, TABLE),
        "takes codes": lambda: matrix(Format.codes4, 32).pack(0, 1, TABLE),
        "multiple of 32": lambda: matrix(Format.codes4),
        "isn't there": lambda: matrix(Format.codes4, 32, order=[32] * 32),
        "type or shape": lambda: matrix(Format.codes4, 32).pack_codes(
            0, 1, codes, TABLE, None, None, None
        ),
        "norm's widths": lambda: program.add_norm(y, x, [1.0] * 3, [], 0.1, False),
        "into heads": lambda: program.add_causal_attention(
            y, x, x, x, Scoring(3, 1.0, [], 0, []), 0
        ),
        "wrong shape": lambda: program.add_full_attention(
            y, x, x, x, Scoring(4, 1.0, [0.0] * 4, 0, [])
        ),
        "of its own": lambda: program.add_pool(x, x, Pooling.mean),
        "outside the cache": lambda: Cache(2, 64).copy(0, 2),
        "not finished": lambda: program.run([]),
        "no such row": lambda: draw("portable", 1, TABLE, [(10, 1, 0, 1, 0, 0.5)]),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()
