"""What a tensor model has done, counted as Triton counts it, and other figures for Prometheus."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

# Of a batch: from the queue to the model, in the model, and from the model to the requests.
PHASES = ("compute_input", "compute_infer", "compute_output")


@dataclass(slots=True)
class Duration:
    count: int = 0
    seconds: float = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        self.count += count
        self.seconds += seconds


def _durations() -> defaultdict[str, Duration]:
    return defaultdict(Duration)


@dataclass
class Statistics:
    """`requests` holds success, fail, queue, cache_hit, cache_miss and the `PHASES`."""

    requests: defaultdict[str, Duration] = field(default_factory=_durations)
    batches: defaultdict[int, defaultdict[str, Duration]] = field(  # by their rows
        default_factory=lambda: defaultdict(_durations)
    )
    failures: Counter[str] = field(default_factory=Counter)  # by reason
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
