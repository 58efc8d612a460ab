"""`/health`, and `/metrics` for Prometheus."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from inferry.core.manager import ModelManager
from inferry.core.model import Control
from inferry.core.statistics import PROCESS_COUNTS, Duration
from inferry.protocols.kserve.metrics import TritonMetrics
from inferry.transport.asgi import Exchange
from inferry.transport.routing import Route

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0)


class _Timings:
    """A histogram without prometheus_client's locks, which cost a tenth of a small request."""

    def __init__(self, name: str, meaning: str, label: str) -> None:
        self._name, self._meaning, self._label = f"inferry_{name}_seconds", meaning, label
        self._counts: defaultdict[str, list[int]] = defaultdict(lambda: [0] * (len(_SECONDS) + 1))
        self._sums: defaultdict[str, float] = defaultdict(float)

    def observe(self, label: str, seconds: float) -> None:
        self._counts[label][bisect.bisect_left(_SECONDS, seconds)] += 1
        self._sums[label] += seconds

    def total(self, labels: Iterable[str]) -> Duration:
        known = self._counts.keys() & labels
        return Duration(sum(sum(self._counts[k]) for k in known), sum(self._sums[k] for k in known))

    def family(self) -> Metric:
        family = HistogramMetricFamily(self._name, self._meaning, labels=[self._label])
        for label, counts in self._counts.items():
            buckets = zip([*map(str, _SECONDS), "+Inf"], accumulate(counts), strict=True)
            family.add_metric([label], list(buckets), self._sums[label])
        return family


class Monitoring(Collector):
    def __init__(self, models: ModelManager, control: Control | None) -> None:
        self._models = models
        self._triton = TritonMetrics(models, control)
        self._metrics = CollectorRegistry()
        self._metrics.register(self)
        ProcessCollector(registry=self._metrics)
        self._requests: Counter[tuple[str, int]] = Counter()
        self._durations = _Timings("http_request", "Time to the end of a response.", "route")
        self._first_tokens = _Timings("first_token", "Time to a stream's first text.", "model")
        self.note_first_token = self._first_tokens.observe
        self.time_spent_on = self._durations.total
        self.routes = [
            Route("GET", "/health", self._answer_health),
            Route("GET", "/metrics", self._answer_metrics),
        ]

    def note_request(self, route: str, status: int, seconds: float) -> None:
        self._requests[route, status] += 1
        self._durations.observe(route, seconds)

    def collect(self) -> Iterator[Metric]:
        labels = ["route", "status"]
        requests = CounterMetricFamily("inferry_http_requests", "Requests ended.", labels=labels)
        for (route, status), count in self._requests.items():
            requests.add_metric([route, str(status)], count)
        yield from (requests, self._durations.family(), self._first_tokens.family())
        for name, count in PROCESS_COUNTS.items():
            yield CounterMetricFamily(
                f"inferry_{name}", f"{name.replace('_', ' ').capitalize()}.", count
            )
        families: dict[str, Metric] = {}
        for model in self._models:
            for capability in model.capabilities:
                for short_name, meaning, value in capability.readings():
                    name = f"inferry_{short_name}"
                    if name not in families:
                        kind = "counter" if name.endswith("_total") else "gauge"
                        families[name] = Metric(name.removesuffix("_total"), meaning, kind)
                    families[name].add_sample(name, {"model": model.name}, value)
        yield from families.values()
        yield from self._memory()

    def _memory(self) -> Iterator[Metric]:
        models, ledger = self._models, self._models.ledger
        yield GaugeMetricFamily("inferry_memory_budget_bytes", "What all may take.", ledger.budget)
        charged = GaugeMetricFamily(
            "inferry_memory_bytes", "What is charged to the budget.", labels=["model", "use"]
        )
        for labels, count in models.charges().items():
            charged.add_metric(labels, count)
        yield charged
        for event in ("loads", "evictions"):
            family = CounterMetricFamily(
                f"inferry_model_{event}", f"{event.capitalize()}.", labels=["model"]
            )
            for (own, name), count in models.events.items():
                if own == event:
                    family.add_metric([name], count)
            yield family

    async def _answer_health(self, exchange: Exchange) -> None:
        states = {model.name: model.state for model in self._models}
        ready = all(state.takes_requests for state in states.values())
        await exchange.respond_json({"ready": ready, "models": states}, 200 if ready else 503)

    async def _answer_metrics(self, exchange: Exchange) -> None:
        page = generate_latest(self._metrics) + self._triton.page()
        await exchange.respond(200, page, CONTENT_TYPE_LATEST)
