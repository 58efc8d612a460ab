"""Runs a graph on the C++ kernels, in one call a step."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferry.core.errors import LoadError, quote
from inferry.engine import _native, graph
from inferry.engine.executors.base import Draw, Feed, Floats
from inferry.engine.tensor_files import widen
from inferry.engine.weights import Affine


def instruction_set() -> str:
    """The best one that this CPU has, unless INFERRY_ISA names another."""
    runnable = _native.instruction_sets()
    name = os.environ.get("INFERRY_ISA") or runnable[0]
    if name not in runnable:
        raise LoadError(f"INFERRY_ISA is {quote(name)}, but this CPU runs: {', '.join(runnable)}.")
    return name


class NativeExecutor:
    def __init__(self, model: graph.Graph, precision: str, threads: int, step_tokens: int) -> None:
        self.precision = precision
        self.threads = min(threads, _native.MAX_THREADS)
        self.isa = instruction_set()
        self._program = _native.Program(
            self.isa, _native.Precision[precision], self.threads, step_tokens, model.context
        )
        self._buffers = dict(self._plan_buffers(model.operations))
        for operation in model.operations:
            self._add(operation)
        self._output = self._view(model.output)
        self.weight_bytes = self._program.weight_bytes
        self.page_bytes = self._program.page_bytes

    def reserve_cache(self, pages: int) -> None:
        self._program.finish(self._output, pages)

    def run(self, feeds: Sequence[Feed]) -> Floats:
        return self._program.run(feeds)

    def draw(self, logits: Floats, draws: Sequence[Draw]) -> list[int]:
        return _native.draw(self.isa, self.threads, logits, draws)

    def close(self) -> None:
        vars(self).pop("_program", None)

    def _plan_buffers(self, operations: list[graph.Operation]) -> Iterator[tuple[int, int]]:
        """Gives each result a buffer, reusing those whose contents have had their last reader."""
        last_reader = {x.result: op for op in operations for x in op.operands().values()}
        free: defaultdict[int, list[int]] = defaultdict(list)  # by width
        held: dict[int, tuple[int, int]] = {}
        for op in operations:
            width = op.out.width
            buffer = free[width].pop() if free[width] else self._program.add_buffer(width)
            held[op.out.result] = buffer, width
            yield op.out.result, buffer
            for result in {x.result for x in op.operands().values()}:
                if last_reader[result] is op:
                    buffer, width = held.pop(result)
                    free[width].append(buffer)

    def _view(self, value: graph.Value) -> _native.View:
        return _native.View(self._buffers[value.result], value.offset, value.width)

    def _add(self, op: graph.Operation) -> None:
        program, view, out = self._program, self._view, self._view(op.out)
        match op:
            case graph.Embed():
                added = view(op.added) if op.added else None
                program.add_embed(out, op.table.read(), op.by_position, added)
            case graph.Norm():
                weight, bias = widen(op.parameters.weight.read()), _bias(op.parameters)
                program.add_norm(out, view(op.x), weight, bias, op.epsilon, op.centered)
            case graph.Linear():
                self._add_linear(op)
            case graph.Angles():
                program.add_angles(out, op.frequencies, op.scale)
            case graph.Rotary():
                program.add_rotary(out, view(op.x), view(op.angles), op.head_width, op.interleaved)
            case graph.Attention():
                queries, keys, values = view(op.queries), view(op.keys), view(op.values)
                program.add_attention(
                    out, queries, keys, values, op.head_width, op.scale, op.window or 0
                )
            case graph.Select():
                program.add_select(out, view(op.x))
            case _:
                raise NotImplementedError(type(op).__name__)

    def _add_linear(self, op: graph.Linear) -> None:
        parts = [part.weight.read() for part in op.parts]
        rounds_head = op.is_head and self.precision != "fp32"
        center, spread = _column_statistics(parts[0]) if rounds_head else (None, None)
        self._program.add_linear(
            self._view(op.out),
            self._view(op.x),
            parts,
            bias=_bias(*op.parts),
            gate=op.gate.weight.read() if op.gate else None,
            gate_bias=_bias(op.gate) if op.gate else None,
            center=center,
            spread=spread,
            activation=_native.Activation[op.activation],
            residual=self._view(op.residual) if op.residual else None,
        )


def _bias(*parts: Affine) -> Floats | None:
    biases = [widen(part.bias.read()) for part in parts if part.bias]
    return np.concatenate(biases) if biases else None


def _column_statistics(head: NDArray[Any]) -> tuple[Floats, Floats]:
    """The mean and deviation of each input's weights, over the vocabulary.

    The rows of an output layer have much in common, which adds the same to every logit but uses up
    the precision. The kernels round only what is left once that is taken out. Any estimate gives
    the same product, so a sample of the rows will do.
    """
    sample = widen(head[:: max(1, len(head) // 1024)])
    sample = sample[np.isfinite(sample).all(axis=1)]
    spread = sample.std(axis=0)
    return sample.mean(axis=0), np.maximum(spread, 0.1 * spread.mean() or 1)
