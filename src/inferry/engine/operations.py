"""The operations that an architecture is written in.

A value has one row for each token in the step, whichever sequence that token belongs to.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from inferry.engine.stored import Stored
from inferry.engine.weights import Affine

# `clamped_swiglu` is gpt-oss's gate. It clamps both factors at 7, and adds 1 to the second.
Activation = Literal[
    "none", "relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid", "clamped_swiglu"
]
Lookup = Literal["token", "position", "type"]  # which of a token's numbers picks its embedding
Pooling = Literal["first", "last", "max", "mean", "sum_over_root", "weighted_mean"]

# By the names that configs use.
ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class Value:
    """Some columns of an operation's result."""

    result: int
    width: int
    offset: int = 0

    def split(self, *widths: int) -> list["Value"]:
        offsets = accumulate(widths, initial=self.offset)
        return [Value(self.result, *part) for part in zip(widths, offsets, strict=False)]


@dataclass(frozen=True)
class Operation:
    out: Value

    def operands(self) -> dict[str, Value]:
        fields = vars(self).items()
        return {name: value for name, value in fields if isinstance(value, Value) and name != "out"}


@dataclass(frozen=True)
class Input(Operation):
    """The row of floats that is fed with each token, such as the pixels of a patch."""

    otherwise: Value | None = None  # for a token that is fed none. By default, zeros


@dataclass(frozen=True)
class Embed(Operation):
    table: Stored
    by: Lookup
    added: Value | None
    scale: float


@dataclass(frozen=True)
class Norm(Operation):
    x: Value
    parameters: Affine
    epsilon: float
    centered: bool


@dataclass(frozen=True)
class Linear(Operation):
    x: Value
    parts: tuple[Affine, ...]
    gate: Affine | None = None
    activation: Activation = "none"
    residual: Value | None = None
    is_head: bool = False
    cap: float | None = None  # an output becomes cap * tanh(output / cap)
    is_sensitive: bool = False  # so small, and so decisive, that it keeps at least 16 bits
    by_head: bool = False  # each part takes its own share of `x`

    @property
    def num_weights(self) -> int:
        return self.parts[0].weight.shape[1] * self.out.width * (2 if self.gate else 1)


class FeedForward(NamedTuple):
    gate: Affine
    up: Affine
    down: Affine


@dataclass(frozen=True, eq=False)
class Experts(Operation):
    """Each token goes through the `count` experts with the highest scores.

    Their outputs are weighted by the softmax of all the scores or, if `normalized`, of their own.
    """

    x: Value
    scores: Value
    experts: Sequence[FeedForward]
    count: int
    normalized: bool
    activation: Activation
    residual: Value | None
    scales: Stored | None  # one more factor for each expert's output

    @property
    def num_weights(self) -> int:
        """Those that one token uses."""
        return 3 * self.count * self.x.width * self.experts[0].up.weight.shape[0]


@dataclass(frozen=True)
class Add(Operation):
    x: Value
    y: Value
    scale: Stored | None  # one number


@dataclass(frozen=True)
class Multiply(Operation):
    x: Value
    y: Value
    activation: Activation  # of `x`


@dataclass(frozen=True)
class Unfold(Operation):
    x: Value


@dataclass(frozen=True)
class Convolve(Operation):
    """Recurrent: its state is the last few inputs."""

    x: Value
    parameters: Affine  # the weight is [channels, taps], with the oldest token's first
    activation: Activation


@dataclass(frozen=True)
class DeltaRule(Operation):
    """Recurrent: each head's state is a matrix that maps keys to values. For each token,

        state *= exp(-speed * softplus(decay))
        state += key[:, None] * sigmoid(rate) * (value - key @ state)
        out = query @ state

    With fewer heads of keys than of values, neighbours share them.
    """

    queries: Value
    keys: Value
    values: Value
    key_width: int
    decays: Value
    rates: Value
    speeds: Stored


@dataclass(frozen=True)
class Angles(Operation):
    frequencies: Sequence[float]
    scale: float


@dataclass(frozen=True)
class Rotary(Operation):
    x: Value
    angles: Value
    head_width: int
    interleaved: bool


@dataclass(frozen=True)
class Attention(Operation):
    queries: Value
    keys: Value
    values: Value
    head_width: int
    scale: float
    causal: bool = True
    window: int | None = None  # a query sees the keys that are fewer than so many tokens away
    # [heads, 2 * reach + 1]: added to the score of a key that lies -reach to reach tokens after its
    # query. Keys further off get the nearer end.
    bias: Stored | None = None
    is_cached: bool = False  # if not, each sequence must be fed at once
    cap: float | None = None  # a score becomes cap * tanh(score / cap)
    sinks: Stored | None = None  # for each head, one more score, whose value is zero
    # DeBERTa's: `buckets` is by distance, like `bias`. It names a column of each head, which is
    # added to the unscaled score from the query's row of `by_query` and the key's of `by_key`.
    by_query: Value | None = None
    by_key: Value | None = None
    buckets: Sequence[int] = ()


@dataclass(frozen=True)
class WriteKV(Operation):
    """An encoder caches keys and values, for the `CrossAttention` of the same rank. No result."""

    keys: Value
    values: Value
    head_width: int


@dataclass(frozen=True)
class CrossAttention(Operation):
    queries: Value
    head_width: int
    scale: float


@dataclass(frozen=True)
class Select(Operation):
    """Keeps the rows of the tokens whose logits are wanted."""

    x: Value


@dataclass(frozen=True)
class Pool(Operation):
    """Makes one row of each sequence. The results of several poolings lie side by side."""

    x: Value
    poolings: tuple[Pooling, ...]
