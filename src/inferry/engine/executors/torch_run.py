"""What the operations of one step in PyTorch share."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from inferry.engine.executors.torch_layout import Batch, StepLayout
from inferry.engine.operations import Activation, Value

SWIGLU_LIMIT = 7


def _clamped_swiglu(x: Tensor) -> Tensor:
    x = x.clamp(max=SWIGLU_LIMIT)
    return x * torch.sigmoid(1.702 * x)


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "clamped_swiglu": _clamped_swiglu,
}


class Caches(NamedTuple):
    full: Tensor  # [page, slot, the keys and values of every layer]
    window: Tensor
    state: Tensor  # [page, the state of every layer]. The last takes what is saved to `NO_PAGE`


class Run:
    """One step's inputs and results."""

    def __init__(self, layout: StepLayout, caches: Caches) -> None:
        self.lookups = dict(zip(("token", "position", "type"), layout.tokens, strict=False))
        self.token_adapters, self.has_inputs = layout.tokens[3:, :, None]
        self.adapters = self.token_adapters  # of each row, also after a selection
        self.wanted, self.inputs = layout.wanted, layout.inputs
        self.batches = list(map(Batch, layout.groups))
        self.caches = caches
        self.results: dict[int, Tensor] = {}
        # Calls a function, unless another layer has with the same arguments.
        self.once: Callable[..., Any] = cache(lambda function, *arguments: function(*arguments))

    def __getitem__(self, value: Value) -> Tensor:
        return self.results[value.result][:, value.offset : value.offset + value.width]


def in_runs(x: Tensor, width: int) -> Tensor:
    return torch.unflatten(x, -1, (-1, width))


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(x.float() / cap) if cap else x
