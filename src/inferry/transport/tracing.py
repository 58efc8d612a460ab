"""Requests as OpenTelemetry's traces, sent over OTLP. It is imported only if they are wanted."""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from importlib.metadata import version

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from inferry.core.records import Attributes, RequestRecord
from inferry.transport.trace_options import TraceOptions

_PARTING_SECONDS = 2  # for the last spans, at the end
_CONTEXT_HEADERS = (b"traceparent", b"tracestate")
_PATH_CHARACTERS = 256


class _CountingExporter(OTLPSpanExporter):
    num_exported = 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = super().export(spans)
        if result is SpanExportResult.SUCCESS:
            self.num_exported += len(spans)
        return result


class Tracer:
    """Spans wait in a bounded queue for the SDK's thread. When it is full, the oldest are lost.

    Its provider is its own, so an application's or Ray's is left alone.
    """

    def __init__(self, options: TraceOptions) -> None:
        # Or the SDK would warn of each span that it drops, on the event loop. They are counted.
        logging.getLogger("opentelemetry").setLevel(logging.ERROR)
        self.options, self.num_started = options, 0
        self._num_requests = self._num_chosen = 0
        self._exporter = _CountingExporter(options.url)
        named = {SERVICE_NAME: "inferry", **OTELResourceDetector().detect().attributes}
        resource = Resource.create({**named, **options.resource})
        self._provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)
        self._provider.add_span_processor(
            BatchSpanProcessor(
                self._exporter, options.queue_size, options.delay_ms, options.batch_size
            )
        )
        self._tracer = self._provider.get_tracer("inferry", version("inferry"))
        self._propagator = TraceContextTextMapPropagator()

    @property
    def num_exported(self) -> int:
        return self._exporter.num_exported

    def begin(
        self, record: RequestRecord, method: str, path: str, headers: Mapping[bytes, bytes]
    ) -> None:
        """Gives the record a span, if its caller's trace is sampled or its own turn has come."""
        context = Context()
        if b"traceparent" in headers:
            carrier = {k.decode(): headers.get(k, b"").decode("latin-1") for k in _CONTEXT_HEADERS}
            context = self._propagator.extract(carrier, context)
        parent = trace.get_current_span(context).get_span_context()
        if not (parent.trace_flags.sampled if parent.is_valid else self._takes_turn()):
            return
        path = path[:_PATH_CHARACTERS]
        if method == "gRPC":
            attributes = {"rpc.system": "grpc", "rpc.method": path.lstrip("/")}
        else:
            attributes = {"http.request.method": method, "url.path": path}
        clock = _Clock()
        span = self.start(method, context, clock(record.began), attributes, trace.SpanKind.SERVER)
        record.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        record.span = _RequestSpan(self, span, clock, is_root=True)

    def start(
        self,
        name: str,
        context: Context,
        began_ns: int,
        attributes: Attributes | None = None,
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
    ) -> trace.Span:
        self.num_started += 1
        return self._tracer.start_span(name, context, kind, attributes, start_time=began_ns)

    def close(self) -> None:
        """The SDK would wait half a minute for a collector that is down."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_PARTING_SECONDS)

    def _takes_turn(self) -> bool:
        rate, count = self.options.rate, self.options.count
        self._num_requests += 1
        if not rate or self._num_requests % rate or self._num_chosen == count:
            return False
        self._num_chosen += 1
        return True


class _Clock:
    """From `time.monotonic` to the epoch's nanoseconds. A trace has one, so its spans line up."""

    def __init__(self) -> None:
        self._origin, self._origin_ns = time.monotonic(), time.time_ns()

    def __call__(self, moment: float) -> int:
        return self._origin_ns + int((moment - self._origin) * 1e9)


class _RequestSpan:
    def __init__(
        self, tracer: Tracer, span: trace.Span, clock: _Clock, *, is_root: bool = False
    ) -> None:
        self._tracer, self._span, self._clock, self._is_root = tracer, span, clock, is_root
        self._context = trace.set_span_in_context(span, Context())
        self.takes_content = tracer.options.takes_content

    def set(self, attributes: Attributes) -> None:
        self._span.set_attributes({k: v for k, v in attributes.items() if v not in (None, "", ())})

    def add_child(
        self, name: str, began: float, ended: float, attributes: Attributes | None = None
    ) -> None:
        child = self._tracer.start(name, self._context, self._clock(began), attributes)
        child.end(self._clock(ended))

    def open_child(self, name: str) -> "_RequestSpan":
        child = self._tracer.start(name, self._context, self._clock(time.monotonic()))
        return _RequestSpan(self._tracer, child, self._clock)

    def close(self, record: RequestRecord) -> None:
        if self._is_root and record.model:
            self._span.update_name(f"{record.operation or 'infer'} {record.model}")
        self.set(_attributes(record))
        if self.takes_content:  # a message may quote the request
            self.set({"error.message": record.cause})
        if record.status >= 500:  # by the conventions, a client's fault is none of the server's
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end(self._clock(time.monotonic()))


def _attributes(record: RequestRecord) -> Attributes:
    common = {
        "model_name": record.model,  # these two as Triton names them
        "model_version": record.version,
        "inferry.request_id": record.id,
        "inferry.status": record.status,
        "error.type": record.error_type,
    }
    if not record.operation:
        return common
    return {
        **common,
        "gen_ai.operation.name": record.operation,
        "gen_ai.provider.name": "inferry",
        "gen_ai.request.model": record.model,
        "gen_ai.response.model": record.model,
        "gen_ai.response.id": record.response_id,
        "gen_ai.response.finish_reasons": record.finish_reasons,
        "gen_ai.usage.input_tokens": record.input_tokens,
        "gen_ai.usage.output_tokens": record.output_tokens,
    }
