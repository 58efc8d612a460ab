"""Attention in PyTorch, over the paged cache or over whole sequences."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from inferry.engine import operations as ops
from inferry.engine.executors.torch_layout import Batch, Places
from inferry.engine.executors.torch_run import Run, in_runs, soft_cap


class Home(NamedTuple):
    """Where a layer keeps its keys and values."""

    columns: slice
    window: int | None = None  # if they are among the pages of the sliding layers

    def recall(self, run: Run, places: Places) -> tuple[Tensor, ...]:
        return self.pages(run)[places.pages, places.slots, self.columns].chunk(2, -1)

    def pages(self, run: Run) -> Tensor:
        return run.caches.window if self.window else run.caches.full


class Scoring(NamedTuple):
    """The tensors of an `Attention`."""

    bias: Tensor | None = None
    sinks: Tensor | None = None
    buckets: Tensor | None = None


def write_kv(op: ops.WriteKV | ops.Attention, home: Home, run: Run) -> Tensor:
    both = torch.cat([run[op.keys], run[op.values]], 1).to(run.caches.full.dtype)
    for batch in run.batches:
        places = run.once(Batch.new_places, batch, home.window)
        home.pages(run)[places.pages, places.slots, home.columns] = both[batch.rows]
    return both


def cached_attention(
    op: ops.Attention, scoring: Scoring, home: Home, is_shared: bool, run: Run
) -> Tensor:
    """If `is_shared`, an earlier layer has written the keys and values."""
    if not is_shared:
        write_kv(op, home, run)

    def context(batch: Batch) -> tuple[Tensor, ...]:
        places = run.once(Batch.places, batch, home.window)
        keys = places.positions, places.real
        return *home.recall(run, places), run.once(
            _mask, batch, *keys, True, op.window, scoring.bias
        )

    return _attend(op, context, run, op.cap, scoring.sinks)


def full_attention(op: ops.Attention, scoring: Scoring, run: Run) -> Tensor:
    def context(batch: Batch) -> tuple[Tensor, ...]:
        keys = batch.positions, batch.real
        mask = run.once(_mask, batch, *keys, op.causal, op.window, scoring.bias)
        if scoring.buckets is not None:
            mask = _relative_scores(op, scoring.buckets, batch, run).masked_fill(~mask, -torch.inf)
        return run[op.keys][batch.rows], run[op.values][batch.rows], mask

    return _attend(op, context, run, op.cap, scoring.sinks)


def cross_attention(op: ops.CrossAttention, home: Home, run: Run) -> Tensor:
    def context(batch: Batch) -> tuple[Tensor, ...]:
        places = run.once(Batch.source_places, batch)
        return *home.recall(run, places), places.real[:, None, None]

    return _attend(op, context, run)


def _mask(
    batch: Batch,
    positions: Tensor,
    real: Tensor,
    causal: bool,
    window: int | None,
    bias: Tensor | None,
) -> Tensor:
    """[batch, heads or 1, queries, keys]"""
    ahead = positions[:, None] - batch.positions[:, :, None]
    seen = real[:, None] & (ahead <= batch.ahead) if causal else real[:, None]
    if window:
        seen = seen & ((-ahead if causal else ahead.abs()) < window)
    if bias is None:
        return seen[:, None]
    added = _by_distance(bias, ahead).transpose(0, 1)
    return added.masked_fill(~seen[:, None], -torch.inf).contiguous()


def _by_distance(table: Tensor, ahead: Tensor) -> Tensor:
    reach = table.shape[-1] // 2
    return table[..., ahead.clamp(-reach, reach) + reach]


def _relative_scores(op: ops.Attention, buckets: Tensor, batch: Batch, run: Run) -> Tensor:
    heads = op.queries.width // op.head_width
    by_query, by_key = (
        in_runs(run[x][batch.rows], x.width // heads).transpose(1, 2)
        for x in (op.by_query, op.by_key)
        if x
    )
    ahead = batch.positions[:, None] - batch.positions[:, :, None]
    columns = _by_distance(buckets, ahead)[:, None].expand(-1, heads, -1, -1)
    scores = by_query.gather(3, columns) + by_key.gather(3, columns.mT).mT
    return (scores * op.scale).to(run.caches.full.dtype)


def _attend(
    op: ops.Attention | ops.CrossAttention,
    context: Callable[[Batch], tuple[Tensor, ...]],
    run: Run,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`context` gives a batch's keys, values and mask."""
    queries = run[op.queries].to(run.caches.full.dtype)
    output = torch.empty_like(queries, memory_format=torch.contiguous_format)
    for batch in run.batches:
        *keys_and_values, mask = context(batch)
        q, k, v = (
            in_runs(x.to(queries.dtype), op.head_width).transpose(1, 2)
            for x in (queries[batch.rows], *keys_and_values)
        )
        if (group := q.shape[1] // k.shape[1]) > 1:  # with a mask, the fused kernels share no keys
            k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
        if cap or sinks is not None:  # which the fused kernels lack
            scores = soft_cap((q @ k.mT).float() * op.scale, cap).masked_fill(~mask, -torch.inf)
            attended = _softmax(scores, sinks).to(v.dtype) @ v
        else:
            attended = functional.scaled_dot_product_attention(q, k, v, mask, scale=op.scale)
        output[batch.rows] = attended.transpose(1, 2).flatten(2)
    return output


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    total = scores.logsumexp(-1, keepdim=True)
    return (scores - (total if sinks is None else total.logaddexp(sinks[:, None, None]))).exp()
