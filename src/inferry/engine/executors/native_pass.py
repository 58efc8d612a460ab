"""Builds a graph into a program for the C++ kernels."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from inferry.engine import _native
from inferry.engine import operations as ops
from inferry.engine.executors.base import ByGroup, Feed, Floats
from inferry.engine.executors.formats import Formats
from inferry.engine.executors.packing import Packer
from inferry.engine.floats import widen
from inferry.engine.graph import Graph
from inferry.engine.stored import Stored
from inferry.engine.weights import Affine


class NativePass:
    def __init__(
        self, model: Graph, packer: Packer, width: _native.Width, step_tokens: int
    ) -> None:
        self.program = _native.Program(
            packer.isa, packer.memory, width, packer.threads, step_tokens, model.context
        )
        self._context = model.context
        self._cached: dict[tuple[ops.Value, ops.Value], int] = {}  # layers, by keys and values
        self._buffers = dict(self._plan_buffers(model))
        for operation in model.operations:
            self._add(operation, packer)
        self.output = self._view(model.output) if model.output.width else None

    def _plan_buffers(self, model: Graph) -> Iterator[tuple[int, int]]:
        """Gives each result a buffer, reusing those whose contents have had their last reader."""
        free: defaultdict[int, list[int]] = defaultdict(list)  # by width
        held: dict[int, tuple[int, int]] = {}
        for op, spent in zip(model.operations, model.spent_results(), strict=True):
            if width := op.out.width:
                buffer = free[width].pop() if free[width] else self.program.add_buffer(width)
                held[op.out.result] = buffer, width
                yield op.out.result, buffer
            for buffer, width in map(held.pop, spent):
                free[width].append(buffer)

    def _view(self, value: ops.Value) -> _native.View:
        return _native.View(self._buffers[value.result], value.offset, value.width)

    def _add(self, op: ops.Operation, packer: Packer) -> None:
        program, view = self.program, self._view
        if isinstance(op, ops.WriteKV):
            program.add_write_kv(view(op.keys), view(op.values), op.head_width)
            return
        out = view(op.out)
        match op:
            case ops.Input():
                program.add_input(out, view(op.otherwise) if op.otherwise else None)
            case ops.Embed():
                lookup = _native.Lookup[op.by], view(op.added) if op.added else None, op.scale
                if matrix := packer.embedding(op.table):
                    program.add_packed_embed(out, matrix, *lookup)
                else:
                    program.add_embed(out, op.table.read(), *lookup)
            case ops.Norm():
                parameters = _floats(op.parameters.weight), _floats(op.parameters.bias)
                program.add_norm(out, view(op.x), *parameters, op.epsilon, op.centered)
            case ops.Linear():
                self._add_linear(op, packer)
            case ops.Experts():
                routing = _native.Routing(
                    view(op.scores), op.count, op.normalized, _floats(op.scales)
                )
                (_, up), (_, down) = packer.matrices(op)
                activation = _native.Activation[op.activation]
                residual = view(op.residual) if op.residual else None
                program.add_experts(out, view(op.x), routing, up, activation, down, residual)
            case ops.Add():
                program.add_sum(out, view(op.x), view(op.y), *_floats(op.scale) or [1])
            case ops.Multiply():
                program.add_product(out, view(op.x), view(op.y), _native.Activation[op.activation])
            case ops.Unfold():
                program.add_unfold(out, view(op.x))
            case ops.Convolve():
                parameters = _floats(op.parameters.weight), _floats(op.parameters.bias)
                activation = _native.Activation[op.activation]
                program.add_convolution(out, view(op.x), *parameters, activation)
            case ops.DeltaRule():
                operands = view(op.queries), view(op.keys), view(op.values)
                gates = view(op.decays), view(op.rates), _floats(op.speeds)
                program.add_delta_rule(out, *operands, op.key_width, *gates)
            case ops.Angles():
                program.add_angles(out, op.frequencies, op.scale)
            case ops.Rotary():
                program.add_rotary(out, view(op.x), view(op.angles), op.head_width, op.interleaved)
            case ops.Attention():
                self._add_attention(op)
            case ops.CrossAttention():
                program.add_cross_attention(out, view(op.queries), op.head_width, op.scale)
            case ops.Select():
                program.add_select(out, view(op.x))
            case ops.Pool():
                parts = op.out.split(*[op.x.width] * len(op.poolings))
                for part, pooling in zip(parts, op.poolings, strict=True):
                    program.add_pool(view(part), view(op.x), _native.Pooling[pooling])
            case _:
                raise NotImplementedError(type(op).__name__)

    def _add_linear(self, op: ops.Linear, packer: Packer) -> None:
        widths, matrices = zip(*packer.matrices(op), strict=True)
        count = len(widths)
        inputs = op.x.split(*[op.x.width // count] * count) if op.by_head else [op.x] * count
        outs = op.out.split(*widths)
        residuals = op.residual.split(*widths) if op.residual else [None] * count
        updates = map(_updates, packer.layers(op))
        for out, x, matrix, residual in zip(outs, inputs, matrices, residuals, strict=True):
            self.program.add_linear(
                self._view(out),
                self._view(x),
                matrix,
                _native.Activation[op.activation],
                self._view(residual) if residual else None,
                next(updates),
            )
        if op.cap:
            self.program.add_soft_cap(self._view(op.out), op.cap)

    def _add_attention(self, op: ops.Attention) -> None:
        program, view = self.program, self._view
        out, q, k, v = map(view, (op.out, op.queries, op.keys, op.values))
        scoring = _native.Scoring(
            op.head_width, op.scale, _floats(op.bias), op.cap or 0, _floats(op.sinks)
        )
        window, shared = op.window or self._context, (op.keys, op.values)
        if not op.is_cached:
            ahead, relative = 0 if op.causal else window - 1, None
            if op.by_query and op.by_key:
                relative = _native.RelativeScores(view(op.by_query), view(op.by_key), op.buckets)
            program.add_full_attention(out, q, k, v, scoring, window, ahead, relative)
        elif shared in self._cached:
            program.add_shared_attention(out, q, scoring, self._cached[shared])
        else:
            self._cached[shared] = program.add_causal_attention(out, q, k, v, scoring, window)


def _updates(layers: Sequence[Affine]) -> list[tuple[int, int, Floats, Floats]]:
    """Those of the adapters, for layers that are packed as one matrix."""
    firsts = accumulate((layer.weight.shape[0] for layer in layers), initial=0)
    return [
        (each.adapter, first, widen(each.down.read()), widen(each.up.read()).T)
        for first, layer in zip(firsts, layers, strict=False)
        for each in layer.updates
    ]


def _floats(tensor: Stored | None) -> list[float]:
    values: list[float] = widen(tensor.read()).ravel().tolist() if tensor else []
    return values


def run_once(
    model: Graph, isa: str, threads: int, precision: str, width: _native.Width, count: int
) -> Floats:
    """Builds a small graph, and gives its output for the tokens 0 to `count` - 1."""
    packer = Packer(isa, threads, Formats(model, precision))
    packer.pack({})
    built = NativePass(model, packer, width, count)
    pages = math.ceil(count / _native.PAGE_TOKENS)
    caches = list(map(_native.Cache, ByGroup(pages, pages), built.program.page_bytes))
    built.program.finish(built.output, caches)
    feed = Feed(list(range(count)), 0, range(pages), count, window_pages=range(pages))
    output = built.program.run([feed])
    assert output is not None
    return output.copy()
