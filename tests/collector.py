"""A receiver of OTLP over HTTP, which decodes with OpenTelemetry's own messages."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support import wait_until


def _plain(value):
    inner = getattr(value, value.WhichOneof("value"))
    return [*map(_plain, inner.values)] if value.HasField("array_value") else inner


def _attributes(holder):
    return {each.key: _plain(each.value) for each in holder.attributes}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        assert self.path == "/v1/traces"
        self.server.received += body
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.resource = _attributes(group.resource)
            self.server.spans += [
                SimpleNamespace(
                    name=span.name,
                    trace=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    began=span.start_time_unix_nano / 1e9,
                    ended=span.end_time_unix_nano / 1e9,
                    has_failed=span.status.code == span.status.STATUS_CODE_ERROR,
                    attributes=_attributes(span),
                )
                for scope in group.scope_spans
                for span in scope.spans
            ]
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans, self.resource, self.received = [], {}, b""

    def trace(self, identity, count):
        """Waits for that many spans, and returns them in the order of their starts."""
        wait_until(lambda: sum(span.trace == identity for span in self.spans) >= count)
        return sorted((x for x in self.spans if x.trace == identity), key=lambda span: span.began)


@contextmanager
def collecting():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, args=[0.05]).start()
        try:
            yield collector
        finally:
            collector.shutdown()
