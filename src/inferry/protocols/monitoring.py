"""`/health`, `/metrics` for Prometheus, and the start of each request's count and trace."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from inferry.core.manager import ModelManager
from inferry.core.model import Control
from inferry.core.records import RequestRecord
from inferry.core.statistics import PROCESS_COUNTS
from inferry.protocols.kserve.metrics import LatencyOptions, TritonMetrics
from inferry.protocols.request_metrics import RequestMetrics
from inferry.transport.asgi import Exchange
from inferry.transport.routing import Route
from inferry.transport.trace_options import TraceOptions

# The readings that Kubernetes' inference gateway wants, and the names under which it looks.
_VLLM_NAMES = {
    "sequences_waiting": "vllm:num_requests_waiting",
    "sequences_running": "vllm:num_requests_running",
    "cache_usage_ratio": "vllm:kv_cache_usage_perc",
}


@dataclass(frozen=True)
class MonitoringOptions:
    triton: LatencyOptions = field(default_factory=LatencyOptions)
    has_vllm_names: bool = False
    traces: TraceOptions | None = None


class Monitoring(Collector):
    def __init__(
        self, models: ModelManager, control: Control | None, options: MonitoringOptions
    ) -> None:
        self._models, self._options = models, options
        self.requests = RequestMetrics()
        self._observe = self.requests.observe
        self._triton = TritonMetrics(models, control, options.triton)
        self._tracer = None
        if options.traces:
            from inferry.transport.tracing import Tracer

            self._tracer = Tracer(options.traces)
        self._metrics = CollectorRegistry()
        self._metrics.register(self)
        ProcessCollector(registry=self._metrics)
        self.routes = [
            Route("GET", "/health", self._answer_health),
            Route("GET", "/metrics", self._answer_metrics),
        ]

    def watch(
        self,
        record: RequestRecord,
        protocol: str,
        method: str,
        path: str,
        headers: Mapping[bytes, bytes],
    ) -> None:
        """Sees that a request which may be for a model is counted when it ends, and traced."""
        record.protocol, record.on_end = protocol, self._observe
        if self._tracer:
            self._tracer.begin(record, method, path, headers)

    def close(self) -> None:
        """Sends the spans that are left. It may block for a moment."""
        if self._tracer:
            self._tracer.close()

    def collect(self) -> Iterator[Metric]:
        self.requests.forget_all_but({(x.name, x.version) for x in self._models.every_version()})
        yield from self.requests.families()
        for name, count in PROCESS_COUNTS.items():
            yield CounterMetricFamily(
                f"inferry_{name}", f"{name.replace('_', ' ').capitalize()}.", count
            )
        if tracer := self._tracer:
            yield CounterMetricFamily("inferry_spans_started", "Spans made.", tracer.num_started)
            yield CounterMetricFamily(
                "inferry_spans_exported", "Spans that the collector took.", tracer.num_exported
            )
        yield from self._readings()
        yield from self._memory()
        yield from self._loading()

    def _readings(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}

        def add(name: str, meaning: str, labels: dict[str, str], value: float) -> None:
            if name not in families:
                kind = "counter" if name.endswith("_total") else "gauge"
                families[name] = Metric(name.removesuffix("_total"), meaning, kind)
            families[name].add_sample(name, labels, value)

        for model in self._models:
            for capability in model.capabilities:
                for name, meaning, value in capability.readings():
                    add(f"inferry_{name}", meaning, {"model": model.name}, value)
                    if self._options.has_vllm_names and name in _VLLM_NAMES:
                        add(_VLLM_NAMES[name], meaning, {"model_name": model.name}, value)
        yield from families.values()

    def _memory(self) -> Iterator[Metric]:
        models, ledger = self._models, self._models.ledger
        yield GaugeMetricFamily("inferry_memory_budget_bytes", "What all may take.", ledger.budget)
        charged = GaugeMetricFamily(
            "inferry_memory_bytes", "What is charged to the budget.", labels=["model", "use"]
        )
        for labels, count in models.charges().items():
            charged.add_metric(labels, count)
        yield charged

    def _loading(self) -> Iterator[Metric]:
        models = self._models
        ready = GaugeMetricFamily(
            "inferry_model_ready", "1 if it takes requests.", labels=["model", "version"]
        )
        for model in models.every_version():
            ready.add_metric([model.name, model.version], model.state.takes_requests)
        yield ready
        for event in ("loads", "load_failures", "evictions"):
            meaning = f"{event.replace('_', ' ').capitalize()}."
            family = CounterMetricFamily(f"inferry_model_{event}", meaning, labels=["model"])
            # From 0, since Prometheus sees no increase in a counter that first appears as 1.
            counts = {model.name: 0 for model in models}
            counts |= {name: count for (own, name), count in models.events.items() if own == event}
            for name, count in counts.items():
                family.add_metric([name], count)
            yield family

    async def _answer_health(self, exchange: Exchange) -> None:
        states = {model.name: model.state for model in self._models}
        ready = all(state.takes_requests for state in states.values())
        await exchange.respond_json({"ready": ready, "models": states}, 200 if ready else 503)

    async def _answer_metrics(self, exchange: Exchange) -> None:
        page = generate_latest(self._metrics) + self._triton.page()
        await exchange.respond(200, page, CONTENT_TYPE_LATEST)
