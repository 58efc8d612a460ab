"""Counts and histograms of the requests that have ended: by their routes, and by their models."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from time import monotonic

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

from inferry.core import limits
from inferry.core.records import RequestRecord
from inferry.core.statistics import Duration, Histogram

_SECONDS = (
    *(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0),
)
_MODEL_LABELS = ["model", "version", "protocol"]
_Labels = tuple[str, ...]


class RouteSeries:
    def __init__(self) -> None:
        self.statuses = defaultdict[int, int](int)
        self.durations = Histogram(_SECONDS)

    def note(self, status: int, seconds: float) -> None:
        self.statuses[status] += 1
        self.durations.observe(seconds)


class _ModelSeries:
    def __init__(self) -> None:
        self.failures = Counter[int]()  # by status. The others are counted in `durations`
        self.durations, self.waits, self.token_times = (Histogram(_SECONDS) for _ in range(3))
        self.retired_at: float | None = None


class RequestMetrics:
    def __init__(self) -> None:
        self.routes = defaultdict[str, RouteSeries](RouteSeries)  # by their labels
        self._models = defaultdict[tuple[str, str, str], _ModelSeries](_ModelSeries)
        self._first_tokens = defaultdict[_Labels, Histogram](lambda: Histogram(_SECONDS))

    def observe(self, record: RequestRecord, seconds: float) -> None:
        """Only answers have a latency, since quick refusals would hide slow ones."""
        series = self._models[record.model, record.version, record.protocol]
        if record.status != 200:
            series.failures[record.status] += 1
        elif record.model:
            series.durations.observe(seconds)
        if record.queue_seconds is not None:
            series.waits.observe(record.queue_seconds)
        if record.token_seconds is not None:
            series.token_times.observe(record.token_seconds)
        if record.first_token_seconds is not None:
            self._first_tokens[record.model,].observe(record.first_token_seconds)

    def time_spent_on(self, routes: Iterable[str]) -> Duration:
        known = [self.routes[label].durations for label in self.routes.keys() & routes]
        return Duration(sum(each.count for each in known), sum(each.total for each in known))

    def forget_all_but(self, served: Collection[tuple[str, str]]) -> None:
        """Or a repository that gets a version every hour would have ever more series."""
        now = monotonic()
        for (model, version, protocol), series in list(self._models.items()):
            is_served = not version or (model, version) in served
            series.retired_at = None if is_served else series.retired_at or now
            if now - (series.retired_at or now) > limits.RETIRED_SERIES_SECONDS:
                del self._models[model, version, protocol]

    def families(self) -> Iterator[Metric]:
        routes: dict[_Labels, RouteSeries] = {(k,): v for k, v in self.routes.items()}
        yield _by_status(
            "http_requests",
            "Requests ended.",
            ["route"],
            {labels: each.statuses for labels, each in routes.items()},
        )
        yield _histograms(
            "http_request",
            "Time to the end of a response.",
            ["route"],
            ((labels, each.durations) for labels, each in routes.items()),
        )
        models = self._models.items()
        yield _by_status(
            "requests",
            "Requests to models, by HTTP's status whatever their protocol.",
            _MODEL_LABELS,
            {labels: {200: each.durations.count, **each.failures} for labels, each in models},
        )
        for name, meaning, field in (
            ("request", "Time to the end of an answer.", "durations"),
            ("queue", "Time until the model took the request up.", "waits"),
            ("time_per_output_token", "An answer's mean, after its first token.", "token_times"),
        ):
            series = ((labels, getattr(each, field)) for labels, each in models)
            yield _histograms(name, meaning, _MODEL_LABELS, series)
        yield _histograms(
            "first_token", "Time to a stream's first token.", ["model"], self._first_tokens.items()
        )


def _by_status(
    name: str, meaning: str, labels: list[str], series: Mapping[_Labels, Mapping[int, int]]
) -> Metric:
    family = CounterMetricFamily(f"inferry_{name}", meaning, labels=[*labels, "status"])
    for values, counts in series.items():
        for status, count in counts.items():
            family.add_metric([*values, str(status)], count)
    return family


def _histograms(
    name: str, meaning: str, labels: list[str], series: Iterable[tuple[_Labels, Histogram]]
) -> Metric:
    family = HistogramMetricFamily(f"inferry_{name}_seconds", meaning, labels=labels)
    for values, histogram in series:
        if histogram.count:
            family.add_metric(values, histogram.buckets(), histogram.total)
    return family
