from collections.abc import Sequence
from enum import Enum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Table: TypeAlias = NDArray[Any]  # float32, float16, or bfloat16 held as uint16
_Ids: TypeAlias = Sequence[int]
_Numbers: TypeAlias = Sequence[float]
_Feed: TypeAlias = tuple[
    _Ids,
    int,
    _Ids,
    int,
    _Ids,
    _Ids,
    int,
    _Ids,
    int,
    Sequence[tuple[int, int]],
    _Floats | None,
    bool,
    int,
]

PAGE_TOKENS: int
MAX_THREADS: int

def instruction_sets() -> list[str]: ...
def amx_refusal() -> int: ...
def draw(
    isa: str,
    threads: int,
    logits: _Floats,
    draws: Sequence[tuple[int, float, float, float, float, float]],
    /,
) -> list[int]: ...

class Width(Enum):
    fp32 = 0
    bf16 = 1
    int8 = 2

class Format(Enum):
    fp32 = 0
    bf16 = 1
    int8 = 2
    int6 = 3
    int4 = 4
    codes4 = 5
    codes4_by16 = 6
    table4 = 7
    codes5 = 8
    codes6_by16 = 9
    codes8 = 10

class Dtype(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int8 = 4

class Offsets(Enum):
    none = 0
    minimums = 1
    zeros = 2

class Activation(Enum):
    none = 0
    relu = 1
    gelu = 2
    gelu_tanh = 3
    silu = 4
    tanh = 5
    sigmoid = 6
    clamped_swiglu = 7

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

class Arena:
    @property
    def used_bytes(self) -> int: ...

class Coding:
    def __init__(self, dtype: Dtype, offsets: Offsets, zero: int, levels: _Ids, /) -> None: ...

class PackedMatrix:
    def __init__(
        self,
        isa: str,
        memory: Arena,
        format: Format,
        outputs: int,
        inputs: int,
        gated: bool = False,
        experts: int = 1,
        center: _Floats | None = None,
        spread: _Floats | None = None,
        order: _Ids = (),
        coding: Coding | None = None,
    ) -> None: ...
    def pack(self, first_row: int, threads: int, rows: _Table, /) -> None: ...
    def pack_codes(
        self,
        first_row: int,
        threads: int,
        codes: NDArray[np.uint8],
        scales: NDArray[Any],
        offsets: NDArray[Any] | None,
        outer_scales: NDArray[np.float16] | None,
        outer_minimums: NDArray[np.float16] | None,
    ) -> None: ...
    def contents(self) -> list[NDArray[np.uint8]]: ...
    def set_bias(self, first_row: int, bias: _Floats, /) -> None: ...

class Cache:
    def __init__(self, pages: int, page_bytes: int, /) -> None: ...
    def copy(self, source: int, target: int, /) -> None: ...

class View:
    def __init__(self, buffer: int, offset: int, width: int, /) -> None: ...

class Scoring:
    def __init__(
        self, head_width: int, scale: float, bias: _Numbers, cap: float, sinks: _Numbers, /
    ) -> None: ...

class RelativeScores:
    def __init__(self, by_query: View, by_key: View, buckets: _Ids, /) -> None: ...

class Routing:
    def __init__(self, scores: View, count: int, normalized: bool, scales: _Numbers, /) -> None: ...

class Program:
    def __init__(
        self,
        isa: str,
        weights: Arena,
        width: Width,
        threads: int,
        step_tokens: int,
        context: int,
        /,
    ) -> None: ...
    def add_buffer(self, width: int, /) -> int: ...
    def add_embed(
        self, out: View, table: _Table, by: Lookup, added: View | None, scale: float = 1
    ) -> None: ...
    def add_packed_embed(
        self, out: View, table: PackedMatrix, by: Lookup, added: View | None, scale: float = 1
    ) -> None: ...
    def add_norm(
        self,
        out: View,
        x: View,
        weight: _Numbers,
        bias: _Numbers,
        epsilon: float,
        centered: bool,
        /,
    ) -> None: ...
    def add_linear(
        self,
        out: View,
        x: View,
        weights: PackedMatrix,
        activation: Activation,
        residual: View | None,
        updates: Sequence[tuple[int, int, _Table, _Table]] = (),
    ) -> None: ...
    def add_experts(
        self,
        out: View,
        x: View,
        routing: Routing,
        up: PackedMatrix,
        activation: Activation,
        down: PackedMatrix,
        residual: View | None,
    ) -> None: ...
    def add_sum(self, out: View, first: View, second: View, scale: float, /) -> None: ...
    def add_product(
        self, out: View, first: View, second: View, activation: Activation, /
    ) -> None: ...
    def add_soft_cap(self, x: View, cap: float, /) -> None: ...
    def add_input(self, out: View, otherwise: View | None = None) -> None: ...
    def add_unfold(self, out: View, x: View, /) -> None: ...
    def add_convolution(
        self, out: View, x: View, weights: _Numbers, bias: _Numbers, activation: Activation, /
    ) -> None: ...
    def add_delta_rule(
        self,
        out: View,
        queries: View,
        keys: View,
        values: View,
        key_width: int,
        decays: View,
        rates: View,
        speeds: _Numbers,
        /,
    ) -> None: ...
    def add_angles(self, out: View, frequencies: Sequence[float], scale: float, /) -> None: ...
    def add_rotary(
        self, out: View, x: View, angles: View, head_width: int, interleaved: bool, /
    ) -> None: ...
    def add_causal_attention(
        self, out: View, queries: View, keys: View, values: View, scoring: Scoring, window: int, /
    ) -> int: ...
    def add_shared_attention(
        self, out: View, queries: View, scoring: Scoring, earlier: int, /
    ) -> None: ...
    def add_full_attention(
        self,
        out: View,
        queries: View,
        keys: View,
        values: View,
        scoring: Scoring,
        window: int = 0,
        ahead: int = 0,
        relative: RelativeScores | None = None,
    ) -> None: ...
    def add_write_kv(self, keys: View, values: View, head_width: int, /) -> None: ...
    def add_cross_attention(
        self, out: View, queries: View, head_width: int, scale: float, /
    ) -> None: ...
    def add_select(self, out: View, x: View, /) -> None: ...
    def add_pool(self, out: View, x: View, pooling: Pooling, /) -> None: ...
    def finish(self, output: View | None, caches: Sequence[Cache]) -> None: ...
    def run(self, feeds: Sequence[_Feed], /) -> _Floats | None: ...
    @property
    def page_bytes(self) -> tuple[int, int, int]: ...
    @property
    def scratch_bytes(self) -> int: ...
