"""Runs a graph on the C++ kernels, in one call a step."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferry.core.errors import LoadError, quote
from inferry.core.machine import memory_budget
from inferry.engine import _native, graph
from inferry.engine.executors.base import Executor, Floats, Step
from inferry.engine.tensor_files import widen
from inferry.engine.weights import Affine


def instruction_set() -> str:
    """The best one that this CPU has, unless INFERRY_ISA names another."""
    runnable = _native.instruction_sets()
    name = os.environ.get("INFERRY_ISA") or runnable[0]
    if name not in runnable:
        raise LoadError(f"INFERRY_ISA is {quote(name)}, but this CPU runs: {', '.join(runnable)}.")
    return name


class NativeExecutor(Executor):
    def __init__(self, model: graph.Graph, precision: str, threads: int, step_tokens: int) -> None:
        super().__init__(precision, threads, instruction_set())
        # A source can't be cut, so the last to enter a step may overrun it by a whole context.
        self._encoder = model.encoder and _Pass(self, model.encoder, step_tokens + model.context)
        self._main = _Pass(self, model, step_tokens)
        self._passes = [each for each in (self._encoder, self._main) if each]
        self.weight_bytes = sum(each.program.weight_bytes for each in self._passes)
        self.page_bytes = self._main.program.page_bytes

    def spare_bytes(self) -> int:
        return memory_budget() - self.weight_bytes

    def reserve_cache(self, pages: int) -> None:
        self._cache = _native.Cache(pages, self.page_bytes)
        for each in self._passes:
            each.program.finish(each.output, self._cache)

    def run(self, step: Step) -> Floats:
        for pages in step.copies:
            self._cache.copy(*pages)
        if self._encoder and step.sources:
            self._encoder.program.run(step.sources)
        output = self._main.program.run(step.feeds)
        assert output is not None
        return output

    def close(self) -> None:
        for name in ("_encoder", "_main", "_passes", "_cache"):
            vars(self).pop(name, None)


class _Pass:
    """A graph, built into a native program."""

    def __init__(self, executor: Executor, model: graph.Graph, step_tokens: int) -> None:
        self._rounds = executor.precision != "fp32"
        precision = _native.Precision[executor.precision]
        self.program = _native.Program(
            executor.isa, precision, executor.threads, step_tokens, model.context
        )
        self._buffers = dict(self._plan_buffers(model))
        for operation in model.operations:
            self._add(operation)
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

    def _add(self, op: graph.Operation) -> None:
        program, view = self.program, self._view
        if isinstance(op, graph.Remember):
            program.add_remember(view(op.keys), view(op.values), op.head_width)
            return
        out = view(op.out)
        match op:
            case graph.Embed():
                added = view(op.added) if op.added else None
                program.add_embed(out, op.table.read(), _native.Lookup[op.by], added)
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
                operands = out, view(op.queries), view(op.keys), view(op.values)
                scoring = op.head_width, op.scale, op.bias.read() if op.bias else None
                if op.causal:
                    program.add_causal_attention(*operands, *scoring, op.window or 0)
                else:
                    program.add_full_attention(*operands, *scoring)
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

    def _add_linear(self, op: graph.Linear) -> None:
        parts = [part.weight.read() for part in op.parts]
        rounds_head = op.is_head and self._rounds
        center, spread = _column_statistics(parts[0]) if rounds_head else (None, None)
        self.program.add_linear(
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
