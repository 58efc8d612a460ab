"""One call with many items."""

from typing import Any

from inferry.batching.dispatcher import Batch, Dispatcher
from inferry.batching.replies import Reply, deliver
from inferry.batching.threads import new_reentrant_lock
from inferry.core.errors import InferryError, QueueFullError


class Many:
    """Feeds tickets to the queue a window at a time, so that other callers get their turns.

    Answers with all the results, in order, or else with the first error.
    """

    def __init__(self, dispatcher: Dispatcher, tickets: Batch, window: int, reply: Reply) -> None:
        self._dispatcher, self._tickets = dispatcher, tickets
        self._window, self._reply = window, reply
        self._lock = new_reentrant_lock()
        self._results: list[Any] = [None] * len(tickets)
        self._num_fed = self._num_answered = 0
        self._is_over = False

    def start(self) -> None:
        if not self._tickets:
            self._reply.value = []
            deliver([self._reply])
        with self._lock:
            self._feed()

    def cancel(self) -> bool:
        """Drops what is left. Returns whether the call was still unanswered."""
        with self._lock:
            if self._is_over:
                return False
            self._is_over = True
            self._dispatcher.cancel(self._tickets[: self._num_fed])
        return True

    def _feed(self) -> None:
        in_flight = self._num_fed - self._num_answered
        if in_flight > self._window // 2:
            return
        tickets = self._tickets[self._num_fed : self._num_answered + self._window]
        for index, ticket in enumerate(tickets, self._num_fed):
            ticket.reply = _Part(self, index)
        try:
            self._num_fed += self._dispatcher.put(tickets) if tickets else 0
        except QueueFullError:
            if not in_flight:  # or else the next answer brings another try
                raise

    def _record(self, index: int, part: Reply) -> None:
        with self._lock:
            if self._is_over:
                return
            self._results[index] = part.value
            self._num_answered += 1
            try:
                if part.error is None:
                    self._feed()
            except InferryError as error:
                part.fail(error)
            if part.error is not None:
                self.cancel()
                self._reply.fail(part.error, part.traceback)
            elif self._num_answered == len(self._results):
                self._is_over, self._reply.value = True, self._results
            else:
                return
        deliver([self._reply])


class _Part(Reply):
    def __init__(self, whole: Many, index: int) -> None:
        self._whole, self._index = whole, index

    def is_abandoned(self) -> bool:
        return self._whole._reply.is_abandoned()

    def wake(self) -> None:
        self._whole._record(self._index, self)
