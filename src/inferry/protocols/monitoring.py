"""`/health`, and `/metrics` for Prometheus."""

from collections.abc import Iterator

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.registry import Collector

from inferry.core.model import Registry, State
from inferry.protocols.http import Exchange, Route

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Monitoring(Collector):
    def __init__(self, models: Registry) -> None:
        self._models = models
        self._metrics = CollectorRegistry()
        self._metrics.register(self)
        ProcessCollector(registry=self._metrics)
        self._requests = Counter(
            "inferry_http_requests", "Requests ended.", ["route", "status"], registry=self._metrics
        )
        self._durations = self._histogram("http_request", "Time to the end of a response.", "route")
        self._first_tokens = self._histogram(
            "first_token", "Time to a stream's first text.", "model"
        )
        self.routes = [
            Route("GET", "/health", self._answer_health),
            Route("GET", "/metrics", self._answer_metrics),
        ]

    def note_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._durations.labels(route).observe(seconds)

    def note_first_token(self, model: str, seconds: float) -> None:
        self._first_tokens.labels(model).observe(seconds)

    def collect(self) -> Iterator[Metric]:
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

    def _histogram(self, name: str, meaning: str, label: str) -> Histogram:
        return Histogram(
            f"inferry_{name}_seconds", meaning, [label], registry=self._metrics, buckets=_SECONDS
        )

    async def _answer_health(self, exchange: Exchange) -> None:
        states = {model.name: model.state for model in self._models}
        ready = all(state is State.READY for state in states.values())
        await exchange.respond_json({"ready": ready, "models": states}, 200 if ready else 503)

    async def _answer_metrics(self, exchange: Exchange) -> None:
        await exchange.respond(200, generate_latest(self._metrics), CONTENT_TYPE_LATEST)
