"""Builds a graph into a program for the C++ kernels."""

import math
from collections import defaultdict
from collections.abc import Iterator

from inferry.engine import _native, graph
from inferry.engine.executors.base import Feed, Floats
from inferry.engine.executors.packing import Packer, plan_parts
from inferry.engine.floats import widen


class NativePass:
    def __init__(
        self, model: graph.Graph, packer: Packer, width: _native.Width, step_tokens: int
    ) -> None:
        self.program = _native.Program(
            packer.isa, packer.memory, width, packer.threads, step_tokens, model.context
        )
        self._context = model.context
        self._buffers = dict(self._plan_buffers(model))
        for operation in model.operations:
            self._add(operation, packer)
        self.output = self._view(model.output) if model.output.width else None

    def _plan_buffers(self, model: graph.Graph) -> Iterator[tuple[int, int]]:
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

    def _view(self, value: graph.Value) -> _native.View:
        return _native.View(self._buffers[value.result], value.offset, value.width)

    def _add(self, op: graph.Operation, packer: Packer) -> None:
        program, view = self.program, self._view
        if isinstance(op, graph.Remember):
            program.add_remember(view(op.keys), view(op.values), op.head_width)
            return
        out = view(op.out)
        match op:
            case graph.Embed():
                lookup = _native.Lookup[op.by], view(op.added) if op.added else None, op.scale
                if matrix := packer.embedding(op.table):
                    program.add_packed_embed(out, matrix, *lookup)
                else:
                    program.add_embed(out, op.table.read(), *lookup)
            case graph.Norm():
                weight = widen(op.parameters.weight.read())
                bias = widen(op.parameters.bias.read()) if op.parameters.bias else None
                program.add_norm(out, view(op.x), weight, bias, op.epsilon, op.centered)
            case graph.Linear():
                self._add_linear(op, packer)
            case graph.Add():
                program.add_sum(out, view(op.x), view(op.y))
            case graph.Angles():
                program.add_angles(out, op.frequencies, op.scale)
            case graph.Rotary():
                program.add_rotary(out, view(op.x), view(op.angles), op.head_width, op.interleaved)
            case graph.Attention():
                operands = out, view(op.queries), view(op.keys), view(op.values)
                scoring = op.head_width, op.scale, op.bias.read() if op.bias else None
                window = op.window or self._context
                if op.is_cached:
                    program.add_causal_attention(*operands, *scoring, window)
                else:
                    ahead = 0 if op.causal else window - 1
                    program.add_full_attention(*operands, *scoring, window, ahead)
            case graph.CrossAttention():
                program.add_cross_attention(out, view(op.queries), op.head_width, op.scale)
            case graph.Select():
                program.add_select(out, view(op.x))
            case graph.Pool():
                parts = op.out.split(*[op.x.width] * len(op.poolings))
                for part, pooling in zip(parts, op.poolings, strict=True):
                    program.add_pool(view(part), view(op.x), _native.Pooling[pooling])
            case _:
                raise NotImplementedError(type(op).__name__)

    def _add_linear(self, op: graph.Linear, packer: Packer) -> None:
        widths, matrices = zip(*packer.linear(op), strict=True)
        outs = op.out.split(*widths)
        residuals = op.residual.split(*widths) if op.residual else [None] * len(widths)
        for out, matrix, residual in zip(outs, matrices, residuals, strict=True):
            self.program.add_linear(
                self._view(out),
                self._view(op.x),
                matrix,
                _native.Activation[op.activation],
                self._view(residual) if residual else None,
            )


def run_once(
    model: graph.Graph, isa: str, threads: int, precision: str, width: _native.Width, count: int
) -> Floats:
    """Builds a small graph, and gives its output for the tokens 0 to `count` - 1."""
    built = NativePass(model, Packer(isa, threads, plan_parts(model, precision), {}), width, count)
    pages = math.ceil(count / _native.PAGE_TOKENS)
    built.program.finish(built.output, _native.Cache(pages, built.program.page_bytes))
    output = built.program.run([Feed(list(range(count)), 0, range(pages), count)])
    assert output is not None
    return output.copy()
