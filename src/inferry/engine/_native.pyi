from collections.abc import Sequence
from enum import Enum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Table: TypeAlias = NDArray[Any]  # float32, float16, or bfloat16 held as uint16
_Ids: TypeAlias = Sequence[int]
_Feed: TypeAlias = tuple[_Ids, int, _Ids, int, _Ids, _Ids, int]

PAGE_TOKENS: int
MAX_THREADS: int

def instruction_sets() -> list[str]: ...
def draw(
    isa: str,
    threads: int,
    logits: _Floats,
    draws: Sequence[tuple[int, float, float, float, float, float]],
    /,
) -> list[int]: ...

class Precision(Enum):
    fp32 = 0
    bf16 = 1
    int8 = 2

class Activation(Enum):
    none = 0
    relu = 1
    gelu = 2
    gelu_tanh = 3
    silu = 4
    tanh = 5

class Lookup(Enum):
    token = 0
    position = 1
    type = 2

class Pooling(Enum):
    first = 0
    last = 1
    max = 2
    mean = 3
    sum_over_root = 4
    weighted_mean = 5

class Cache:
    def __init__(self, pages: int, page_bytes: int, /) -> None: ...
    def copy(self, source: int, target: int, /) -> None: ...

class View:
    def __init__(self, buffer: int, offset: int, width: int, /) -> None: ...

class Program:
    def __init__(
        self, isa: str, precision: Precision, threads: int, step_tokens: int, context: int, /
    ) -> None: ...
    def add_buffer(self, width: int, /) -> int: ...
    def add_embed(self, out: View, table: _Table, by: Lookup, added: View | None) -> None: ...
    def add_norm(
        self,
        out: View,
        x: View,
        weight: _Floats,
        bias: _Floats | None,
        epsilon: float,
        centered: bool,
    ) -> None: ...
    def add_linear(
        self,
        out: View,
        x: View,
        parts: Sequence[_Table],
        bias: _Floats | None,
        gate: _Table | None,
        gate_bias: _Floats | None,
        center: _Floats | None,
        spread: _Floats | None,
        activation: Activation,
        residual: View | None,
    ) -> None: ...
    def add_angles(self, out: View, frequencies: Sequence[float], scale: float, /) -> None: ...
    def add_rotary(
        self, out: View, x: View, angles: View, head_width: int, interleaved: bool, /
    ) -> None: ...
    def add_causal_attention(
        self,
        out: View,
        queries: View,
        keys: View,
        values: View,
        head_width: int,
        scale: float,
        bias: _Table | None,
        window: int,
    ) -> None: ...
    def add_full_attention(
        self,
        out: View,
        queries: View,
        keys: View,
        values: View,
        head_width: int,
        scale: float,
        bias: _Table | None,
    ) -> None: ...
    def add_remember(self, keys: View, values: View, head_width: int, /) -> None: ...
    def add_cross_attention(
        self, out: View, queries: View, head_width: int, scale: float, /
    ) -> None: ...
    def add_select(self, out: View, x: View, /) -> None: ...
    def add_pool(self, out: View, x: View, pooling: Pooling, /) -> None: ...
    def finish(self, output: View | None, cache: Cache) -> None: ...
    def run(self, feeds: Sequence[_Feed], /) -> _Floats | None: ...
    @property
    def weight_bytes(self) -> int: ...
    @property
    def page_bytes(self) -> int: ...
