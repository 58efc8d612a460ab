"""The parts of `triton_python_backend_utils` that the common models don't use."""

import textwrap

import numpy as np
import pytest
import zoo
from clients import floats, inferry_serving
from support import wait_until
from tritonclient.utils import InferenceServerException

HEAD = """
import asyncio, os
import numpy as np
import triton_python_backend_utils as pb
def x_of(request): return pb.get_input_tensor_by_name(request, "x")
def answer(y, **options):
    return pb.InferenceResponse([pb.Tensor("y", np.array(y, np.float32))], **options)
class TritonPythonModel:
"""
MODELS = {
    "complete": """
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [-1]})
            config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [-1]})
            config.set_max_batch_size(8)
            config.set_dynamic_batching()
            return config
        def execute(self, requests):
            import neighbour
            copies = [pb.Tensor.from_dlpack("y", x_of(each).to_dlpack()) for each in requests]
            told = {"from": "me", "n": 1}
            return [answer(each.as_numpy() + neighbour.ONE, parameters=told) for each in copies]
    """,
    "gather": """
        async def execute(self, requests):
            x = x_of(requests[0]).as_numpy()[None]
            calls = [
                pb.InferenceRequest(model_name="complete", inputs=[pb.Tensor("x", x * k)])
                for k in (1, 2, 3)
            ]
            responses = await asyncio.gather(*(call.async_exec() for call in calls))
            return [answer([each.output_tensors()[0].as_numpy().item() for each in responses])]
    """,
    "overlap": """
        async def execute(self, requests):
            sender, x = requests[0].get_response_sender(), x_of(requests[0]).as_numpy()
            self.seen = x[0]
            while self.seen < 2:
                await asyncio.sleep(0.01)
            y = [x][int(x[0] > 2)]  # an IndexError above 2
            sender.send(answer(y), flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
    "careless": """
        def execute(self, requests):
            x = x_of(requests[0]).as_numpy()
            x += 1  # its inputs are its own
            if x[0] == 4:
                requests[0].get_response_sender()
                return None
            if x[0] == 5:
                inputs = requests[0].inputs()
                return [pb.InferenceRequest(model_name="careless", inputs=inputs).exec()]
            if x[0] == 6:
                requests[0].get_response_sender().send(answer(x))
                return [None]
            return [[], [x], [pb.Tensor("y", x.astype(complex))] if x[0] == 3 else 0][int(x[0]) - 1]
    """,
    "manager": """
        def initialize(self, args):
            kind = pb.MetricFamily.COUNTER
            family = pb.MetricFamily(name="ferries_seen", description="How many.", kind=kind)
            self.seen = family.Metric(labels={"port": 'a"b'})
            family = pb.MetricFamily("crossing", "How long.", pb.MetricFamily.HISTOGRAM)
            self.times = family.Metric(labels={}, buckets=[1, 10])
            pb.load_model("spare")
            pb.Logger.log_warn("one\\n2026-01-01 00:00:00,000 ERROR forged \\x1b[2J")
        def is_ready(self):
            return self.seen.value() != 7
        def execute(self, requests):
            x = x_of(requests[0]).as_numpy().item()
            self.seen.increment(x)
            self.times.observe(x)
            return [answer([self.seen.value(), *map(pb.is_model_ready, ("spare", "none"))])]
    """,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("python")
    for name, body in MODELS.items():
        config = None if name == "complete" else zoo.XY + zoo.DECOUPLED * (name == "overlap")
        code = HEAD + textwrap.indent(textwrap.dedent(body), "    ")
        (zoo.folder(root, name, config) / "1" / "model.py").write_text(code)
    (root / "complete" / "neighbour.py").write_text("ONE = 1")
    zoo.onnx_model(root, "spare", zoo.times(2))
    flags = ["--model-control-mode=explicit", *(f"--load-model={name}" for name in MODELS)]
    with inferry_serving(root, *flags, "--log-file", root / "log") as clients:
        clients.root = root
        yield clients


def test_a_model_completes_its_own_config(server):
    assert server.http.get_model_config("complete")["dynamic_batching"]["preferred_batch_size"] == [
        8
    ]
    result = server.infer("complete", {"x": floats(1, 2)}, "http")
    assert result.as_numpy("y").tolist() == [[2, 3]]
    assert result.get_response()["parameters"] == {"from": "me", "n": 1}
    assert not list(server.root.rglob("__pycache__"))


def test_calls_of_other_models_at_once(server):
    assert server.y("gather", floats(10)[0]) == [11, 21, 31]


def test_a_decoupled_models_coroutines_overlap_and_their_errors_are_answers(server):
    with server.stream() as (send, receive):
        for x in (1, 2):
            send("overlap", {"x": floats(x)[0]})
        assert [receive().as_numpy("y").item() for _ in range(2)] == [2, 1]
        send("overlap", {"x": floats(3)[0]})
        assert "IndexError" in receive().message()


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (0, "a list of 1 responses, not 0"),
        (1, "an InferenceResponse, not ndarray"),
        (2, "can't be of type complex128"),
        (3, "let go of a request"),
        (4, "calls itself"),
    ],
)
def test_a_models_mistakes_are_errors_and_not_hangs(server, x, cause):
    with pytest.raises(InferenceServerException, match=cause):
        server.y("careless", floats(x)[0])
    assert server.y("careless", floats(5)[0]) == [6]


def test_metrics_loading_health_and_the_log(server):
    assert server.y("manager", np.array([7], np.float32)) == [7, 1, 0]
    wait_until(lambda: not server.http.is_model_ready("manager"))
    server.y("manager", np.array([0.5], np.float32))
    wait_until(lambda: server.http.is_model_ready("manager"))
    assert server.metric("ferries_seen", port='a"b') == 7.5
    assert [server.metric("crossing_bucket", le=le) for le in ("1.0", "10.0", "+Inf")] == [1, 2, 2]
    assert (
        "one\n    2026-01-01 00:00:00,000 ERROR forged \\x1b[2J"
        in (server.root / "log").read_text()
    )
