"""One call with many items."""

from typing import Any

from inferry.batching.calls import ItemCall, deliver
from inferry.batching.dispatcher import BatchDispatcher
from inferry.core.errors import InferryError


class Many:
    """Feeds its parts to the queue a window at a time, so that other callers get their turns.

    Answers the whole with all the results, in order, or else with the first error. The queue's
    lock guards its state. The window is a number of parts, and their total cost.
    """

    def __init__(
        self, dispatcher: BatchDispatcher, whole: ItemCall, window: int, window_cost: float
    ) -> None:
        self._dispatcher, self.whole, self._window = dispatcher, whole, window
        self._parts: list[ItemCall] = []
        self._num_fed = self._num_answered = 0
        self._spare_cost = window_cost
        self._is_over = False

    def new_part(self) -> ItemCall:
        self._parts.append(part := _Part(self))
        return part

    def start(self) -> None:
        with self._dispatcher.lock:
            self._feed()
            is_empty = not self._parts and self._end([])
        if is_empty:
            deliver([self.whole])

    def cancel(self) -> bool:
        """Drops what is left. Returns whether the call was still unanswered."""
        with self._dispatcher.lock:
            self._dispatcher.cancel(self._parts[: self._num_fed])
            return self._end(None)

    def record(self, part: ItemCall) -> None:
        with self._dispatcher.lock:
            if self._is_over:
                return
            if not self._num_answered:
                self.whole.arrived, self.whole.departure = part.arrived, part.departure
            self._num_answered += 1
            self._spare_cost += part.cost
            if part.error is None:
                try:
                    self._feed()
                except InferryError as error:
                    part.fail(error)
            if part.error is not None:
                self.cancel()
                self.whole.fail(part.error, part.traceback)
            elif self._num_answered == len(self._parts):
                self._end([each.value for each in self._parts])
            else:
                return
        deliver([self.whole])

    def _feed(self) -> None:
        in_flight = self._num_fed - self._num_answered
        if in_flight <= self._window // 2:
            # A full queue is an error only when no answer is to come, and bring another try.
            count = max(min(self._window - in_flight, self._dispatcher.room()), not in_flight)
            end = min(self._num_fed + count, len(self._parts))
            while self._num_fed < end and (
                self._spare_cost >= 0 or self._num_fed == self._num_answered
            ):
                self._dispatcher.put(part := self._parts[self._num_fed])
                self._num_fed += 1
                self._spare_cost -= part.cost

    def _end(self, results: list[Any] | None) -> bool:
        if self._is_over:
            return False
        self._is_over, self.whole.value = True, results
        self._parts = []  # they point back here, and would wait for the cycle collector
        return True


class _Part(ItemCall):
    def __init__(self, many: Many) -> None:
        self._many = many

    def is_abandoned(self) -> bool:
        return self._many.whole.is_abandoned()

    def wake(self) -> None:
        self._many.record(self)
