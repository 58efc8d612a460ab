"""What a tensor model has done, counted as Triton counts it, and other figures for Prometheus."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from time import monotonic
from typing import ClassVar, NamedTuple

from inferry.core import limits

# Of a batch: from the queue to the model, in the model, and from the model to the requests.
PHASES = ("compute_input", "compute_infer", "compute_output")
_FIRST_RESPONSE_MS = (100, 500, 2000, 5000)


@dataclass(slots=True)
class Duration:
    count: int = 0
    seconds: float = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        self.count += count
        self.seconds += seconds


class Latency(Duration):
    """If Triton's summaries are wanted, it also keeps the latest times, for their quantiles."""

    keeps_recent: ClassVar[bool] = False  # in the whole process

    def __init__(self) -> None:
        super().__init__()
        self._recent = deque[tuple[float, float]](maxlen=limits.SUMMARY_REQUESTS)  # when, how long

    def add(self, seconds: float, count: int = 1) -> None:
        """`count` requests took that long between them, in equal parts."""
        self.count += count
        self.seconds += seconds
        if self.keeps_recent:
            self._recent += [(monotonic(), seconds / count)] * count

    def add_each(self, times: list[float]) -> None:
        self.count += len(times)
        self.seconds += sum(times)
        if self.keeps_recent:
            now = monotonic()
            self._recent += [(now, seconds) for seconds in times]

    def recent(self) -> list[float]:
        since = monotonic() - limits.SUMMARY_SECONDS
        return [seconds for when, seconds in self._recent if when >= since]


class Histogram:
    """Without prometheus_client's locks, which cost a tenth of a small request."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts = bounds, [0] * (len(bounds) + 1)
        self.total = 0.0

    @property
    def count(self) -> int:
        return sum(self._counts)

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.total += value

    def buckets(self) -> list[tuple[str, float]]:
        """Each bound, with the count of the values up to it."""
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True))

    def samples(self, labels: Mapping[str, str]) -> "list[Sample]":
        buckets = [Sample({**labels, "le": le}, count, "_bucket") for le, count in self.buckets()]
        return [*buckets, Sample(labels, self.total, "_sum"), Sample(labels, self.count, "_count")]


def _durations() -> defaultdict[str, Duration]:
    return defaultdict(Duration)


@dataclass
class Statistics:
    """`requests` holds success, fail, queue, cache_hit, cache_miss and the `PHASES`."""

    requests: defaultdict[str, Latency] = field(default_factory=lambda: defaultdict(Latency))
    batches: defaultdict[int, defaultdict[str, Duration]] = field(  # by their rows
        default_factory=lambda: defaultdict(_durations)
    )
    failures: Counter[str] = field(default_factory=Counter)  # by reason
    first_response_ms: Histogram = field(default_factory=lambda: Histogram(_FIRST_RESPONSE_MS))
    rows: int = 0
    executions: int = 0
    waiting: int = 0
    last_request: float = 0.0  # since the epoch
    load_seconds: float = 0.0
    tags: Mapping[str, str] = field(default_factory=dict)

    def note_batch(self, requests: int, rows: int, phases: tuple[float, float, float]) -> None:
        self.rows += rows
        self.executions += 1
        for phase, seconds in zip(PHASES, phases, strict=True):
            self.requests[phase].add(seconds * requests, requests)
            self.batches[rows][phase].add(seconds)


class Sample(NamedTuple):
    labels: Mapping[str, str]
    value: float
    suffix: str = ""


class CustomMetric(NamedTuple):
    """A metric, to be published under exactly this name."""

    name: str
    kind: str
    meaning: str
    samples: list[Sample]


# Of the whole process. Each is on the metrics page as `inferry_NAME_total`.
PROCESS_COUNTS = {"connections_refused": 0, "log_lines_dropped": 0}
