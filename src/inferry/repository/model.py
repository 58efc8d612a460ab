"""One loaded version of a tensor model: it checks, counts, caches and splits its requests."""

import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from inferry.core import limits
from inferry.core.errors import (
    DeadlineError,
    InferryError,
    InvalidRequestError,
    ModelError,
    QueueFullError,
    ResultError,
    UnavailableError,
    UnsupportedError,
    WorkerError,
    quote,
)
from inferry.core.inference import Answer, Request, Response, Sink, TensorModel
from inferry.core.memory import ledger
from inferry.core.model import Capability, Reading, State
from inferry.core.statistics import Statistics
from inferry.core.tensors import size_in_bytes
from inferry.repository.cache import ResponseCache, cache_key
from inferry.repository.config import schema
from inferry.repository.config.conversion import config_of
from inferry.repository.description import Description
from inferry.repository.scheduling.call import Stopped, TensorCall, TensorExecutor
from inferry.repository.signature import Signature

_PATIENCE_SECONDS = 1  # a needless reload does no harm


class ConfiguredModel(TensorModel):
    def __init__(
        self,
        description: Description,
        version: str,
        executor: TensorExecutor,
        statistics: Statistics,
        *,
        labels: Mapping[str, Sequence[str]] = {},
        cache: ResponseCache | None = None,
        others: Mapping[str, "ConfiguredModel"] = {},
    ) -> None:
        self.description, self._executor, self._cache = description, executor, cache
        self._signature = signature = Signature(description)
        self.name, self.version, self._labels = description.name, version, labels
        self.backend = description.backend
        self.platform = description.platform or description.backend
        self.signature_name = description.signature_name
        reshapes = description.output_reshapes.items()
        self.scalar_outputs = {name for name, own in reshapes if len(own) == signature.batch_rank}
        self.inputs, self.outputs = signature.inputs, signature.outputs
        self.max_batch_size = description.max_batch_size
        self.is_decoupled = description.is_decoupled
        self.statistics, self._others = statistics, others
        self._predecessors: list[ConfiguredModel] = []
        self._can_split = not (self.is_decoupled or description.has_sequences)
        self._has_strings = any(spec.datatype == "BYTES" for spec in self.inputs.values())
        self._identity = os.urandom(16)  # in the cache, which outlives a reload
        self._max_calls = limits.TENSOR_QUEUE + description.queue_size
        self._ledger = ledger()
        self._calls: set[TensorCall] = set()
        self._is_closed = False

    @property
    def state(self) -> State:
        return State.STOPPED if self._is_closed else self._executor.state

    @property
    def is_busy(self) -> bool:
        return bool(self._calls) or any(each.is_busy for each in self._others.values())

    @property
    def has_sessions(self) -> bool:
        return not self._is_closed and bool(self._executor.sequences())

    def describe(self) -> dict[str, str | int]:
        if self.platform == "inferry":  # the engine describes itself
            return {}
        facts = self._executor.describe()
        return {"platform": self.platform, "max_batch_size": self.max_batch_size, **facts}

    def labels_of(self, output: str) -> Sequence[str]:
        return self._labels.get(output) or self._executor.labels_of(output)

    def other_signatures(self) -> Mapping[str, "ConfiguredModel"]:
        return self._others

    @property
    def may_be_hung(self) -> bool:
        return self._executor.longest_run() > _PATIENCE_SECONDS

    def readings(self) -> list[Reading]:
        return []

    def config(self) -> dict[str, Any]:
        return schema.to_json(self.message)

    @cached_property
    def message(self) -> schema.Message:
        return config_of(self.description)

    def submit(self, request: Request, sink: Sink | None = None) -> Answer:
        for model in self._predecessors:
            if model.continues(request) and not self.continues(request):
                return model.submit(request, sink)
        try:
            call = self._admit(request, sink)
        except InferryError as error:
            self._note_failure(error, 0)
            raise
        self._calls.add(call)
        self._ledger.request_bytes += call.size
        call.on_end = self._account
        try:
            if self._cache is None or not self._answer_from_cache(call, self._cache):
                self._start(call)
        except InferryError as error:
            call.settle(error)
        return call.answer

    def close(self) -> None:
        self._is_closed = True
        for other in self._others.values():
            other.close()
        for call in self._calls:
            call.abort(UnavailableError(f"The model {quote(self.name)} was stopped."))

    def succeed(self, old: Capability) -> None:
        if isinstance(old, ConfiguredModel) and old.description.has_sequences:
            models = dict.fromkeys([old, *old._predecessors, *self._predecessors])
            self._predecessors = [model for model in models if not model._is_closed]

    async def stop(self) -> None:
        self.close()
        for other in self._others.values():
            await other.stop()
        await self._executor.stop()
        self._executor, self._predecessors = Stopped(), []  # a successor may still hold this

    def forget_responses(self) -> None:
        """Those in the cache, its own and those of the ensembles that it is a step of."""
        self._identity = os.urandom(16)

    def continues(self, request: Request) -> bool:
        """Whether it is of a sequence that is live here."""
        return not request.sequence_start and request.sequence_id in self._executor.sequences()

    def _admit(self, request: Request, sink: Sink | None) -> TensorCall:
        if self._is_closed:
            raise UnavailableError(f"The model {quote(self.name)} was stopped.")
        if self.is_decoupled and sink is None:
            raise UnsupportedError(
                f"The model {quote(self.name)} is decoupled, so its responses come as a stream. "
                "Use ModelStreamInfer or generate_stream."
            )
        for name in request.outputs:
            self.output_named(name)
        layout = self._signature.layout(request.inputs)
        if self._has_strings:
            layout = layout._replace(size=size_in_bytes(request.inputs))
        if len(self._calls) >= self._max_calls or (
            self._calls and self._ledger.is_full_of_requests
        ):
            raise QueueFullError(
                f"The model {quote(self.name)} is full: it holds {len(self._calls)} requests, "
                f"of {sum(call.size for call in self._calls)} bytes."
            )
        return TensorCall(request, self._signature, layout, sink)

    def _answer_from_cache(self, call: TensorCall, cache: ResponseCache) -> bool:
        key = cache_key(self._lineage(), call.request)
        response = cache.get(key)
        seconds = time.monotonic() - call.began
        self.statistics.requests["cache_hit" if response else "cache_miss"].add(seconds)
        if response:
            call.answer.set_result(response)
        else:
            call.cache_key = key
        return response is not None

    def _lineage(self) -> bytes:
        """An ensemble's answers depend on the versions beneath it."""
        found: dict[bytes, None] = {}
        models = [self]
        while models:
            if (model := models.pop())._identity not in found:
                found[model._identity] = None
                models += cast("list[ConfiguredModel]", model._executor.members())
        return b"".join(found)

    def _start(self, call: TensorCall) -> None:
        if not self.max_batch_size or call.rows <= self.max_batch_size:
            self._executor.submit(call)
            return
        most = self.max_batch_size * (limits.REQUEST_PIECES if self._can_split else 1)
        if call.rows > most:
            raise InvalidRequestError(
                f"The inputs {', '.join(call.inputs)} have {call.rows} rows, and the model "
                f"{quote(self.name)} takes at most {most} in a request."
            )
        call.follow(self._answer_in_pieces(call.request, call.rows))

    async def _answer_in_pieces(self, request: Request, rows: int) -> Response:
        """Only enough pieces wait to keep the instances busy, so other requests get their turn."""
        responses: list[Response] = []
        started: deque[Answer] = deque()
        try:
            for first in range(0, rows, self.max_batch_size):
                if len(started) > self.description.instances:
                    responses.append(await started.popleft())
                part = slice(first, first + self.max_batch_size)
                inputs = {name: array[part] for name, array in request.inputs.items()}
                layout = self._signature.layout(inputs)
                piece = TensorCall(replace(request, inputs=inputs), self._signature, layout)
                started.append(piece.answer)
                self._executor.submit(piece)
            while started:
                responses.append(await started.popleft())
        finally:
            for answer in started:
                answer.cancel()
        outputs = {}
        for name in responses[0].outputs:
            try:
                outputs[name] = np.concatenate([each.outputs[name] for each in responses])
            except (KeyError, ValueError):
                raise InvalidRequestError(
                    f"The request was split into batches of {self.max_batch_size}, whose outputs "
                    f"{quote(name)} differ in shape. Send at most that many rows."
                ) from None
        return responses[0]._replace(outputs=outputs)

    def _account(self, call: TensorCall) -> None:
        self._calls.remove(call)
        self._ledger.request_bytes -= call.size
        seconds = time.monotonic() - call.began
        if call.answer.cancelled():
            self._note_failure(None, seconds)
        elif error := call.answer.exception():
            self._note_failure(error, seconds)
        else:
            self.statistics.last_request = time.time()
            self.statistics.requests["success"].add(seconds)
            if self.is_decoupled:
                first = call.first_emit_time - call.began if call.first_emit_time else seconds
                self.statistics.first_response_ms.observe(first * 1e3)
            if call.cache_key and self._cache:
                self._cache.put(call.cache_key, call.answer.result())

    def _note_failure(self, error: BaseException | None, seconds: float) -> None:
        if error is None:
            reason = "CANCELED"
        elif isinstance(error, DeadlineError | QueueFullError):
            reason = "REJECTED"
        else:
            is_models = isinstance(error, ModelError | ResultError | WorkerError)
            reason = "BACKEND" if is_models else "OTHER"
        self.statistics.last_request = time.time()
        self.statistics.failures[reason] += 1
        self.statistics.requests["fail"].add(seconds)
