"""A graph's operations in PyTorch.

Weights, products and the cache are in the precision asked for. Sums, norms and recurrent states are
in float32. While a pass without experts runs, nothing is copied to or from the device, so that a
CUDA graph can record it.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from inferry.engine import operations as ops
from inferry.engine.executors import torch_attention as attention
from inferry.engine.executors import torch_recurrent as recurrent
from inferry.engine.executors.base import ByGroup
from inferry.engine.executors.torch_layout import Batch, StepLayout
from inferry.engine.executors.torch_run import (
    ACTIVATIONS,
    SWIGLU_LIMIT,
    Caches,
    Run,
    in_runs,
    soft_cap,
)
from inferry.engine.floats import widen
from inferry.engine.graph import Graph
from inferry.engine.stored import Stored
from inferry.engine.weights import Affine

_Compiled = Callable[[Run], Tensor]
_Layer = Callable[[Tensor, Run], Tensor]


class _Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.weight.dtype), *self)


class _Updates(NamedTuple):
    """The ranks of all of a layer's adapters, side by side. A row uses only those of its own."""

    down: Tensor
    up: Tensor
    adapters: Tensor  # of each rank

    def __call__(self, x: Tensor, run: Run) -> Tensor:
        inner = torch.where(run.adapters == self.adapters, functional.linear(x, self.down), 0)
        return functional.linear(inner, self.up)


class Pass:
    def __init__(self, model: Graph, device: torch.device, dtype: torch.dtype) -> None:
        # From Hopper on, SDPA prefers cuDNN, which builds a plan for each new shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self._device, self._dtype, self._context = device, dtype, model.context
        self._loaded: dict[tuple[object, ...], Tensor] = {}
        self._widths = Counter[str]()  # what the layers so far take of each group, and of a source
        self._homes: dict[tuple[ops.Value, ops.Value], attention.Home] = {}  # by keys and values
        spent = model.spent_results()
        self._steps = [
            (self._compile(op), op.out.result, done)
            for op, done in zip(model.operations, spent, strict=True)
        ]
        self.weight_bytes = sum(tensor.nbytes for tensor in self._loaded.values())
        widths = self._widths
        # Of a token's keys and values, or of a state.
        self.cache_widths = ByGroup(
            max(widths["full"], widths["source"]), widths["window"], widths["state"]
        )

    def run(self, layout: StepLayout, caches: Caches) -> Tensor:
        run = Run(layout, caches)
        for compiled, result, spent in self._steps:
            run.results[result] = output = compiled(run)
            for each in spent:
                del run.results[each]
        return output

    def _compile(self, op: ops.Operation) -> _Compiled:
        match op:
            case ops.Input():
                return partial(_input, op)
            case ops.Embed():
                return partial(_embed, op, self._load(op.table))
            case ops.Norm():
                return partial(_norm, op, *self._affine(op.parameters, dtype=torch.float32))
            case ops.Linear(by_head=True):
                return partial(_linear_by_head, op, self._affine(*op.parts))
            case ops.Linear():
                gate = self._adapted(op.gate) if op.gate else None
                return partial(_linear, op, self._dtype, self._adapted(*op.parts), gate)
            case ops.Experts():
                experts = [list(map(self._affine, layers)) for layers in op.experts]
                return partial(_experts, op, experts, self._floats(op.scales))
            case ops.Add():
                scale = widen(op.scale.read()).item() if op.scale else 1
                return partial(_add, op, scale)
            case ops.Multiply():
                return lambda run: ACTIVATIONS[op.activation](run[op.x].float()) * run[op.y]
            case ops.Unfold():
                return partial(_unfold, op)
            case ops.Convolve():
                columns = self._columns("state", math.prod(op.parameters.weight.shape) - op.x.width)
                parameters = self._affine(op.parameters, dtype=torch.float32)
                return partial(recurrent.convolve, op, *parameters, columns)
            case ops.DeltaRule():
                columns = self._columns("state", op.key_width * op.values.width)
                speeds = self._load(op.speeds, dtype=torch.float32)
                return partial(recurrent.delta_rule, op, speeds, columns)
            case ops.Angles():
                frequencies = torch.tensor(op.frequencies, dtype=torch.float32, device=self._device)
                return partial(_angles, op, frequencies)
            case ops.Rotary():
                return partial(_rotary, op)
            case ops.Attention():
                return self._compile_attention(op)
            case ops.WriteKV():
                home = attention.Home(self._columns("full", 2 * op.keys.width))
                return partial(attention.write_kv, op, home)
            case ops.CrossAttention():
                home = attention.Home(self._columns("source", 2 * op.queries.width))
                return partial(attention.cross_attention, op, home)
            case ops.Select():
                return partial(_select, op)
            case ops.Pool():
                return partial(_pool, op)
        raise NotImplementedError(type(op).__name__)

    def _compile_attention(self, op: ops.Attention) -> _Compiled:
        scoring = attention.Scoring(
            self._load(op.bias) if op.bias else None,
            self._floats(op.sinks),
            torch.tensor(op.buckets, device=self._device) if op.buckets else None,
        )
        if not op.is_cached:
            return partial(attention.full_attention, op, scoring)
        if not (is_shared := (op.keys, op.values) in self._homes):
            window = op.window if op.window and op.window < self._context else None
            columns = self._columns("window" if window else "full", 2 * op.keys.width)
            self._homes[op.keys, op.values] = attention.Home(columns, window)
        home = self._homes[op.keys, op.values]
        return partial(attention.cached_attention, op, scoring, home, is_shared)

    def _adapted(self, *parts: Affine) -> _Layer:
        base, updates = self._affine(*parts), [each for part in parts for each in part.updates]
        if not updates:
            return lambda x, _: base(x)
        ups = [
            torch.cat([self._load(x.up) for x in part.updates] or [base.weight[:width, :0]], 1)
            for part in parts
            for width in part.weight.shape[:1]
        ]
        ranks = [each.adapter for each in updates for _ in range(each.down.shape[0])]
        added = _Updates(
            self._load(*(each.down for each in updates)),
            torch.block_diag(*ups),  # type: ignore[no-untyped-call]
            torch.tensor(ranks, device=self._device),
        )
        return lambda x, run: base(x) + added(x, run)

    def _columns(self, group: str, width: int) -> slice:
        self._widths[group] += width
        return slice(self._widths[group] - width, self._widths[group])

    def _load(self, *parts: Stored, dtype: torch.dtype | None = None) -> Tensor:
        key = *parts, dtype
        if key not in self._loaded:
            tensors = [torch.from_numpy(widen(part.read())) for part in parts]
            self._loaded[key] = torch.cat(tensors).to(self._device, dtype or self._dtype)
        return self._loaded[key]

    def _floats(self, tensor: Stored | None) -> Tensor | None:
        return self._load(tensor, dtype=torch.float32) if tensor else None

    def _affine(self, *parts: Affine, dtype: torch.dtype | None = None) -> _Affine:
        weight = self._load(*(part.weight for part in parts), dtype=dtype)
        if not any(part.bias for part in parts):
            return _Affine(weight, None)
        biases = (part.bias or Affine.constant(part.weight.shape[0], 0).weight for part in parts)
        return _Affine(weight, self._load(*biases, dtype=dtype))


def _input(op: ops.Input, run: Run) -> Tensor:
    tokens = run.lookups["token"]
    if op.otherwise:
        usual = run[op.otherwise]
        return usual if run.inputs is None else torch.where(run.has_inputs > 0, run.inputs, usual)
    if run.inputs is None:
        return torch.zeros(len(tokens), op.out.width, device=tokens.device)
    return run.inputs


def _embed(op: ops.Embed, table: Tensor, run: Run) -> Tensor:
    rows = table[run.lookups[op.by]].float() * op.scale
    return rows + run[op.added] if op.added else rows


def _norm(op: ops.Norm, weight: Tensor, bias: Tensor | None, run: Run) -> Tensor:
    x = in_runs(run[op.x].float(), len(weight))
    if op.centered:
        return functional.layer_norm(x, weight.shape, weight, bias, op.epsilon).flatten(1)
    return functional.rms_norm(x, list(weight.shape), weight, op.epsilon).flatten(1)


def _linear(
    op: ops.Linear, dtype: torch.dtype, parts: _Layer, gate: _Layer | None, run: Run
) -> Tensor:
    y = parts(x := run[op.x].to(dtype), run)
    y = _gated(op.activation, gate(x, run), y) if gate else ACTIVATIONS[op.activation](y)
    return soft_cap(y + run[op.residual] if op.residual else y, op.cap)


def _gated(activation: ops.Activation, gate: Tensor, up: Tensor) -> Tensor:
    if activation == "clamped_swiglu":
        up = up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
    return ACTIVATIONS[activation](gate) * up


def _linear_by_head(op: ops.Linear, parts: _Affine, run: Run) -> Tensor:
    weights = parts.weight.unflatten(0, (len(op.parts), -1))  # type: ignore[no-untyped-call]
    heads = in_runs(run[op.x].to(weights.dtype), weights.shape[2])
    y = torch.einsum("thi,hoi->tho", heads, weights).flatten(1)
    return y if parts.bias is None else y + parts.bias


def _experts(
    op: ops.Experts, experts: list[list[_Affine]], scales: Tensor | None, run: Run
) -> Tensor:
    x, scores = run[op.x], run[op.scores].float()
    best, chosen = scores.topk(op.count)
    shares = best.softmax(1) if op.normalized else scores.softmax(1).gather(1, chosen)
    if scales is not None:
        shares = shares * scales[chosen]
    output = torch.zeros_like(x, dtype=torch.float32)
    for number in sorted(set(chosen.flatten().tolist())):
        rows, ranks = torch.where(chosen == number)
        gate, up, down = experts[number]
        y = down(_gated(op.activation, gate(x[rows]), up(x[rows])))
        output[rows] += y * shares[rows, ranks, None]
    return output + run[op.residual] if op.residual else output


def _add(op: ops.Add, scale: float, run: Run) -> Tensor:
    total = run[op.x].float() + run[op.y]
    return total * scale if op.scale else total


def _unfold(op: ops.Unfold, run: Run) -> Tensor:
    x, size = run[op.x], op.out.width // op.x.width
    output = x.new_empty(len(x), op.out.width)
    for batch in run.batches:
        padded = functional.pad(x[batch.rows] * batch.real[..., None], (0, 0, size // 2, size // 2))
        output[batch.rows[batch.real]] = padded.unfold(1, size, 1).mT.flatten(2)[batch.real]
    return output


def _angles(op: ops.Angles, frequencies: Tensor, run: Run) -> Tensor:
    angles = run.lookups["position"][:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1) * op.scale


def _rotary(op: ops.Rotary, run: Run) -> Tensor:
    heads = in_runs(run[op.x], op.head_width)
    cosines, sines = run[op.angles][:, None].chunk(2, -1)
    turned, rest = heads[..., : op.angles.width], heads[..., op.angles.width :]
    x, y = (turned[..., 0::2], turned[..., 1::2]) if op.interleaved else turned.chunk(2, -1)
    pairs = [x * cosines - y * sines, y * cosines + x * sines]
    turned = torch.stack(pairs, -1).flatten(2) if op.interleaved else torch.cat(pairs, -1)
    return torch.cat([turned, rest], -1).flatten(1)


def _select(op: ops.Select, run: Run) -> Tensor:
    run.adapters = run.token_adapters[run.wanted]
    return run[op.x][run.wanted]


def _pool(op: ops.Pool, run: Run) -> Tensor:
    x = run[op.x].float()
    output = x.new_empty(sum(len(batch.numbers) for batch in run.batches), op.out.width)
    for batch in run.batches:
        rows = x[batch.rows]
        output[batch.numbers] = torch.cat([_pooled(rows, batch, each) for each in op.poolings], 1)
    return output


def _pooled(rows: Tensor, batch: Batch, pooling: ops.Pooling) -> Tensor:
    if pooling in ("first", "last"):
        return rows[:, 0 if pooling == "first" else -1]
    if pooling == "max":
        return rows.amax(1)
    weights = batch.real * (batch.positions + 1 if pooling == "weighted_mean" else 1)
    total = weights.sum(1, keepdim=True)
    return (rows * weights[:, :, None]).sum(1) / (
        total.sqrt() if pooling == "sum_over_root" else total
    )
