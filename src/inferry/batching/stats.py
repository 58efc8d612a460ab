"""What a batched function has done so far."""

from collections import Counter, deque
from dataclasses import dataclass
from statistics import fmean

_RECENT_WAITS = 4096


@dataclass(frozen=True)
class Stats:
    """Counts are of items, since the function's first call in this process."""

    waiting: int
    running: int
    completed: int
    failed: int
    timed_out: int
    cancelled: int
    rejected: int  # found the queue full
    restarts: int  # worker processes that died or hung
    batch_sizes: dict[int, int]  # how many batches there were of each size, retries included
    # Seconds from a call until its item left for the model, over the last 4,096 items.
    mean_wait: float
    p99_wait: float
    max_wait: float

    @property
    def batches(self) -> int:
        return sum(self.batch_sizes.values())

    @property
    def mean_batch_size(self) -> float:
        return sum(size * count for size, count in self.batch_sizes.items()) / (self.batches or 1)


class Tally:
    def __init__(self) -> None:
        names = ("completed", "failed", "timed_out", "cancelled", "rejected", "restarts")
        self.counts = dict.fromkeys(names, 0)
        self.batch_sizes: Counter[int] = Counter()
        self.waits: deque[float] = deque(maxlen=_RECENT_WAITS)

    def read(self, waiting: int, running: int) -> Stats:
        waits = sorted(self.waits) or [0.0]
        return Stats(
            waiting=waiting,
            running=running,
            **self.counts,
            batch_sizes=dict(sorted(self.batch_sizes.items())),
            mean_wait=fmean(waits),
            p99_wait=waits[len(waits) * 99 // 100],
            max_wait=waits[-1],
        )
