"""GGUF's block types, each mapped exactly onto a `Coding`.

A type's function takes its blocks' fields, each [rows, blocks, ...], and rearranges them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferry.engine.quantized import MXFP4, CodedRows, Coding, mxfp4_scales, split_bytes

_Blocks = NDArray[Any]
_Bytes = NDArray[np.uint8]

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class BlockType:
    name: str
    weights: int  # in a block
    layout: np.dtype[Any]
    coding: Coding | None = None  # none for floats
    rearrange: Callable[[_Blocks], CodedRows] | None = None

    @property
    def size(self) -> int:
        return self.layout.itemsize

    def coded(self, blocks: _Blocks) -> CodedRows:
        assert self.rearrange
        rows = len(blocks)
        parts: list[Any] = [
            part if part is None else np.ascontiguousarray(part).reshape(rows, -1)
            for part in self.rearrange(blocks)
        ]
        return CodedRows(*parts)


def _layout(**fields: int | str) -> np.dtype[Any]:
    """A number stands for so many bytes."""
    return np.dtype([(name, f"({k},)u1" if type(k) is int else k) for name, k in fields.items()])


def _small(blocks: _Blocks) -> CodedRows:
    """Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL."""
    fields = blocks.dtype.names or ()
    codes = split_bytes(blocks["low"], 4, run=16)
    if "high" in fields:
        codes |= np.unpackbits(blocks["high"], axis=-1, bitorder="little") << 4
    return CodedRows(codes, blocks["d"], -blocks["m"] if "m" in fields else None)


def _q8_0(blocks: _Blocks) -> CodedRows:
    return CodedRows(blocks["low"] ^ 128, blocks["d"])


def _mxfp4(blocks: _Blocks) -> CodedRows:
    return CodedRows(split_bytes(blocks["low"], 4, run=16), mxfp4_scales(blocks["exponent"]))


def _q2_k(blocks: _Blocks) -> CodedRows:
    both = blocks["scales"]
    scales, minimums = (both & 15).view(np.int8), (both >> 4).view(np.int8)
    codes = split_bytes(blocks["low"], 2, run=32)
    return CodedRows(codes, scales, minimums, blocks["d"], blocks["m"])


def _q3_k(blocks: _Blocks) -> CodedRows:
    codes: NDArray[Any] = (
        split_bytes(blocks["low"], 2, run=32) | split_bytes(blocks["high"], 1, run=32) << 2
    )
    scales = split_bytes(blocks["scales"], 4, run=8) | split_bytes(blocks["more"], 2, run=4) << 4
    return CodedRows(codes, _less_32(scales), None, blocks["d"])


def _q4_k(blocks: _Blocks) -> CodedRows:
    """And Q5_K."""
    codes = split_bytes(blocks["low"], 4, run=32)
    if "high" in (blocks.dtype.names or ()):
        codes |= split_bytes(blocks["high"], 1, run=32) << 4

    def six_bits(first: _Bytes, nibbles: _Bytes) -> NDArray[np.int8]:
        """The last four of eight keep their top bits in those that the first four leave free."""
        return np.concatenate([first & 63, nibbles | first >> 6 << 4], axis=-1).view(np.int8)

    scales = six_bits(blocks["scales"], blocks["more"] & 15)
    minimums = six_bits(blocks["minimums"], blocks["more"] >> 4)
    return CodedRows(codes, scales, minimums, blocks["d"], blocks["m"])


def _q6_k(blocks: _Blocks) -> CodedRows:
    codes: NDArray[Any] = (
        split_bytes(blocks["low"], 4, run=64) | split_bytes(blocks["high"], 2, run=32) << 4
    )
    return CodedRows(codes, blocks["scales"].view(np.int8), None, blocks["d"])


def _iq4_xs(blocks: _Blocks) -> CodedRows:
    scales = split_bytes(blocks["scales"], 4) | split_bytes(blocks["more"], 2) << 4
    return CodedRows(split_bytes(blocks["low"], 4, run=16), _less_32(scales), None, blocks["d"])


def _less_32(scales: NDArray[Any]) -> NDArray[np.int8]:
    return scales.view(np.int8) - np.int8(32)


_F16 = "<f2"
_K4: dict[str, int | str] = {"d": _F16, "m": _F16, "scales": 4, "minimums": 4, "more": 4}

# By their numbers in a file.
BLOCK_TYPES = {
    0: BlockType("F32", 1, np.dtype("<f4")),
    1: BlockType("F16", 1, np.dtype(_F16)),
    30: BlockType("BF16", 1, np.dtype("<u2")),
    8: BlockType("Q8_0", 32, _layout(d=_F16, low=32), Coding(8, 32, "float16", zero=128), _q8_0),
    2: BlockType("Q4_0", 32, _layout(d=_F16, low=16), Coding(4, 32, "float16", zero=8), _small),
    3: BlockType(
        "Q4_1", 32, _layout(d=_F16, m=_F16, low=16), Coding(4, 32, "float16", "minimums"), _small
    ),
    6: BlockType(
        "Q5_0", 32, _layout(d=_F16, high=4, low=16), Coding(5, 32, "float16", zero=16), _small
    ),
    7: BlockType(
        "Q5_1",
        32,
        _layout(d=_F16, m=_F16, high=4, low=16),
        Coding(5, 32, "float16", "minimums"),
        _small,
    ),
    10: BlockType(
        "Q2_K",
        256,
        _layout(scales=16, low=64, d=_F16, m=_F16),
        Coding(4, 16, "int8", "minimums"),
        _q2_k,
    ),
    11: BlockType(
        "Q3_K",
        256,
        _layout(high=32, low=64, scales=8, more=4, d=_F16),
        Coding(4, 16, "int8", zero=4),
        _q3_k,
    ),
    12: BlockType("Q4_K", 256, _layout(**_K4, low=128), Coding(4, 32, "int8", "minimums"), _q4_k),
    13: BlockType(
        "Q5_K", 256, _layout(**_K4, high=32, low=128), Coding(5, 32, "int8", "minimums"), _q4_k
    ),
    14: BlockType(
        "Q6_K",
        256,
        _layout(low=128, high=64, scales=16, d=_F16),
        Coding(6, 16, "int8", zero=32),
        _q6_k,
    ),
    20: BlockType(
        "IQ4_NL", 32, _layout(d=_F16, low=16), Coding(4, 32, "float16", levels=_IQ4_LEVELS), _small
    ),
    23: BlockType(
        "IQ4_XS",
        256,
        _layout(d=_F16, more=2, scales=4, low=128),
        Coding(4, 32, "int8", levels=_IQ4_LEVELS),
        _iq4_xs,
    ),
    39: BlockType("MXFP4", 32, _layout(exponent="u1", low=16), MXFP4, _mxfp4),
}
UNREAD_TYPES = {
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
}
