"""What EET's models share: their arguments, and the checks on a call."""

import os
import threading
from numbers import Integral
from typing import ClassVar

import torch
from torch import Tensor

from inferry.compat._eet_rows import TokenRows
from inferry.core.checks import check_number
from inferry.core.errors import ContextLengthError, InvalidRequestError, LoadError, quote
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.executors.base import Floats
from inferry.engine.floats import widen
from inferry.engine.graph import Graph
from inferry.engine.hub import find_checkpoint
from inferry.engine.loading import Settings
from inferry.engine.models.outputs import Output
from inferry.engine.recording import record
from inferry.engine.weights import Weights

Source = str | os.PathLike[str]

_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class EetModel:
    """Runs on `device`. By default that is the GPU `device_id`, or the CPU if there is no GPU."""

    _model_type: ClassVar[str]
    _output: ClassVar[Output | None] = Output.TOKENS

    def __init__(
        self,
        model: Source,
        max_batch: int,
        full_seq_len: int | None,
        data_type: torch.dtype,
        device_id: int,
        device: str | None,
    ) -> None:
        if data_type not in _PRECISIONS:
            raise LoadError(f"data_type must be float32, float16 or bfloat16, not {data_type!r}.")
        self._device = device or (f"cuda:{device_id}" if torch.cuda.is_available() else "cpu")
        self._precision = _PRECISIONS[data_type]
        if self._device == "cpu" and self._precision == "fp16":
            self._precision = "bf16"
        self._max_batch = check_number("max_batch", max_batch, Integral, 1, 2**16)
        self._settings = Settings(
            self._precision, device=self._device, max_batch_size=self._max_batch
        )
        self._name, self._data_type, self._lock = os.fspath(model), data_type, threading.Lock()
        self._checkpoint = find_checkpoint(model, self._output, self._vet)
        self._graph = graph = self._record()
        longest = graph.context if graph.table_size("position") else 2**16
        length = graph.context if full_seq_len is None else full_seq_len
        self._full_seq_len = check_number("full_seq_len", length, Integral, 1, longest)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name!r}: {self._precision} on {self._device}>"

    def _record(self) -> Graph:
        return record(self._checkpoint)

    def _read_pooler(self) -> list[Tensor]:
        """Its weight and bias, if the checkpoint has one."""
        weights, hidden = Weights(self._checkpoint).under("pooler.dense"), self._graph.output.width
        shapes = {"weight": (hidden, hidden), "bias": (hidden,)} if weights.has("weight") else {}
        stored = (weights.tensor(name, *shape) for name, shape in shapes.items())
        return [torch.from_numpy(widen(each.read())) for each in stored]

    def _vet(self, checkpoint: Checkpoint) -> None:
        if (kind := checkpoint.config.get("model_type", str)) != self._model_type:
            raise LoadError(f"{type(self).__name__} runs {self._model_type}, not {quote(kind)}.")

    def _rows(
        self, ids: object, name: str, limit: int, limit_name: str = "full_seq_len"
    ) -> TokenRows:
        rows = TokenRows(ids, name, self._graph.table_size("token"))
        self._check_batch(name, rows.batch)
        if rows.width > limit:
            raise ContextLengthError(
                f"{name} has {rows.width} tokens, and the model was loaded with "
                f"{limit_name} = {limit}."
            )
        return rows

    def _check_batch(self, name: str, size: int) -> None:
        if size > self._max_batch:
            raise InvalidRequestError(
                f"{name} has a batch of {size}, and the model was loaded with max_batch = "
                f"{self._max_batch}."
            )

    def _tensor(self, rows: TokenRows, states: list[Floats]) -> Tensor:
        return rows.scatter(states).to(rows.device, self._data_type)


def pooled(states: list[Floats], pooler: list[Tensor], like: Tensor) -> Tensor | None:
    if not pooler:
        return None
    first = torch.stack([torch.from_numpy(each[0]) for each in states])
    return torch.nn.functional.linear(first, *pooler).tanh().to(like)
