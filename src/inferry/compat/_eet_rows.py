"""Between EET's padded tensors and the engine's unpadded sequences."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inferry.core.errors import InvalidRequestError, quote
from inferry.engine.executors.base import Floats


class TokenRows:
    """A [batch, tokens] tensor of ids, and which of them are real."""

    def __init__(self, ids: object, name: str, vocabulary: int) -> None:
        if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.numel():
            given = f"the shape {list(ids.shape)}" if isinstance(ids, Tensor) else quote(ids)
            raise InvalidRequestError(f"{name} must be a tensor of [batch, tokens], not {given}.")
        self.name, self.device = name, ids.device
        self.batch, self.width = ids.shape
        self._ids = _numbers(ids, name, ids.shape, vocabulary)
        self._real: NDArray[np.bool_] = np.ones(ids.shape, bool)

    def mask(self, mask: Tensor | None, name: str, *, may_pad_left: bool = False) -> None:
        if mask is None:
            return
        self._real = real = _numbers(mask, name, self._ids.shape, 2).astype(bool)
        runs = real[:, 0] + (real[:, 1:] > real[:, :-1]).sum(axis=1)
        if len(wrong := np.flatnonzero((runs != 1) | ~(real[:, 0] | may_pad_left))):
            where = "at its ends" if may_pad_left else "on the right"
            raise InvalidRequestError(
                f"Row {wrong[0]} of {name} must be one run of ones, with any padding {where}."
            )

    def cut_to(self, lengths: Tensor | None, *, must_agree: bool) -> None:
        if lengths is None:
            return
        name = "encoder_seq_length"
        counts = _numbers(lengths, name, (self.batch,), self.width + 1, least=1)
        real = np.arange(self.width) < counts[:, None]
        if must_agree and (real != self._real).any():
            raise InvalidRequestError(f"{name} and attention_mask give different lengths.")
        self._real = real

    def tokens(self) -> list[list[int]]:
        return self._unpadded(self._ids)

    def types(self, types: Tensor | None, count: int) -> list[list[int]]:
        if types is None:
            return [[]] * self.batch
        return self._unpadded(_numbers(types, "token_type_ids", self._ids.shape, count))

    def order(self, parents: Tensor | None) -> list[int]:
        if parents is None:
            return list(range(self.batch))
        return list(map(int, _numbers(parents, "reorder_state", (self.batch,), self.batch)))

    def check_positions(self, positions: Tensor | None, firsts: list[int]) -> None:
        """The engine counts a row's real tokens, and can place them no other way."""
        if positions is None:
            return
        given = _numbers(positions, "position_ids", self._ids.shape, 2**31, least=-1)
        for row, first in zip(self._unpadded(given), firsts, strict=True):
            if row != list(range(first, first + len(row))):
                raise InvalidRequestError(
                    f"position_ids must count each row's real tokens, here from {first}, but a row "
                    f"has {quote(row)}. It may be left out."
                )

    def scatter(self, states: list[Floats]) -> Tensor:
        """[batch, tokens, hidden], with zeros for the padding."""
        padded = np.zeros((self.batch, self.width, states[0].shape[1]), np.float32)
        padded[self._real] = np.concatenate(states)
        return torch.from_numpy(padded)

    def _unpadded(self, numbers: NDArray[np.int64]) -> list[list[int]]:
        return [row[real].tolist() for row, real in zip(numbers, self._real, strict=True)]


def _numbers(
    given: Tensor, name: str, shape: Sequence[int], bound: int, least: int = 0
) -> NDArray[np.int64]:
    """Whole numbers below `bound`, broadcast to the shape."""
    try:
        tensor = torch.as_tensor(given).detach().cpu()
        numbers = np.broadcast_to(tensor.long().numpy(), shape)
    except (RuntimeError, TypeError, ValueError):
        raise InvalidRequestError(f"{name} must be a tensor of the shape {list(shape)}.") from None
    is_whole = not tensor.is_floating_point() or not tensor.frac().any()
    if not is_whole or numbers.min() < least or numbers.max() >= bound:
        raise InvalidRequestError(f"{name} must hold whole numbers from {least} to {bound - 1}.")
    return numbers
