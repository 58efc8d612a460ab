"""The operations that an architecture is written in, and the recorder of a forward pass.

A value has one row for each token in the step, whichever sequence that token belongs to.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count
from typing import Literal

from inferry.engine.stored import Stored
from inferry.engine.weights import Affine

Activation = Literal["none", "relu", "gelu", "gelu_tanh", "silu", "tanh"]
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

    @property
    def num_weights(self) -> int:
        return self.x.width * self.out.width * (2 if self.gate else 1)


@dataclass(frozen=True)
class Add(Operation):
    x: Value
    y: Value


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
    causal: bool
    window: int | None  # a query sees the keys that are fewer than this many tokens away
    # [heads, 2 * reach + 1]: added to the score of a key that lies -reach to reach tokens after its
    # query. Keys further off get the nearer end.
    bias: Stored | None
    is_cached: bool = False  # if not, each sequence must be fed at once


@dataclass(frozen=True)
class Remember(Operation):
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


class Graph:
    """Records a forward pass. A decoder's has its encoder's, which runs once for each source."""

    def __init__(self, context: int, encoder: "Graph | None" = None, start_token: int = 0) -> None:
        self.context = context
        self.encoder = encoder
        self.start_token = start_token  # what a decoder is fed first, if it has an encoder
        self.sample: list[int] = []  # tokens of ordinary text, which int4 is calibrated on
        self.has_large_keys = False  # too large for 16 bits to tell apart
        self.operations: list[Operation] = []
        self._results = count()

    @property
    def output(self) -> Value:
        return self.operations[-1].out

    @property
    def has_head(self) -> bool:
        return isinstance(last := self.operations[-1], Linear) and last.is_head

    def table_size(self, by: Lookup) -> int:
        """How many tokens, positions or types have an embedding. 0 if none is looked up."""
        tables = (op.table for op in self.operations if isinstance(op, Embed) and op.by == by)
        return min((table.shape[0] for table in tables), default=0)

    def spent_results(self) -> list[set[int]]:
        """For each operation, the results that it is the last to read."""
        reads = [{x.result for x in op.operands().values()} for op in self.operations]
        last_reader = {result: i for i, results in enumerate(reads) for result in results}
        return [{each for each in own if last_reader[each] == i} for i, own in enumerate(reads)]

    def embed(
        self, table: Stored, *, by: Lookup = "token", added: Value | None = None, scale: float = 1
    ) -> Value:
        """`scale * row + added`"""
        return self._add(Embed(self._new(table.shape[1]), table, by, added, scale))

    def rms_norm(self, x: Value, parameters: Affine, epsilon: float) -> Value:
        """Normalises each run of columns that is as long as the weight: a row, or each head."""
        return self._add(Norm(self._new(x.width), x, parameters, epsilon, centered=False))

    def layer_norm(self, x: Value, parameters: Affine, epsilon: float) -> Value:
        return self._add(Norm(self._new(x.width), x, parameters, epsilon, centered=True))

    def linear(
        self,
        x: Value,
        *parts: Affine,
        gate: Affine | None = None,
        activation: Activation = "none",
        residual: Value | None = None,
    ) -> Value:
        """`activation(parts(x)) + residual`, or `activation(gate(x)) * parts(x) + residual`.

        The outputs of several parts lie side by side.
        """
        out = self._new(sum(part.weight.shape[0] for part in parts))
        return self._add(Linear(out, x, parts, gate, activation, residual))

    def add(self, x: Value, y: Value) -> Value:
        return self._add(Add(self._new(x.width), x, y))

    def angles(self, frequencies: Sequence[float], scale: float = 1.0) -> Value:
        """What `rotary` needs to know of each token's position."""
        return self._add(Angles(self._new(2 * len(frequencies)), frequencies, scale))

    def rotary(
        self, x: Value, angles: Value, head_width: int, *, interleaved: bool = False
    ) -> Value:
        return self._add(Rotary(self._new(x.width), x, angles, head_width, interleaved))

    def attention(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        head_width: int,
        *,
        scale: float | None = None,
        causal: bool = True,
        window: int | None = None,
        bias: Stored | None = None,
    ) -> Value:
        """Self-attention. With fewer keys than queries, groups of heads share them."""
        scale = head_width**-0.5 if scale is None else scale
        out = self._new(queries.width)
        return self._add(
            Attention(out, queries, keys, values, head_width, scale, causal, window, bias, causal)
        )

    def cross_attention(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        head_width: int,
        *,
        scale: float | None = None,
    ) -> Value:
        """Attends to the whole source. `keys` and `values` are results of the encoder."""
        assert self.encoder
        self.encoder._add(Remember(self.encoder._new(0), keys, values, head_width))
        scale = head_width**-0.5 if scale is None else scale
        return self._add(CrossAttention(self._new(queries.width), queries, head_width, scale))

    def pool(self, *poolings: Pooling) -> Value:
        """Makes one row of each sequence's outputs so far."""
        if poolings == ("first",):
            self._drop_rows_early(lambda out, x: Pool(out, x, poolings))
            return self.output
        return self._add(Pool(self._new(len(poolings) * self.output.width), self.output, poolings))

    def select(self) -> Value:
        """Keeps the outputs so far of the tokens that are wanted."""
        self._drop_rows_early(Select)
        return self.output

    def head(self, x: Value, parameters: Affine) -> None:
        """Computes logits, and ends the pass."""
        self._add(Linear(self._new(parameters.weight.shape[0]), x, (parameters,), is_head=True))

    def remove_head(self) -> None:
        """The pass then ends with the hidden states."""
        assert self.has_head
        self.operations.pop()

    def remove_cache(self) -> None:
        """For a decoder that only reads whole sequences."""
        self.operations = [
            replace(op, is_cached=False) if isinstance(op, Attention) else op
            for op in self.operations
        ]

    def _drop_rows_early(self, keep: Callable[[Value, Value], Operation]) -> None:
        """After the last attention no token affects another, so only the rows kept go on."""
        mixes = (Attention, CrossAttention)
        cut = 1 + max(i for i, op in enumerate(self.operations) if isinstance(op, mixes))
        tail = self.operations[cut:]
        own = {op.out.result for op in tail}
        incoming = (x for op in tail for x in op.operands().values() if x.result not in own)
        kept = {x: self._new(x.width) for x in incoming}
        self.operations[cut:] = [keep(out, x) for x, out in kept.items()]
        for op in tail:
            self._add(replace(op, **{name: kept.get(x, x) for name, x in op.operands().items()}))

    def _new(self, width: int) -> Value:
        return Value(next(self._results), width)

    def _add(self, operation: Operation) -> Value:
        self.operations.append(operation)
        return operation.out
