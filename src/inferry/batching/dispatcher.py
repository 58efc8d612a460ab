"""The queue between threads. Callers put, workers take and answer, and a clerk keeps deadlines.

Whoever removes a call from the queue, under the lock, owns its one answer.
"""

import math
from collections.abc import Iterable
from time import monotonic

from inferry.batching.calls import ItemCall, deliver
from inferry.batching.options import BatchOptions
from inferry.batching.queue import BatchQueue
from inferry.batching.stats import Stats, Tally
from inferry.core.errors import DeadlineError, QueueFullError, UnavailableError
from inferry.core.threads import Condition, new_reentrant_lock, start_thread, thread_id


class BatchDispatcher:
    def __init__(self, name: str, options: BatchOptions) -> None:
        self.name, self._max_queue = name, options.max_queue
        max_cost = math.inf if options.max_batch_cost is None else options.max_batch_cost
        self._queue = BatchQueue[ItemCall](
            options.max_batch_size, max_cost, options.max_delay, retries=options.retry
        )
        self._tally = Tally()
        self.is_open = True
        self.refusal: Exception | None = None  # what every call gets, while there is one
        self.thread_ids: set[int] = set()  # its own threads, which must never wait for it
        self.lock = new_reentrant_lock()
        self._workers, self._clerk = Condition(self.lock), Condition(self.lock)
        self._clerk_due: float | None = None  # None until its thread is needed
        self._outbox: list[ItemCall] = []  # settled calls, for the clerk to deliver

    def check_accepting(self) -> None:
        if self.refusal:  # a new error for each caller, to carry that caller's traceback
            raise type(self.refusal)(*self.refusal.args) from self.refusal.__cause__

    def put(self, call: ItemCall) -> None:
        with self.lock:
            if self.refusal or self._queue.num_waiting >= self._max_queue:
                self.check_accepting()
                self._tally.counts["rejected"] += 1
                raise QueueFullError(
                    f"The queue of {self.name} is full, at {self._max_queue} items (max_queue)."
                )
            self._queue.put(call, monotonic())
            if call.deadline < math.inf:
                self._call_clerk(call.deadline)
            if self._workers.sleepers:
                self._workers.notify()

    def holds_any(self, batch: list[ItemCall]) -> bool:
        with self.lock:
            return not self._queue.taken.isdisjoint(batch)

    def is_idle(self) -> bool:
        return not (self.refusal or self._queue.num_waiting or self._queue.taken)

    def room(self) -> int:
        return self._max_queue - self._queue.num_waiting

    def cancel(self, calls: Iterable[ItemCall], *, even_taken: bool = True) -> bool:
        """Drops calls without an answer. Returns whether there were any to drop."""
        with self.lock:
            chosen = [call for call in calls if even_taken or call not in self._queue.taken]
            return bool(self._claim(chosen, "cancelled"))

    def take(self, patience: float) -> list[ItemCall]:
        """The next batch, which is empty if none has come after one wait."""
        with self.lock:
            if (departure := self._queue.next_departure()) > -math.inf and self.is_open:
                self._workers.wait(min(patience, departure - monotonic()))
            now = monotonic()
            if self._queue.next_deadline() <= now and (expired := self._expire(now)):
                self._outbox += expired
                self._call_clerk(now)
            batch = self._queue.take(now)
            if abandoned := [call for call in batch if call.is_abandoned()]:
                self._claim(abandoned, "cancelled")
                batch = [call for call in batch if call in self._queue.taken]
            if batch:
                departed = now, len(batch)
                for call in batch:
                    call.departure = departed
                self._tally.batch_sizes[len(batch)] += 1
                self._tally.waits.extend([now - call.arrived for call in batch])
            if self._workers.sleepers and self._queue.next_departure() < math.inf:
                self._workers.notify()
        return batch

    def complete(self, batch: list[ItemCall], results: list[object]) -> None:
        with self.lock:
            for call, result in zip(batch, results, strict=True):
                call.value = result  # harmless to a call that has failed already
            calls = self._claim(batch, "completed")
            # Waking an event loop hands it the GIL, and a busy loop is slow to hand it back. If
            # there is more work, the worker had better get on with that.
            if self._queue.num_waiting and all(call.home for call in calls):
                self._outbox += calls
                self._call_clerk(-math.inf)
                return
        deliver(calls)

    def fail(self, batch: Iterable[ItemCall], error: BaseException) -> None:
        with self.lock:
            calls = self._claim(batch, "failed")
        for call in calls:
            call.fail(error, error.__traceback__)
        deliver(calls)

    def put_back(self, batch: list[ItemCall]) -> None:
        with self.lock:
            self._queue.put_back(batch)
            self._workers.notify()

    def recover(self, batch: list[ItemCall], error: Exception, *, crashed: bool) -> None:
        with self.lock:
            guilty = self._queue.recover(batch, crashed=crashed)
            self._workers.notify()
        self.fail(guilty, error)

    def refuse(self, error: Exception) -> list[ItemCall]:
        """Turns calls away until `refusal` is cleared. Returns those held, to be failed."""
        with self.lock:
            self.refusal = error
            return list(self._queue)

    def close(self) -> None:
        error = UnavailableError(f"{self.name} has been closed.")
        with self.lock:
            self.is_open = False
            held = self.refuse(error)
            self._workers.notify_all()
            self._clerk.notify()
        self.fail(held, error)

    def count_unqueued(self, size: int, outcome: str) -> None:
        with self.lock:
            self._tally.counts[outcome] += size
            self._tally.batch_sizes[size] += 1
            self._tally.waits.extend([0.0] * size)

    def count_restart(self) -> None:
        with self.lock:
            self._tally.counts["restarts"] += 1

    def stats(self) -> Stats:
        with self.lock:
            return self._tally.read(self._queue.num_waiting, len(self._queue.taken))

    def _claim(self, calls: Iterable[ItemCall], outcome: str) -> list[ItemCall]:
        held = self._queue.remove(calls)
        self._tally.counts[outcome] += len(held)
        return held

    def _expire(self, now: float) -> list[ItemCall]:
        calls = self._claim(self._queue.overdue(now), "timed_out")
        for call in calls:
            seconds = f"{call.timeout:g} s"
            call.fail(DeadlineError(f"{self.name} gave no answer within the timeout of {seconds}."))
        return calls

    def _call_clerk(self, when: float) -> None:
        if self._clerk_due is None:
            start_thread(f"inferry-clerk-{self.name}", self._run_clerk)
        elif when < self._clerk_due:
            self._clerk.notify()
        else:
            return
        self._clerk_due = when

    def _run_clerk(self) -> None:
        self.thread_ids.add(thread_id())  # futures' callbacks run here
        while calls := self._await_deliveries():
            deliver(calls)
            del calls
        self.thread_ids.discard(thread_id())

    def _await_deliveries(self) -> list[ItemCall]:
        """Returns none once the function is closed, and there are none."""
        with self.lock:
            while True:
                calls, self._outbox = self._outbox + self._expire(monotonic()), []
                if calls:
                    return calls
                if not self.is_open:
                    self._clerk_due = None
                    return []
                self._clerk_due = self._queue.next_deadline()
                self._clerk.wait(self._clerk_due - monotonic())
