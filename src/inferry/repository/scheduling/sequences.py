"""Sequence batching: each sequence keeps one seat on one instance, and its requests go in turn."""

import asyncio
import heapq
import math
from collections import deque
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, UnavailableError, quote
from inferry.core.inference import Request
from inferry.core.model import State
from inferry.core.statistics import Statistics
from inferry.core.tensors import DTYPES, Array, Tensors, datatype_of, filled, strings
from inferry.repository.config import schema
from inferry.repository.config.scheduling_rules import false_and_true
from inferry.repository.config.schema import Message
from inferry.repository.scheduling.batcher import BatchSettings, DynamicBatcher
from inferry.repository.scheduling.call import Instance, TensorCall, TensorExecutor
from inferry.repository.signature import InputLayout


class _Seat(NamedTuple):
    """The lowest is given out first, which spreads sequences over the instances."""

    slot: int
    instance: int


class _Sequence:
    def __init__(self, identity: int | str) -> None:
        self.id = identity
        self.waiting: deque[TensorCall] = deque()
        self.running: TensorCall | None = None
        self.is_open = True  # its last request is yet to come
        self.seat: _Seat | None = None
        self.state: Tensors = {}
        self.expiry: asyncio.TimerHandle | None = None


class Controls:
    """The tensors that tell a model where in its sequence a request stands."""

    def __init__(self, config: Message) -> None:
        self._shape = (1, 1) if config.max_batch_size else (1,)
        self._flags: list[tuple[str, str, Array]] = []
        self._ids: dict[str, str] = {}  # the datatype of each
        for tensor in config.sequence_batching.control_input:
            (control,) = tensor.control
            kind = schema.enum_name(control, "kind").rpartition("_")[2]
            if kind == "CORRID":
                self._ids[tensor.name] = schema.datatype(control)
            else:
                ((datatype, values),) = false_and_true(control)
                pair = np.array(values, DTYPES[datatype]).reshape(2, *self._shape)
                self._flags.append((tensor.name, kind, pair))

    def check(self, identity: int | str) -> None:
        for datatype in self._ids.values():
            is_text = datatype == "BYTES"
            if isinstance(identity, str) != is_text or not (
                is_text or 0 < int(identity) <= np.iinfo(DTYPES[datatype]).max
            ):
                raise InvalidRequestError(
                    f"This model's sequence_id is {datatype}, which {quote(identity)} is not."
                )

    def of(self, request: Request) -> Tensors:
        """A request with no sequence is that of an empty slot."""
        identity = request.sequence_id
        flags = {"START": request.sequence_start, "END": request.sequence_end, "READY": identity}
        tensors = {name: pair[int(bool(flags[kind]))] for name, kind, pair in self._flags}
        for name, datatype in self._ids.items():
            tensors[name] = (
                strings([str(identity or "")], self._shape)
                if datatype == "BYTES"
                else np.full(self._shape, identity, DTYPES[datatype])
            )
        return tensors


def _settings(config: Message) -> BatchSettings:
    batching, rows = config.sequence_batching, min(config.max_batch_size, limits.SEQUENCE_SEATS)
    if batching.HasField("oldest"):
        delay_us = batching.oldest.max_queue_delay_microseconds
        return BatchSettings(rows, delay_us / 1e6, tuple(batching.oldest.preferred_batch_size))
    if not 0 < (share := batching.direct.minimum_slot_utilization) <= 1:
        return BatchSettings(rows)
    enough = range(math.ceil(round(share * rows, 4)), rows + 1)
    return BatchSettings(rows, batching.direct.max_queue_delay_microseconds / 1e6, enough)


class Sequences(TensorExecutor):
    def __init__(
        self,
        config: Message,
        instances: Sequence[Instance],
        initial_state: Tensors,
        statistics: Statistics,
    ) -> None:
        batching, settings = config.sequence_batching, _settings(config)
        arrange = None if batching.HasField("oldest") else self._place_in_slots
        self._batchers = [
            DynamicBatcher([each], settings, statistics, arrange, self._on_release)
            for each in instances
        ]
        slots = max(batching.oldest.max_candidate_sequences, 0) or config.max_batch_size or 1
        slots = min(slots, limits.SEQUENCE_SEATS)
        self._seats = [_Seat(slot, i) for slot in range(slots) for i in range(len(instances))]
        self._controls, self._initial_state = Controls(config), initial_state
        self._state_inputs = {each.output_name: each.input_name for each in batching.state}
        self._idle_seconds = batching.max_sequence_idle_microseconds / 1e6
        self._live: dict[int | str, _Sequence] = {}
        self._backlog: dict[_Sequence, None] = {}  # those with no seat, oldest first
        self._running: dict[TensorCall, _Sequence] = {}
        for index, instance in enumerate(instances):
            instance.watchers.append(partial(self._on_instance_change, instance, index))

    @property
    def state(self) -> State:
        states = [batcher.state for batcher in self._batchers]
        return State.READY if State.READY in states else states[0]

    def sequences(self) -> Collection[int | str]:
        return self._live

    def longest_run(self) -> float:
        return max(batcher.longest_run() for batcher in self._batchers)

    def describe(self) -> dict[str, str | int]:
        return self._batchers[0].describe()

    def submit(self, call: TensorCall) -> None:
        request, name = call.request, quote(call.signature.name)
        if not request.sequence_id or call.rows != 1:
            raise InvalidRequestError(
                f"The model {name} takes sequences. Send one row, with a sequence_id that is "
                "neither 0 nor empty."
            )
        self._controls.check(request.sequence_id)
        sequence = self._live.get(request.sequence_id)
        if not request.sequence_start and not (sequence and sequence.is_open):
            raise InvalidRequestError(
                f"The model {name} has no live sequence {quote(request.sequence_id)}. Set "
                f"sequence_start on a first request. A sequence ends after {self._idle_seconds} s "
                "without one, when one is cancelled, or when its worker dies."
            )
        if sequence is None:
            sequence = self._live[request.sequence_id] = _Sequence(request.sequence_id)
            self._backlog[sequence] = None
        sequence.is_open = not request.sequence_end
        sequence.waiting.append(call)
        call.withdraw = lambda _: self._end(sequence, "a request of it was cancelled")
        self._advance(sequence)
        self._fill_seats()

    async def stop(self) -> None:
        for sequence in [*self._backlog, *self._live.values()]:
            self._end(sequence, "the model was unloaded")
        await asyncio.gather(*(batcher.stop() for batcher in self._batchers))

    def _fill_seats(self) -> None:
        while self._backlog and self._seats:
            sequence = next(iter(self._backlog))
            del self._backlog[sequence]
            sequence.seat = heapq.heappop(self._seats)
            self._advance(sequence)

    def _advance(self, sequence: _Sequence) -> None:
        if sequence.expiry:
            sequence.expiry.cancel()
        if sequence.running or sequence.seat is None:
            return
        if sequence.waiting:
            call = sequence.running = sequence.waiting.popleft()
            self._running[call] = sequence
            self._prepare(call, sequence)
            self._batchers[sequence.seat.instance].submit(call)
        elif sequence.is_open:
            loop = asyncio.get_running_loop()
            sequence.expiry = loop.call_later(self._idle_seconds, self._end, sequence, "")
        else:
            self._end(sequence, "")

    def _prepare(self, call: TensorCall, sequence: _Sequence) -> None:
        def keep_state(outputs: Tensors) -> Tensors:
            kept = self._state_inputs.items()
            sequence.state |= {name: outputs[made] for made, name in kept if made in outputs}
            return outputs

        if call.request.sequence_start:
            sequence.state = dict(self._initial_state)
        call.inputs = call.inputs | self._controls.of(call.request) | sequence.state
        call.outputs = list(dict.fromkeys([*call.outputs, *self._state_inputs]))
        call.key = (call.key, *(array.shape for array in sequence.state.values()))
        call.adjust = keep_state

    def _on_release(self, call: TensorCall) -> None:
        sequence = self._running.pop(call)
        sequence.running = None
        if call.answer.cancelled() or self._live.get(sequence.id) is not sequence:
            self._end(sequence, "a request of it was cancelled")
        else:  # later, since the batcher is in the middle of its own work
            asyncio.get_running_loop().call_soon(self._advance, sequence)

    def _end(self, sequence: _Sequence, cause: str) -> None:
        """Its seat is freed once the model has finished with it."""
        if self._live.get(sequence.id) is sequence:
            del self._live[sequence.id]
        self._backlog.pop(sequence, None)
        if sequence.expiry:
            sequence.expiry.cancel()
        error = UnavailableError(f"The sequence {quote(sequence.id)} ended: {cause}.")
        while sequence.waiting:
            sequence.waiting.popleft().settle(error)
        if sequence.seat is not None and not sequence.running:
            heapq.heappush(self._seats, sequence.seat)
            sequence.seat = None
            asyncio.get_running_loop().call_soon(self._fill_seats)

    def _on_instance_change(self, instance: Instance, index: int) -> None:
        seated = [each for each in self._live.values() if each.seat and each.seat.instance == index]
        for sequence in seated if instance.state is not State.READY else ():
            if sequence.running and not sequence.running.has_run:
                sequence.running.abort(UnavailableError("The sequence's worker died."))
            self._end(sequence, "its worker died")

    def _place_in_slots(self, calls: list[TensorCall]) -> list[TensorCall]:
        """A sequence is always the same row of the batch. Zeros fill the rows between."""
        seats = {self._running[call].seat: call for call in calls}
        by_slot = {seat.slot: call for seat, call in seats.items() if seat is not None}
        return [by_slot.get(slot) or self._filler(calls[0]) for slot in range(max(by_slot) + 1)]

    def _filler(self, model: TensorCall) -> TensorCall:
        filler = TensorCall(Request({}), model.signature, InputLayout(1, None, 0))
        zeros = {name: filled(each.shape, datatype_of(each)) for name, each in model.inputs.items()}
        filler.inputs, filler.outputs = zeros | self._controls.of(filler.request), model.outputs
        return filler
