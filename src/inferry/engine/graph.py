"""The recorder of a forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from inferry.engine import operations as ops
from inferry.engine.operations import Activation, FeedForward, Lookup, Operation, Pooling, Value
from inferry.engine.stored import Stored
from inferry.engine.weights import Affine

# The operations in which one token affects another.
_MIXING = (ops.Attention, ops.CrossAttention, ops.Unfold, ops.Convolve, ops.DeltaRule)


class RelativeScores(NamedTuple):
    """`Attention` explains these."""

    by_query: Value | None = None
    by_key: Value | None = None
    buckets: Sequence[int] = ()


class Graph:
    """Records a forward pass. A decoder's has its encoder's, which runs once for each source."""

    def __init__(self, context: int, encoder: "Graph | None" = None, start_token: int = 0) -> None:
        self.context = context
        self.encoder = encoder
        self.start_token = start_token  # what a decoder is fed first, if it has an encoder
        self.checkpoint: Path | None = None  # whose files hold all of its weights
        self.sample: list[int] = []  # tokens of ordinary text, which int4 is calibrated on
        self.has_large_keys = False  # too large for 16 bits to tell apart
        self.patch_side = 0  # in pixels, if it reads pictures
        self.operations: list[Operation] = []
        self._results = count()

    @property
    def output(self) -> Value:
        return self.operations[-1].out

    @property
    def has_head(self) -> bool:
        return isinstance(last := self.operations[-1], ops.Linear) and last.is_head

    @property
    def window(self) -> int | None:
        """The widest of the sliding windows in the cache that are shorter than the context."""
        layers = (op for op in self.operations if isinstance(op, ops.Attention) and op.is_cached)
        return max((x.window for x in layers if x.window and x.window < self.context), default=None)

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(op, ops.Convolve | ops.DeltaRule) for op in self.operations)

    @property
    def sparsity(self) -> float:
        """How many weights it has for each one that a token uses."""
        layers = [op for op in self.operations if isinstance(op, ops.Linear | ops.Experts)]
        experts = (op for op in layers if isinstance(op, ops.Experts))
        unused = sum(op.num_weights * (len(op.experts) / op.count - 1) for op in experts)
        return 1 + unused / sum(op.num_weights for op in layers)

    def table_size(self, by: Lookup) -> int:
        """How many tokens, positions or types have an embedding. 0 if none is looked up."""
        tables = (op.table for op in self.operations if isinstance(op, ops.Embed) and op.by == by)
        return min((table.shape[0] for table in tables), default=0)

    def spent_results(self) -> list[set[int]]:
        """For each operation, the results that it is the last to read."""
        reads = [{x.result for x in op.operands().values()} for op in self.operations]
        last_reader = {result: i for i, results in enumerate(reads) for result in results}
        return [{each for each in own if last_reader[each] == i} for i, own in enumerate(reads)]

    def input(self, width: int) -> Value:
        return self._add(ops.Input(self._new(width)))

    def embed_patches(self, convolution: Affine) -> Value:
        """Each token is fed a patch's pixels. The weight is [outputs, channels, side, side]."""
        outputs, channels, self.patch_side, _ = convolution.weight.shape
        pixels = self.input(channels * self.patch_side**2)
        matrix = convolution.weight.derived(lambda x: x.reshape(outputs, -1), outputs, pixels.width)
        return self.linear(pixels, Affine(matrix, convolution.bias), is_sensitive=True)

    def embed(
        self, table: Stored, *, by: Lookup = "token", added: Value | None = None, scale: float = 1
    ) -> Value:
        """`scale * row + added`"""
        return self._add(ops.Embed(self._new(table.shape[1]), table, by, added, scale))

    def rms_norm(self, x: Value, parameters: Affine, epsilon: float) -> Value:
        """Normalises each run of columns that is as long as the weight: a row, or each head."""
        return self._add(ops.Norm(self._new(x.width), x, parameters, epsilon, centered=False))

    def layer_norm(self, x: Value, parameters: Affine, epsilon: float) -> Value:
        return self._add(ops.Norm(self._new(x.width), x, parameters, epsilon, centered=True))

    def linear(
        self,
        x: Value,
        *parts: Affine,
        gate: Affine | None = None,
        activation: Activation = "none",
        residual: Value | None = None,
        is_sensitive: bool = False,
    ) -> Value:
        """`activation(parts(x)) + residual`, or `activation(gate(x)) * parts(x) + residual`.

        The outputs of several parts lie side by side.
        """
        out = self._new(sum(part.weight.shape[0] for part in parts))
        return self._add(
            ops.Linear(out, x, parts, gate, activation, residual, is_sensitive=is_sensitive)
        )

    def project(self, x: Value, *parts: Affine, is_sensitive: bool = False) -> list[Value]:
        """The output of each of several layers that have one input."""
        together = self.linear(x, *parts, is_sensitive=is_sensitive)
        return together.split(*(part.weight.shape[0] for part in parts))

    def linear_by_head(self, x: Value, heads: Sequence[Affine]) -> Value:
        out = self._new(sum(head.weight.shape[0] for head in heads))
        return self._add(ops.Linear(out, x, tuple(heads), is_sensitive=True, by_head=True))

    def feed_forward(
        self, x: Value, layers: FeedForward, activation: Activation, residual: Value | None = None
    ) -> Value:
        x = self.linear(x, layers.up, gate=layers.gate, activation=activation)
        return self.linear(x, layers.down, residual=residual)

    def experts(
        self,
        x: Value,
        scores: Value,
        experts: Sequence[FeedForward],
        count: int,
        activation: Activation,
        *,
        normalized: bool = True,
        residual: Value | None = None,
        scales: Stored | None = None,
    ) -> Value:
        out = self._new(x.width)
        return self._add(
            ops.Experts(out, x, scores, experts, count, normalized, activation, residual, scales)
        )

    def add(self, x: Value, y: Value, scale: Stored | None = None) -> Value:
        """`(x + y) * scale`"""
        return self._add(ops.Add(self._new(x.width), x, y, scale))

    def multiply(self, x: Value, y: Value, activation: Activation = "none") -> Value:
        """`activation(x) * y`. The first may be one column."""
        return self._add(ops.Multiply(self._new(y.width), x, y, activation))

    def unfold(self, x: Value, size: int) -> Value:
        """Each row among its neighbours, side by side. Beyond a sequence's ends are zeros."""
        return self._add(ops.Unfold(self._new(size * x.width), x))

    def convolve(self, x: Value, parameters: Affine, activation: Activation = "none") -> Value:
        """Each column by itself, over a token and those before it."""
        return self._add(ops.Convolve(self._new(x.width), x, parameters, activation))

    def delta_rule(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        key_width: int,
        *,
        decays: Value,
        rates: Value,
        speeds: Stored,
    ) -> Value:
        out = self._new(values.width)
        return self._add(
            ops.DeltaRule(out, queries, keys, values, key_width, decays, rates, speeds)
        )

    def angles(self, frequencies: Sequence[float], scale: float = 1.0) -> Value:
        """What `rotary` needs to know of each token's position."""
        return self._add(ops.Angles(self._new(2 * len(frequencies)), frequencies, scale))

    def rotary(
        self, x: Value, angles: Value, head_width: int, *, interleaved: bool = False
    ) -> Value:
        return self._add(ops.Rotary(self._new(x.width), x, angles, head_width, interleaved))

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
        cap: float | None = None,
        sinks: Stored | None = None,
        relative: RelativeScores = RelativeScores(),  # noqa: B008
    ) -> Value:
        """Self-attention. With fewer keys than queries, groups of heads share them.

        Layers that are given the same keys and values share them in the cache.
        """
        scale = head_width**-0.5 if scale is None else scale
        operands = self._new(queries.width), queries, keys, values, head_width, scale
        return self._add(
            ops.Attention(*operands, causal, window, bias, causal, cap, sinks, *relative)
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
        self.encoder._add(ops.WriteKV(self.encoder._new(0), keys, values, head_width))
        scale = head_width**-0.5 if scale is None else scale
        return self._add(ops.CrossAttention(self._new(queries.width), queries, head_width, scale))

    def pool(self, *poolings: Pooling) -> Value:
        """Makes one row of each sequence's outputs so far."""
        if poolings == ("first",):
            self._drop_rows_early(lambda out, x: ops.Pool(out, x, poolings))
            return self.output
        return self._add(
            ops.Pool(self._new(len(poolings) * self.output.width), self.output, poolings)
        )

    def select(self) -> Value:
        """Keeps the outputs so far of the tokens that are wanted."""
        self._drop_rows_early(ops.Select)
        return self.output

    def head(self, x: Value, parameters: Affine, cap: float | None = None) -> None:
        """Computes logits, and ends the pass."""
        out = self._new(parameters.weight.shape[0])
        self._add(ops.Linear(out, x, (parameters,), is_head=True, cap=cap))

    def remove_head(self) -> ops.Linear:
        """The pass then ends with the hidden states."""
        head = self.operations.pop()
        assert isinstance(head, ops.Linear)
        return head

    def some_logits(self, x: Value, head: ops.Linear, tokens: Sequence[int]) -> Value:
        """Those that the head would give for a few tokens."""
        [(weight, bias)] = [(part.weight, part.bias) for part in head.parts]
        rows = tuple(Affine(weight.rows(i, 1), bias and bias.rows(i, 1)) for i in tokens)
        return self._add(ops.Linear(self._new(len(rows)), x, rows, cap=head.cap, is_sensitive=True))

    def accept_embeddings(self) -> None:
        """A token that is fed a row of floats has that as its embedding."""
        embedding = self.operations[0]
        assert isinstance(embedding, ops.Embed)
        looked_up = replace(embedding, out=self._new(embedding.out.width))
        self.operations[:1] = looked_up, ops.Input(embedding.out, looked_up.out)

    def remove_cache(self) -> None:
        """For a decoder that only reads whole sequences."""
        self.operations = [
            replace(op, is_cached=False) if isinstance(op, ops.Attention) else op
            for op in self.operations
        ]

    def _drop_rows_early(self, keep: Callable[[Value, Value], Operation]) -> None:
        """Once no token will affect another, only the rows that are kept go on."""
        mixing = (i for i, op in enumerate(self.operations) if isinstance(op, _MIXING))
        cut = 1 + max(mixing, default=0)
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
