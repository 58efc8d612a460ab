"""tritonclient's HTTP and gRPC clients, behind one way of calling them."""

import queue
from contextlib import contextmanager

import httpx
import numpy as np
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from support import serving

from inferry.core.tensors import datatype_of


def floats(*values):
    """A batch of one row."""
    return np.array([values], np.float32)


def inputs_of(module, arrays, **options):
    made = []
    for name, array in arrays.items():
        made.append(module.InferInput(name, list(array.shape), datatype_of(array)))
        made[-1].set_data_from_numpy(array, **options)
    return made


class Clients:
    def __init__(self, http, grpc, metrics):
        self.addresses = {"http": http, "grpc": grpc, "metrics": metrics}
        self.http = tritonclient.http.InferenceServerClient(http)
        self.grpc = tritonclient.grpc.InferenceServerClient(grpc)
        self.raw = httpx.Client(base_url=f"http://{http}", timeout=60, trust_env=False)

    def close(self):
        for client in (self.http, self.grpc, self.raw):
            client.close()

    def infer(self, model, arrays, over="grpc", **options):
        module = getattr(tritonclient, over)
        return getattr(self, over).infer(model, inputs_of(module, arrays), **options)

    def y(self, model, x, **options):
        return self.infer(model, {"x": x}, **options).as_numpy("y").tolist()

    def send(self, model, arrays, **options):
        """Returns a function that waits for the result, or for the error."""
        outcomes = queue.Queue()
        inputs = inputs_of(tritonclient.grpc, arrays)
        call = self.grpc.async_infer(
            model, inputs, lambda result, error: outcomes.put(error or result), **options
        )

        def wait():
            return outcomes.get(timeout=60)

        wait.cancel = call.cancel
        return wait

    @contextmanager
    def stream(self, **options):
        """Yields a function that sends, and one that waits for the next result or error."""
        outcomes = queue.Queue()

        def send(model, arrays, **options):
            self.grpc.async_stream_infer(model, inputs_of(tritonclient.grpc, arrays), **options)

        self.grpc.start_stream(lambda result, error: outcomes.put(error or result), **options)
        try:
            yield send, lambda: outcomes.get(timeout=60)
        finally:
            self.grpc.stop_stream(cancel_requests=True)

    def metrics(self):
        text = self.raw.get(f"http://{self.addresses['metrics']}/metrics").text
        families = text_string_to_metric_families(text.replace(" counter\n", " untyped\n"))
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        found = [s for s in self.metrics() if s.name == name and labels.items() <= s.labels.items()]
        assert found
        return sum(sample.value for sample in found)


@contextmanager
def inferry_serving(repository, *flags, **options):
    with serving("--model-repository", repository, *flags, **options) as served:
        clients = Clients(*(served.address(name) for name in ("Ready", "gRPC", "Metrics")))
        clients.served = served
        try:
            yield clients
        finally:
            clients.close()
