"""Dynamic batching: a model's queue, and its instances' turns at it. All on the event loop."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import NamedTuple

from inferry.batching.queue import BatchQueue
from inferry.core.errors import (
    DeadlineError,
    InferryError,
    QueueFullError,
    UnavailableError,
    WorkerError,
    quote,
)
from inferry.core.model import State
from inferry.core.statistics import Statistics
from inferry.core.supervisor import CrashError
from inferry.repository.config.schema import Message, enum_name
from inferry.repository.scheduling.call import Instance, TensorCall, TensorExecutor, as_answer


class QueueRules(NamedTuple):
    max_size: float = math.inf
    timeout_us: float = math.inf
    may_shorten: bool = False
    demotes: bool = False  # a request whose time is up, instead of refusing it

    @classmethod
    def read(cls, policy: Message) -> "QueueRules":
        return cls(
            policy.max_queue_size or math.inf,
            policy.default_timeout_microseconds or math.inf,
            policy.allow_timeout_override,
            enum_name(policy, "timeout_action") == "DELAY",
        )


class BatchSettings(NamedTuple):
    max_rows: int = 0  # 0 runs each request alone
    max_delay: float = 0.0
    preferred_rows: Sequence[int] = ()
    levels: int = 0
    default_level: int = 0
    default_rules: QueueRules = QueueRules()
    rules: Mapping[int, QueueRules] = {}
    retries: bool = False

    @classmethod
    def read(cls, config: Message, *, retries: bool) -> "BatchSettings":
        if not config.HasField("dynamic_batching"):
            return cls(retries=retries)
        batching = config.dynamic_batching
        return cls(
            config.max_batch_size,
            batching.max_queue_delay_microseconds / 1e6 if config.max_batch_size else 0,
            tuple(batching.preferred_batch_size),
            batching.priority_levels,
            batching.default_priority_level,
            QueueRules.read(batching.default_queue_policy),
            {
                level: QueueRules.read(each)
                for level, each in batching.priority_queue_policy.items()
            },
            retries,
        )


class DynamicBatcher(TensorExecutor):
    """`arrange` has the last word on each batch. `on_release` is told of each call that leaves."""

    def __init__(
        self,
        instances: Sequence[Instance],
        settings: BatchSettings,
        statistics: Statistics,
        arrange: Callable[[list[TensorCall]], list[TensorCall]] | None = None,
        on_release: Callable[[TensorCall], object] | None = None,
    ) -> None:
        self._instances, self._settings, self._statistics = instances, settings, statistics
        self._arrange, self._on_release = arrange, on_release
        rows = settings.max_rows or 1
        self._queue = BatchQueue[TensorCall](
            rows, rows, settings.max_delay, settings.preferred_rows, retries=settings.retries
        )
        self._waiting: defaultdict[int, int] = defaultdict(int)  # by level
        self._busy: dict[Instance, asyncio.Task[None]] = {}
        self._running_since: dict[Instance, float] = {}
        self._is_starting = False  # an instance is about to look at the queue
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_time = math.inf
        for instance in instances:
            instance.watchers.append(self._dispatch)

    @property
    def state(self) -> State:
        states = {instance.state for instance in self._instances}
        if State.READY in states and not all(each.is_well for each in self._instances):
            return State.FAILED if State.FAILED in states else State.LOADING
        return next(each for each in (State.READY, State.LOADING, *states) if each in states)

    def submit(self, call: TensorCall) -> None:
        settings, request, level = self._settings, call.request, call.request.priority
        level = level if 0 < level <= settings.levels else settings.default_level
        rules = settings.rules.get(level, settings.default_rules)
        if self._waiting[level] >= rules.max_size:
            raise QueueFullError(
                f"The queue of {quote(call.signature.name)} is full (max_queue_size is "
                f"{rules.max_size})."
            )
        timeout_us = rules.timeout_us
        if rules.may_shorten and request.timeout_us:
            timeout_us = min(timeout_us, request.timeout_us)
        now = monotonic()
        call.level, call.cost, call.withdraw = level, call.rows, self._withdraw
        call.priority = -2 * level  # which leaves a place below each level, for the demoted
        call.deadline = now + timeout_us / 1e6
        self._queue.put(call, now)
        self._waiting[level] += 1
        self._statistics.waiting += 1
        if timeout_us < math.inf or not self._is_starting:
            self._dispatch()

    async def stop(self) -> None:
        await asyncio.gather(*(instance.stop() for instance in self._instances))

    def longest_run(self) -> float:
        return monotonic() - min(self._running_since.values()) if self._running_since else 0

    def describe(self) -> dict[str, str | int]:
        return {"threads": threads} if (threads := self._instances[0].threads) else {}

    def _dispatch(self) -> None:
        """Sets an idle instance to work if a batch is due, and the alarm for what isn't yet."""
        alarm_time = self._queue.next_deadline()
        if len(self._busy) < len(self._instances) and not self._is_starting:
            ready = (each for each in self._instances if each.state is State.READY)
            if idle := next((each for each in ready if each not in self._busy), None):
                if (departure := self._queue.next_departure()) <= monotonic():
                    # It starts after this round of the loop, whose other requests can still join.
                    self._is_starting = True
                    self._busy[idle] = asyncio.create_task(self._work(idle))
                else:
                    alarm_time = min(alarm_time, departure)
            elif self.state in (State.FAILED, State.STOPPED):
                self._refuse_all()
        if alarm_time < self._alarm_time:
            if self._alarm:
                self._alarm.cancel()
            self._alarm_time, delay = alarm_time, min(alarm_time - monotonic(), 3600)
            self._alarm = asyncio.get_running_loop().call_later(delay, self._ring)

    def _ring(self) -> None:
        self._alarm, self._alarm_time = None, math.inf
        self._expire(monotonic())
        self._dispatch()

    async def _work(self, instance: Instance) -> None:
        self._is_starting = False
        try:
            while instance.state is State.READY and (batch := self._take()):
                self._dispatch()
                await self._run(instance, batch)
        finally:
            del self._busy[instance]
        self._dispatch()

    def _take(self) -> list[TensorCall]:
        now = monotonic()
        self._expire(now)
        while batch := self._queue.take(now):
            if not batch[0].has_run:
                self._stop_waiting(batch)
                self._statistics.requests["queue"].add_each([now - x.arrived for x in batch])
            self._release([call for call in batch if call.answer.done()])
            if batch := [call for call in batch if not call.answer.done()]:
                return batch
        return []

    async def _run(self, instance: Instance, batch: list[TensorCall]) -> None:
        left = self._running_since[instance] = monotonic()
        spans = []
        for call in batch:
            call.has_run, call.withdraw = True, None
            if record := call.record:
                record.note_wait(call.began, left)
                if record.span:
                    spans.append(record.span)
        ended = 0.0
        try:
            began, ended = await instance.run(self._arrange(batch) if self._arrange else batch)
        except Exception as error:
            self._recover(batch, error)
        else:
            phases = (began - left, ended - began, monotonic() - ended)
            self._statistics.note_batch(len(batch), sum([call.rows for call in batch]), phases)
            self._release(batch)
        finally:
            del self._running_since[instance]
            if spans:
                sizes = {"batch.requests": len(batch), "batch.rows": sum(x.rows for x in batch)}
                for span in spans:
                    span.add_child("batch", left, ended or monotonic(), sizes)

    def _recover(self, batch: list[TensorCall], error: Exception) -> None:
        name, crashed = batch[0].signature.name, isinstance(error, CrashError)
        if crashed:
            error = WorkerError(f"The worker of {quote(name)} {error}.")
        self._release([call for call in batch if call.answer.done()])
        guilty = self._queue.recover(batch, crashed=crashed)
        if guilty or self._queue.taken.isdisjoint(batch):  # it is logged even if no one waits
            self._fail(guilty, (guilty or batch)[0].context.run(as_answer, error, name))

    def _expire(self, now: float) -> None:
        for call in self._queue.overdue(now):
            if call.has_run:
                continue
            if self._settings.rules.get(call.level, self._settings.default_rules).demotes:
                self._queue.remove([call])
                call.priority, call.deadline = call.priority - 1, math.inf
                self._queue.put(call, call.arrived)
            else:
                self._stop_waiting([call])
                if call.record:
                    call.record.note_wait(call.began, now)
                waited = f"{(now - call.arrived) * 1e3:.1f} ms in the queue"
                self._fail([call], DeadlineError(f"Request timeout expired after {waited}."))

    def _refuse_all(self) -> None:
        running = self._queue.taken if self._busy else ()
        calls = [call for call in self._queue if call not in running]
        self._stop_waiting([call for call in calls if not call.has_run])
        self._fail(calls, UnavailableError("The model has no worker. The server's log says why."))

    def _withdraw(self, call: TensorCall) -> None:
        if self._queue.remove([call]):
            self._stop_waiting([call])
            if self._on_release:
                self._on_release(call)

    def _stop_waiting(self, calls: list[TensorCall]) -> None:
        self._statistics.waiting -= len(calls)
        for call in calls:
            self._waiting[call.level] -= 1

    def _fail(self, calls: list[TensorCall], error: InferryError) -> None:
        for call in calls:
            call.settle(error)
        self._release(calls)

    def _release(self, calls: list[TensorCall]) -> None:
        released = self._queue.remove(calls)
        if self._on_release:
            for call in released:
                self._on_release(call)
