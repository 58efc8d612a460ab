"""A batched function, as a server sees it."""

from typing import Any

from inferry.batching.decorator import Batched, batcher_of
from inferry.core.model import Capability, Reading, State


class ItemBatching(Capability):
    action = "answer single items"

    def __init__(self, function: Batched[Any, Any]) -> None:
        self.function = function

    @property
    def state(self) -> State:
        return batcher_of(self.function).workers().state  # asking starts the load

    def describe(self) -> dict[str, str | int]:
        options = batcher_of(self.function).options
        return {"max_batch_size": options.max_batch_size, "workers": options.workers}

    def readings(self) -> list[Reading]:
        stats = self.function.stats()
        return [
            Reading("items_waiting", "Items in line.", stats.waiting),
            Reading("items_running", "Items with the model.", stats.running),
            Reading("items_completed_total", "Items answered.", stats.completed),
            Reading("items_failed_total", "Items that met an error.", stats.failed),
            Reading("items_timed_out_total", "Items that ran out of time.", stats.timed_out),
            Reading("items_cancelled_total", "Items whose caller left.", stats.cancelled),
            Reading("items_rejected_total", "Calls that found the queue full.", stats.rejected),
            Reading("batches_total", "Calls of the model.", stats.batches),
            Reading("worker_restarts_total", "Workers that died or hung.", stats.restarts),
            Reading("item_wait_p99_seconds", "Time in line, of recent items.", stats.p99_wait),
        ]

    def close(self) -> None:
        batcher_of(self.function).close(patience=0)
