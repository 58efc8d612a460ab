"""The flags for metrics and traces, with Triton's `--metrics-config` and `--trace-config`."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import click

from inferry.cli.flags import flag
from inferry.cli.triton_flags import read_switch
from inferry.core.errors import missing_extra, quote
from inferry.transport.trace_options import TraceOptions

if TYPE_CHECKING:
    from inferry.protocols.kserve.metrics import LatencyOptions
    from inferry.protocols.monitoring import MonitoringOptions

_monitoring = partial(flag, heading="Metrics and traces")

_LATENCY_SWITCHES = {
    "counter_latencies": "counters",
    "summary_latencies": "summaries",
    "histogram_latencies": "histograms",
}
# Each with its field in `TraceOptions`, and its least value.
_TRACE_NUMBERS = {
    "rate": ("rate", 0),
    "count": ("count", -1),
    "opentelemetry,bsp_max_queue_size": ("queue_size", 1),
    "opentelemetry,bsp_schedule_delay": ("delay_ms", 1),
    "opentelemetry,bsp_max_export_batch_size": ("batch_size", 1),
}
_TRITONS_RATE = 1000
_SDK_QUEUE_SIZE, _SDK_BATCH_SIZE = 2048, 512
_QUANTILE = re.compile(r"(0?\.\d{1,9}|[01](?:\.0*)?)(?::[\d.e-]+)?")  # and its allowed error
_URL = re.compile(r"(https?://)?([^/\s]+)(/\S*)?")


@dataclass(frozen=True)
class MonitoringFlags:
    otlp_traces_endpoint: Annotated[
        str | None,
        _monitoring(
            "--otlp-traces-endpoint", "Trace requests, to this OTLP/HTTP collector.", metavar="URL"
        ),
    ]
    trace_content: Annotated[
        bool, _monitoring("--trace-content", "Put prompts and answers in traces.", is_flag=True)
    ]
    trace_config: Annotated[
        tuple[str, ...],
        _monitoring("--trace-config", "Triton's, such as rate=100. Repeatable.", multiple=True),
    ]
    metrics_config: Annotated[
        tuple[str, ...],
        _monitoring("--metrics-config", "Triton's, such as summary_latencies=true.", multiple=True),
    ]
    vllm_metrics: Annotated[
        bool,
        _monitoring("--vllm-metrics", "Add vLLM's gauges, for an inference gateway.", is_flag=True),
    ]

    def monitoring(self, ignored: list[str]) -> "MonitoringOptions":
        """Adds the settings that have no effect to `ignored`."""
        from inferry.protocols.monitoring import MonitoringOptions

        latencies = _read_latencies(self.metrics_config, ignored)
        return MonitoringOptions(latencies, self.vllm_metrics, self._traces(ignored))

    def _traces(self, ignored: list[str]) -> TraceOptions | None:
        fields = _read_trace_config(self.trace_config, ignored)
        mode, level = fields.pop("mode", None), fields.pop("level", None)
        if self.otlp_traces_endpoint:
            fields["url"] = _read_url("--otlp-traces-endpoint", self.otlp_traces_endpoint)
        elif mode == "opentelemetry":
            fields.setdefault("rate", _TRITONS_RATE)
        else:
            if self.trace_content:
                raise click.UsageError("--trace-content needs --otlp-traces-endpoint.")
            if self.trace_config:
                ignored.append("Without mode=opentelemetry, --trace-config")
            return None
        if level == "off":
            return None
        if not _has_extra():
            if self.otlp_traces_endpoint:
                raise missing_extra("--otlp-traces-endpoint", "tracing")
            # Triton's command lines must go on starting a plain install.
            error = missing_extra("Nothing is traced: --trace-config", "tracing")
            logging.getLogger("inferry").warning("%s", error)
            return None
        return TraceOptions(**fields, takes_content=self.trace_content)


def _has_extra() -> bool:
    try:
        return bool(find_spec("opentelemetry.exporter.otlp.proto.http"))
    except ModuleNotFoundError:
        return False


def _read_latencies(settings: Sequence[str], ignored: list[str]) -> "LatencyOptions":
    from inferry.protocols.kserve.metrics import LatencyOptions

    fields: dict[str, Any] = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        if name in _LATENCY_SWITCHES:
            fields[_LATENCY_SWITCHES[name]] = read_switch(value, f"--metrics-config {name}")
        elif name == "summary_quantiles":
            found = [_QUANTILE.fullmatch(each.strip()) for each in value.strip("\"'").split(",")]
            if not all(found):
                _refuse(f"--metrics-config {name}", value, "pairs such as 0.5:0.05,0.99:0.001")
            fields["quantiles"] = sorted({float(each[1]) for each in found if each})
        else:
            ignored.append(f"--metrics-config={name}")
    return LatencyOptions(**fields)


def _read_trace_config(settings: Sequence[str], ignored: list[str]) -> dict[str, Any]:
    """The fields of `TraceOptions`, and `mode` and `level`."""
    fields: dict[str, Any] = {"resource": {}}
    for setting in settings:
        name, _, value = setting.partition("=")
        where = f"--trace-config {name}"
        if name in _TRACE_NUMBERS:
            field, least = _TRACE_NUMBERS[name]
            if not re.fullmatch(r"-?[0-9]{1,9}", value) or int(value) < least:
                _refuse(where, value, f"a whole number from {least} up")
            fields[field] = int(value)
        elif name == "opentelemetry,url":
            fields["url"] = _read_url(where, value)
        elif name == "opentelemetry,resource":
            key, equals, text = value.partition("=")
            if not (key and equals):
                _refuse(where, value, "KEY=VALUE")
            fields["resource"][key] = text
        elif setting.lower() in ("mode=opentelemetry", "level=off", "level=timestamps"):
            fields[name.lower()] = value.lower()
        else:
            ignored.append(f"--trace-config={setting if name in ('mode', 'level') else name}")
    if sizes := [fields[name] for name in ("queue_size", "batch_size") if name in fields]:
        # The SDK refuses a batch that is larger than the queue.
        fields.setdefault("queue_size", max(_SDK_QUEUE_SIZE, *sizes))
        fields["batch_size"] = min(fields.get("batch_size", _SDK_BATCH_SIZE), fields["queue_size"])
    return fields


def _read_url(where: str, text: str) -> str:
    """`host:4318` will do."""
    found = _URL.fullmatch(text)
    if not found or found[2].endswith(":"):
        _refuse(where, text, "the collector's address for OTLP over HTTP, such as http://host:4318")
    path = found[3] if found[3] not in (None, "/") else "/v1/traces"
    return f"{found[1] or 'http://'}{found[2]}{path}"


def _refuse(where: str, value: str, wanted: str) -> NoReturn:
    raise click.BadParameter(f"Write {wanted}, not {quote(value)}.", param_hint=where)
