"""Recurrent layers in PyTorch. All the sequences of a batch advance together, a token at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from inferry.engine import operations as ops
from inferry.engine.executors.torch_run import ACTIVATIONS, Run, in_runs

# From each sequence's state and the row of its token, to the next state and the token's output.
_Transition = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def convolve(
    op: ops.Convolve, weight: Tensor, bias: Tensor | None, columns: slice, run: Run
) -> Tensor:
    x = run[op.x].float()

    def transition(state: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([in_runs(state, op.x.width), x[rows, None]], 1)
        return inputs[:, 1:], (inputs * weight.T).sum(1)

    y = _scan(op, transition, columns, run)
    return ACTIVATIONS[op.activation](y if bias is None else y + bias)


def delta_rule(op: ops.DeltaRule, speeds: Tensor, columns: slice, run: Run) -> Tensor:
    heads = len(speeds)
    queries, keys = (
        in_runs(run[x].float(), op.key_width).repeat_interleave(heads * op.key_width // x.width, 1)
        for x in (op.queries, op.keys)
    )
    values = in_runs(run[op.values].float(), op.values.width // heads)
    decays = torch.exp(-speeds * functional.softplus(run[op.decays].float()))
    rates = run[op.rates].float().sigmoid()

    def transition(state: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        state = state.view(len(rows), heads, op.key_width, -1) * decays[rows, :, None, None]
        key = keys[rows, :, None]
        change = (values[rows, :, None] - key @ state) * rates[rows, :, None, None]
        state = state + key.mT * change
        return state, (queries[rows, :, None] @ state).flatten(1)

    return _scan(op, transition, columns, run)


def _scan(op: ops.Operation, transition: _Transition, columns: slice, run: Run) -> Tensor:
    pages = run.caches.state
    output = pages.new_empty(len(run.lookups["token"]), op.out.width)
    for batch in run.batches:
        state = torch.where(batch.positions[:, :1] > 0, pages[batch.states, columns], 0)
        for rows, real, saves in zip(batch.rows.T, batch.real.T, batch.saves.T, strict=True):
            state, y = transition(state, rows)
            pages[saves, columns] = state = state.flatten(1)
            output[rows] = torch.where(real[:, None], y, output[rows])
    return output
