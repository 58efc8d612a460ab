"""The operations that an architecture is written in, and the recorder of a forward pass.

A value has one row for each token in the step, whichever sequence that token belongs to.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count
from typing import Literal

from inferry.engine.tensor_files import Stored
from inferry.engine.weights import Affine

Activation = Literal["none", "relu", "gelu", "gelu_tanh", "silu"]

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
    by_position: bool
    added: Value | None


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
    window: int | None


@dataclass(frozen=True)
class Select(Operation):
    """Keeps the rows of the tokens whose logits are wanted."""

    x: Value


class Graph:
    """Records a forward pass, which ends with `head`."""

    def __init__(self, context: int) -> None:
        self.context = context
        self.operations: list[Operation] = []
        self._results = count()

    @property
    def output(self) -> Value:
        return self.operations[-1].out

    def embed(
        self, table: Stored, *, by_position: bool = False, added: Value | None = None
    ) -> Value:
        return self._add(Embed(self._new(table.shape[1]), table, by_position, added))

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
        window: int | None = None,
    ) -> Value:
        """Causal attention. With fewer keys than queries, groups of heads share them."""
        scale = head_width**-0.5 if scale is None else scale
        out = self._new(queries.width)
        return self._add(Attention(out, queries, keys, values, head_width, scale, window))

    def head(self, x: Value, parameters: Affine) -> None:
        """Computes the logits, and ends the pass."""
        self._add(Linear(self._new(parameters.weight.shape[0]), x, (parameters,), is_head=True))
        # After the last attention no token affects another, so only the wanted ones go on.
        cut = 1 + max(i for i, op in enumerate(self.operations) if isinstance(op, Attention))
        self.operations[cut:] = self._on_wanted_rows(self.operations[cut:])

    def _on_wanted_rows(self, tail: list[Operation]) -> Iterator[Operation]:
        own = {op.out.result for op in tail}
        incoming = (x for op in tail for x in op.operands().values() if x.result not in own)
        selected = {x: self._new(x.width) for x in incoming}
        yield from (Select(out, x) for x, out in selected.items())
        for op in tail:
            yield replace(op, **{name: selected.get(x, x) for name, x in op.operands().items()})

    def _new(self, width: int) -> Value:
        return Value(next(self._results), width)

    def _add(self, operation: Operation) -> Value:
        self.operations.append(operation)
        return operation.out
