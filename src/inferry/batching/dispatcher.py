"""The queue between threads. Callers put, workers take and answer, and a timer keeps deadlines.

Whoever removes a ticket from the queue, under the lock, owns its one answer.
"""

import math
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import Any

from inferry.batching.options import Options
from inferry.batching.queue import BatchQueue, Ticket
from inferry.batching.replies import Reply, deliver
from inferry.batching.stats import Stats, Tally
from inferry.batching.threads import Condition, new_reentrant_lock, start_thread
from inferry.core.errors import DeadlineError, QueueFullError, UnavailableError

Batch = list[Ticket[Reply]]

_ANSWERED = Reply()  # stands in once a ticket is answered, so that it keeps nothing alive


class Dispatcher:
    def __init__(self, name: str, options: Options) -> None:
        self.name, self._max_queue = name, options.max_queue
        max_cost = math.inf if options.max_batch_cost is None else options.max_batch_cost
        self._queue = BatchQueue[Reply](options.max_batch_size, max_cost, options.max_delay)
        self.tally = Tally()
        self.is_open = True
        self.refusal: Exception | None = None  # what every call gets, while there is one
        self.lock = new_reentrant_lock()
        self._work, self._timer = Condition(self.lock), Condition(self.lock)
        self._timer_due: float | None = None  # None while there is no timer thread

    def check_accepting(self) -> None:
        if self.refusal:  # a new error for each caller, to carry that caller's traceback
            raise type(self.refusal)(*self.refusal.args) from self.refusal.__cause__

    def put(self, tickets: Sequence[Ticket[Reply]]) -> int:
        """Queues as many as there is room for, and at least one. They share a deadline."""
        with self.lock:
            self.check_accepting()
            room = self._max_queue - len(self._queue.waiting)
            if room <= 0:
                raise QueueFullError(
                    f"The queue of {self.name} is full, at {self._max_queue} items (max_queue)."
                )
            now = monotonic()
            for ticket in tickets[:room]:
                self._queue.put(ticket, now)
            if (deadline := tickets[0].deadline) < math.inf:
                self._set_timer(deadline)
            self._work.notify()
        return min(room, len(tickets))

    def cancel(self, tickets: Iterable[Ticket[Reply]], *, even_taken: bool = True) -> bool:
        """Drops tickets without an answer. Returns whether there were any to drop."""
        with self.lock:
            chosen = [each for each in tickets if even_taken or each in self._queue.waiting]
            return bool(self._claim(chosen, "cancelled"))

    def take(self, patience: float) -> tuple[Batch, list[Any]]:
        """The next batch and its items. They are empty if none has come after one wait."""
        with self.lock:
            expired, batch = self._next()
            if not (batch or expired) and self.is_open:
                self._work.wait(min(patience, self._queue.next_departure() - monotonic()))
                expired, batch = self._next()
            items = [ticket.item for ticket in batch]
        self._deliver_expired(expired)
        return batch, items

    def complete(self, batch: Batch, results: list[Any]) -> None:
        with self.lock:
            for ticket, result in zip(batch, results, strict=True):
                if ticket.reply is not _ANSWERED:
                    ticket.reply.value = result
            replies = self._claim(batch, "completed")
        deliver(replies)

    def fail(self, batch: Iterable[Ticket[Reply]], error: BaseException) -> None:
        with self.lock:
            replies = self._claim(batch, "failed")
        for reply in replies:
            reply.fail(error, error.__traceback__)
        deliver(replies)

    def retry(self, batches: list[Batch]) -> None:
        with self.lock:
            self._queue.retry(batches)
            self._work.notify()

    def refuse(self, error: Exception) -> Batch:
        """Turns calls away until `refusal` is cleared. Returns the tickets held, to be failed."""
        with self.lock:
            self.refusal = error
            return [*self._queue.taken, *self._queue.waiting]

    def close(self) -> None:
        error = UnavailableError(f"{self.name} has been closed.")
        with self.lock:
            self.is_open = False
            held = self.refuse(error)
            self._work.notify_all()
            self._timer.notify()
        self.fail(held, error)

    def count(self, name: str) -> None:
        with self.lock:
            self.tally.counts[name] += 1

    def stats(self) -> Stats:
        with self.lock:
            return self.tally.read(len(self._queue.waiting), len(self._queue.taken))

    def _claim(self, tickets: Iterable[Ticket[Reply]], outcome: str) -> list[Reply]:
        replies = []
        for ticket in tickets:
            if self._queue.remove(ticket):
                replies.append(ticket.reply)
                ticket.item, ticket.reply = None, _ANSWERED
        self.tally.counts[outcome] += len(replies)
        return replies

    def _next(self) -> tuple[list[Reply], Batch]:
        now = monotonic()
        if expired := self._claim(self._queue.overdue(now), "timed_out"):
            return expired, []  # telling them may cancel others, who then must not run
        while batch := self._queue.take(now):
            if self._claim([each for each in batch if each.reply.is_abandoned()], "cancelled"):
                batch = [each for each in batch if each.reply is not _ANSWERED]
            if batch:
                self.tally.batch_sizes[len(batch)] += 1
                self.tally.waits.extend([now - ticket.arrived for ticket in batch])
                self._work.notify()  # there may be more
                break
        return [], batch

    def _deliver_expired(self, replies: list[Reply]) -> None:
        for reply in replies:
            reply.fail(DeadlineError(f"{self.name} gave no answer within the timeout."))
        deliver(replies)

    def _set_timer(self, deadline: float) -> None:
        if self._timer_due is None:
            start_thread(f"inferry-timer-{self.name}", self._keep_time)
        elif deadline < self._timer_due:
            self._timer.notify()
        else:
            return
        self._timer_due = deadline

    def _keep_time(self) -> None:
        while self.is_open:
            with self.lock:
                self._timer_due = self._queue.next_deadline()
                if self.is_open:
                    self._timer.wait(self._timer_due - monotonic())
                expired = self._claim(self._queue.overdue(monotonic()), "timed_out")
            self._deliver_expired(expired)
            del expired
