"""Receives the server's traces. It only counts their spans, so that it stays cheap and small."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class SpanCounter(HTTPServer):
    num_spans = 0


class _Handler(BaseHTTPRequestHandler):
    server: SpanCounter

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.num_spans += sum(len(scope.spans) for scope in group.scope_spans)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def counting_spans() -> Iterator[SpanCounter]:
    with SpanCounter(("127.0.0.1", 0), _Handler) as counter:
        threading.Thread(target=counter.serve_forever).start()
        try:
            yield counter
        finally:
            counter.shutdown()
