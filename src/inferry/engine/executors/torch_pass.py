"""A graph's operations in PyTorch.

Weights, products and the cache are in the precision asked for. Sums and norms are in float32. While
a pass runs, nothing is copied to or from the device, so that a CUDA graph can record it.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from inferry.engine import graph
from inferry.engine.executors.torch_layout import Batch, Layout, Places
from inferry.engine.floats import widen
from inferry.engine.stored import Stored
from inferry.engine.weights import Affine

_ACTIVATIONS: dict[graph.Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "tanh": torch.tanh,
}


class _Run:
    """One step's inputs and results, and what its layers share."""

    def __init__(self, layout: Layout, pages: Tensor) -> None:
        self.lookups = dict(zip(("token", "position", "type"), layout.tokens, strict=True))
        self.wanted = layout.wanted
        self.batches = list(map(Batch, layout.groups))
        self.pages = pages  # [page, slot, the keys and values of every layer]
        self.results: dict[int, Tensor] = {}
        self.new_places, self.places = cache(Batch.new_places), cache(Batch.places)
        self.source_places = cache(Batch.source_places)
        self.mask = cache(_self_mask)

    def __getitem__(self, value: graph.Value) -> Tensor:
        return self.results[value.result][:, value.offset : value.offset + value.width]


_Compiled = Callable[[_Run], Tensor]


class Pass:
    def __init__(self, model: graph.Graph, device: torch.device, dtype: torch.dtype) -> None:
        # From Hopper on, SDPA prefers cuDNN, which builds a plan for each new shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self._device, self._dtype = device, dtype
        self.weight_bytes = 0
        self._own_width = self._source_width = 0  # of a token in the cache, in either use
        self._biases: dict[Stored, Tensor] = {}
        spent = model.spent_results()
        self._steps = [
            (self._compile(op), op.out.result, done)
            for op, done in zip(model.operations, spent, strict=True)
        ]
        self.cache_width = max(self._own_width, self._source_width)

    def run(self, layout: Layout, pages: Tensor) -> Tensor:
        run = _Run(layout, pages)
        for compiled, result, spent in self._steps:
            run.results[result] = output = compiled(run)
            for each in spent:
                del run.results[each]
        return output

    def _compile(self, op: graph.Operation) -> _Compiled:
        match op:
            case graph.Embed():
                return partial(_embed, op, self._load(op.table))
            case graph.Norm():
                return partial(_norm, op, *self._affine(op.parameters, dtype=torch.float32))
            case graph.Linear():
                gate = self._affine(op.gate) if op.gate else None
                return partial(_linear, op, self._affine(*op.parts), gate)
            case graph.Add():
                return lambda run: run[op.x].float() + run[op.y]
            case graph.Angles():
                frequencies = torch.tensor(op.frequencies, dtype=torch.float32, device=self._device)
                return partial(_angles, op, frequencies)
            case graph.Rotary():
                return partial(_rotary, op)
            case graph.Attention():
                if op.bias and op.bias not in self._biases:
                    self._biases[op.bias] = self._load(op.bias)
                columns = self._own_columns(op.keys) if op.is_cached else None
                return partial(_attention, op, self._biases[op.bias] if op.bias else None, columns)
            case graph.Remember():
                return partial(_remember, op, self._own_columns(op.keys))
            case graph.CrossAttention():
                start = self._source_width
                self._source_width += 2 * op.queries.width
                return partial(_cross_attention, op, slice(start, self._source_width))
            case graph.Select():
                return lambda run: run[op.x][run.wanted]
            case graph.Pool():
                return partial(_pool, op)
        raise NotImplementedError(type(op).__name__)

    def _own_columns(self, keys: graph.Value) -> slice:
        self._own_width += 2 * keys.width
        return slice(self._own_width - 2 * keys.width, self._own_width)

    def _load(self, *parts: Stored, dtype: torch.dtype | None = None) -> Tensor:
        tensors = [torch.from_numpy(widen(part.read())) for part in parts]
        tensor = torch.cat(tensors).to(self._device, dtype or self._dtype)
        self.weight_bytes += tensor.nbytes
        return tensor

    def _affine(
        self, *parts: Affine, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor | None]:
        weight = self._load(*(part.weight for part in parts), dtype=dtype)
        biases = [part.bias for part in parts if part.bias]
        return weight, self._load(*biases, dtype=dtype) if biases else None


def _in_runs(x: Tensor, width: int) -> Tensor:
    return torch.unflatten(x, -1, (-1, width))


def _embed(op: graph.Embed, table: Tensor, run: _Run) -> Tensor:
    rows = table[run.lookups[op.by]].float() * op.scale
    return rows + run[op.added] if op.added else rows


def _norm(op: graph.Norm, weight: Tensor, bias: Tensor | None, run: _Run) -> Tensor:
    x = _in_runs(run[op.x].float(), len(weight))
    if op.centered:
        return functional.layer_norm(x, weight.shape, weight, bias, op.epsilon).flatten(1)
    return functional.rms_norm(x, list(weight.shape), weight, op.epsilon).flatten(1)


def _linear(
    op: graph.Linear,
    parts: tuple[Tensor, Tensor | None],
    gate: tuple[Tensor, Tensor | None] | None,
    run: _Run,
) -> Tensor:
    x, activate = run[op.x].to(parts[0].dtype), _ACTIVATIONS[op.activation]
    y = functional.linear(x, *parts)
    y = activate(functional.linear(x, *gate)) * y if gate else activate(y)
    return y + run[op.residual] if op.residual else y


def _angles(op: graph.Angles, frequencies: Tensor, run: _Run) -> Tensor:
    angles = run.lookups["position"][:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1) * op.scale


def _rotary(op: graph.Rotary, run: _Run) -> Tensor:
    heads = _in_runs(run[op.x], op.head_width)
    cosines, sines = run[op.angles][:, None].chunk(2, -1)
    turned, rest = heads[..., : op.angles.width], heads[..., op.angles.width :]
    x, y = (turned[..., 0::2], turned[..., 1::2]) if op.interleaved else turned.chunk(2, -1)
    pairs = [x * cosines - y * sines, y * cosines + x * sines]
    turned = torch.stack(pairs, -1).flatten(2) if op.interleaved else torch.cat(pairs, -1)
    return torch.cat([turned, rest], -1).flatten(1)


def _remember(op: graph.Remember | graph.Attention, columns: slice, run: _Run) -> Tensor:
    both = torch.cat([run[op.keys], run[op.values]], 1).to(run.pages.dtype)
    for batch in run.batches:
        pages, slots, _ = run.new_places(batch)
        run.pages[pages, slots, columns] = both[batch.rows]
    return both


def _recall(run: _Run, places: Places, columns: slice) -> tuple[Tensor, ...]:
    return run.pages[places.pages, places.slots, columns].chunk(2, -1)


def _self_mask(
    batch: Batch, real: Tensor, causal: bool, window: int | None, bias: Tensor | None
) -> Tensor:
    """[batch, heads or 1, queries, keys]"""
    ahead = torch.arange(real.shape[1], device=real.device) - batch.positions[:, :, None]
    seen = ahead <= 0 if causal else real[:, None]
    if window:
        seen = seen & (ahead.abs() < window)
    if bias is None:
        return seen[:, None]
    reach = bias.shape[1] // 2
    added = bias[:, ahead.clamp(-reach, reach) + reach].transpose(0, 1)
    return added.masked_fill(~seen[:, None], -torch.inf).contiguous()


def _attention(
    op: graph.Attention, bias: Tensor | None, columns: slice | None, run: _Run
) -> Tensor:
    if columns:
        _remember(op, columns, run)

    def context(batch: Batch) -> tuple[Tensor, ...]:
        if not columns:
            mask = run.mask(batch, batch.real, op.causal, op.window, bias)
            return run[op.keys][batch.rows], run[op.values][batch.rows], mask
        places = run.places(batch)
        mask = run.mask(batch, places.real, op.causal, op.window, bias)
        return *_recall(run, places, columns), mask

    return _attend(op, context, run)


def _cross_attention(op: graph.CrossAttention, columns: slice, run: _Run) -> Tensor:
    def context(batch: Batch) -> tuple[Tensor, ...]:
        places = run.source_places(batch)
        return *_recall(run, places, columns), places.real[:, None, None]

    return _attend(op, context, run)


def _attend(
    op: graph.Attention | graph.CrossAttention,
    context: Callable[[Batch], tuple[Tensor, ...]],
    run: _Run,
) -> Tensor:
    """`context` gives a batch's keys, values and mask."""
    queries = run[op.queries].to(run.pages.dtype)
    output = torch.empty_like(queries, memory_format=torch.contiguous_format)
    for batch in run.batches:
        *keys_and_values, mask = context(batch)
        q, k, v = (
            _in_runs(x.to(queries.dtype), op.head_width).transpose(1, 2)
            for x in (queries[batch.rows], *keys_and_values)
        )
        if (group := q.shape[1] // k.shape[1]) > 1:  # with a mask, the fused kernels share no keys
            k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
        attended = functional.scaled_dot_product_attention(q, k, v, mask, scale=op.scale)
        output[batch.rows] = attended.transpose(1, 2).flatten(2)
    return output


def _pool(op: graph.Pool, run: _Run) -> Tensor:
    x = run[op.x].float()
    output = x.new_empty(sum(len(batch.numbers) for batch in run.batches), op.out.width)
    for batch in run.batches:
        rows = x[batch.rows]
        output[batch.numbers] = torch.cat([_pooled(rows, batch, each) for each in op.poolings], 1)
    return output


def _pooled(rows: Tensor, batch: Batch, pooling: graph.Pooling) -> Tensor:
    if pooling in ("first", "last"):
        return rows[:, 0 if pooling == "first" else -1]
    if pooling == "max":
        return rows.amax(1)
    weights = batch.real * (batch.positions + 1 if pooling == "weighted_mean" else 1)
    total = weights.sum(1, keepdim=True)
    return (rows * weights[:, :, None]).sum(1) / (
        total.sqrt() if pooling == "sum_over_root" else total
    )
