"""Triton's metrics, written here because prometheus_client would add `_total` to their names."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from inferry.core.inference import TensorModel
from inferry.core.model import Control
from inferry.core.registry import Registry
from inferry.core.statistics import PHASES, CustomMetric, Latency, Sample, Statistics

_Figure = Callable[[Statistics], float]


@dataclass(frozen=True)
class LatencyOptions:
    """Triton's `--metrics-config`."""

    counters: bool = True
    summaries: bool = False
    histograms: bool = False
    quantiles: Sequence[float] = (0.5, 0.9, 0.95, 0.99, 0.999)


def _count(name: str) -> _Figure:
    return lambda figures: figures.requests[name].count


def _microseconds(name: str) -> _Figure:
    return lambda figures: round(figures.requests[name].seconds * 1e6)


_COUNTERS: dict[str, tuple[str, _Figure]] = {
    "inference_request_success": ("Requests answered.", _count("success")),
    "inference_count": ("Rows run.", lambda figures: figures.rows),
    "inference_exec_count": ("Batches run.", lambda figures: figures.executions),
    "cache_num_hits_per_model": ("Requests found in the cache.", _count("cache_hit")),
    "cache_num_misses_per_model": ("Requests not found there.", _count("cache_miss")),
}
_LATENCY_COUNTERS: dict[str, tuple[str, _Figure]] = {
    "inference_request_duration_us": ("Time of the requests answered.", _microseconds("success")),
    **{
        f"inference_{phase}_duration_us": ("Requests' time in this phase.", _microseconds(phase))
        for phase in ("queue", *PHASES)
    },
    "cache_hit_duration_per_model": ("Microseconds to find them.", _microseconds("cache_hit")),
    "cache_miss_duration_per_model": ("Microseconds to miss them.", _microseconds("cache_miss")),
}
_SUMMARIES = {  # each with its name in `Statistics.requests`
    "inference_request": "success",
    **{f"inference_{phase}": phase for phase in ("queue", *PHASES)},
    **{name: name for name in ("cache_hit", "cache_miss")},
}
_GAUGES: dict[str, tuple[str, _Figure]] = {
    "inference_pending_request_count": ("Requests in line.", lambda figures: figures.waiting),
    "model_load_duration_secs": ("Time of the last load.", lambda figures: figures.load_seconds),
}
_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")


class TritonMetrics:
    def __init__(self, models: Registry, control: Control | None, options: LatencyOptions) -> None:
        self._models, self._control, self._options = models, control, options
        Latency.keeps_recent |= options.summaries
        self._ticks = (0, 0)  # the machine's, busy and in all, when they were last read
        self._utilization = 0.0

    def page(self) -> bytes:
        custom = self._control.families() if self._control else []
        families = [*self._model_families(), *self._machine_families(), *custom]
        return "".join(line + "\n" for each in families for line in _lines(each)).encode()

    def _model_families(self) -> Iterator[CustomMetric]:
        models = [m for each in self._models.every_version() if (m := each.offer(TensorModel))]
        series = [(_labels(model), model.statistics) for model in models]
        counters = _COUNTERS | _LATENCY_COUNTERS if self._options.counters else _COUNTERS
        for kind, table in (("counter", counters), ("gauge", _GAUGES)):
            for name, (meaning, read) in table.items():
                samples = [Sample(labels, read(figures)) for labels, figures in series]
                yield CustomMetric(f"nv_{name}", kind, meaning, samples)
        failures = [
            Sample({**labels, "reason": reason}, figures.failures[reason])
            for labels, figures in series
            for reason in _REASONS
        ]
        yield CustomMetric(
            "nv_inference_request_failure", "counter", "Requests that failed.", failures
        )
        if self._options.summaries:
            yield from _summaries(series, self._options.quantiles)
        if self._options.histograms:
            decoupled = (model for model in models if model.is_decoupled)
            yield CustomMetric(
                "nv_inference_first_response_histogram_ms",
                "histogram",
                "Time to the first response of a decoupled model.",
                [x for m in decoupled for x in m.statistics.first_response_ms.samples(_labels(m))],
            )

    def _machine_families(self) -> Iterator[CustomMetric]:
        try:
            ticks = list(map(int, Path("/proc/stat").read_text().split(maxsplit=9)[1:9]))
            lines = map(str.split, Path("/proc/meminfo").read_text().splitlines())
            memory = {words[0]: 1024 * int(words[1]) for words in lines}
            total, free = memory["MemTotal:"], memory["MemAvailable:"]
        except (OSError, KeyError):
            return
        busy, elapsed = sum(ticks) - ticks[3] - ticks[4], sum(ticks)
        if elapsed > self._ticks[1]:
            self._utilization = (busy - self._ticks[0]) / (elapsed - self._ticks[1])
            self._ticks = busy, elapsed
        for name, meaning, value in (
            (
                "utilization",
                "The machine's, from 0 to 1, since the last scrape.",
                self._utilization,
            ),
            ("memory_total_bytes", "The machine's memory.", total),
            ("memory_used_bytes", "The part of it that is in use.", total - free),
        ):
            yield CustomMetric(f"nv_cpu_{name}", "gauge", meaning, [Sample({}, value)])


def _summaries(
    series: list[tuple[dict[str, str], Statistics]], quantiles: Sequence[float]
) -> Iterator[CustomMetric]:
    for name, own in _SUMMARIES.items():
        samples = []
        for labels, figures in series:
            latency = figures.requests[own]
            if own.startswith("cache") and not latency.count:
                continue
            recent = sorted(latency.recent()) or [math.nan]
            for quantile in quantiles:
                seconds = recent[max(0, math.ceil(quantile * len(recent)) - 1)]
                samples.append(Sample({**labels, "quantile": str(quantile)}, seconds * 1e6))
            samples.append(Sample(labels, round(latency.seconds * 1e6), "_sum"))
            samples.append(Sample(labels, latency.count, "_count"))
        yield CustomMetric(f"nv_{name}_summary_us", "summary", "Requests' times.", samples)


def _labels(model: TensorModel) -> dict[str, str]:
    tags = {re.sub(r"[^a-zA-Z0-9]", "_", f"_{k}"): v for k, v in model.statistics.tags.items()}
    return {**tags, "model": model.name, "version": model.version}


def _lines(family: CustomMetric) -> Iterable[str]:
    if family.samples:
        yield f"# HELP {family.name} {_escape(family.meaning)}"
        yield f"# TYPE {family.name} {family.kind}"
    for labels, value, suffix in family.samples:
        texts = {name: _escape(text).replace('"', '\\"') for name, text in labels.items()}
        pairs = ",".join(f'{name}="{text}"' for name, text in sorted(texts.items()))
        yield family.name + suffix + (f"{{{pairs}}} {value}" if pairs else f" {value}")


def _escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n")
