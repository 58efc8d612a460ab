"""The same calls go to Inferry and to a real Triton, and must get the same answers."""

import gzip
import json
import os
import struct

import numpy as np
import pytest
import real_triton
import tritonclient.grpc
import tritonclient.http
import tritonclient.utils.shared_memory as shm
import zoo
from clients import Clients, floats, inferry_serving
from google.protobuf.json_format import MessageToDict
from skips import need_wheels
from support import wait_until
from tritonclient.utils import InferenceServerException

FLAGS = ["--cache-config=local,size=1000000", "--model-control-mode=explicit", "--load-model=*"]
MODELS = ["echo", "scale", "whole", "count", "tell", "call", "add_up", "diamond"]


@pytest.fixture(scope="module")
def same(tmp_path_factory):
    """Runs a function against both, and returns the result on which they agree."""
    need_wheels("Triton")
    if not real_triton.STUB.exists():
        pytest.skip("Triton is not installed")
    root = zoo.common(tmp_path_factory.mktemp("repository"))
    with (
        inferry_serving(root, *FLAGS, "--allow-client-shm=true") as ours,
        real_triton.running(root, *FLAGS) as addresses,
    ):
        triton = Clients(*addresses)

        def compare(scenario):
            expected = scenario(triton)
            found = scenario(ours)
            assert found == expected
            return expected

        yield compare
        triton.close()


def v2(name, data, shape=None, datatype="FP32", **rest):
    shape = np.shape(data) if shape is None else shape
    return {"inputs": [{"name": name, "datatype": datatype, "shape": shape, "data": data}], **rest}


def by_name(document):
    """Triton lists outputs in no fixed order."""
    document["outputs"] = {each["name"]: each for each in document["outputs"]}
    return document


def outcome(call):
    try:
        return call()
    except InferenceServerException as error:
        return error.status()


@pytest.mark.parametrize("model", MODELS)
def test_metadata_and_config(same, model):
    def config(server):
        found = server.http.get_model_config(model)
        found.pop("optimization", None)  # Triton adds its pinned memory
        # Fields that are newer than this Triton.
        found.get("ensemble_scheduling", {}).pop("max_inflight_requests", None)
        return found

    assert same(lambda server: server.http.get_model_metadata(model))["name"] == model
    same(lambda server: server.grpc.get_model_metadata(model, as_json=True))
    same(config)
    same(lambda server: [*server.grpc.get_model_config(model).config.input])


@pytest.mark.parametrize("over", ["http", "grpc"])
@pytest.mark.parametrize("datatype", [each for each in zoo.DATATYPES if each != "BF16"])
def test_every_type_as_binary(same, datatype, over):
    array = zoo.sample(datatype)

    def echo(server):
        return server.infer("echo", {datatype: array}, over).as_numpy(f"{datatype}_out").tolist()

    assert same(echo) == array.tolist()


@pytest.mark.parametrize("datatype", [each for each in zoo.DATATYPES if "16" not in each[2:4]])
def test_every_type_as_json(same, datatype):
    data = zoo.sample(datatype).tolist()
    data = [[each.decode() for each in row] for row in data] if datatype == "BYTES" else data
    body = v2(datatype, data, datatype=datatype, id="7")
    same(lambda server: server.raw.post("/v2/models/echo/infer", json=body).json())


def test_nan_and_infinity_pass_both_ways(same):
    body = json.dumps(v2("FP32", [[float("nan"), float("inf"), -float("inf"), 1.5]]))
    found = same(
        lambda s: repr(s.raw.post("/v2/models/echo/infer", content=body).json()["outputs"])
    )
    assert "[nan, inf, -inf, 1.5]" in found


def test_versions(same):
    assert same(lambda server: server.y("scale", floats(1))) == [[3]]
    assert same(lambda server: server.y("scale", floats(1), model_version="2")) == [[2]]
    assert same(lambda s: [s.grpc.is_model_ready("scale", v) for v in "123"]) == [False, True, True]
    assert same(lambda s: [s.http.is_model_ready(name) for name in ("whole", "no")]) == [
        True,
        False,
    ]


def test_what_a_python_model_is_told(same):
    def told(server):
        arrays = {"flat": np.ones((2, 1), np.float32), "grid": np.ones((2, 6), np.int8)}
        parameters = {"a": 1, "b": "two", "c": True}
        result = server.infer("tell", arrays, request_id="me", parameters=parameters)
        return json.loads(result.as_numpy("facts")[0, 0]), result.as_numpy("flat").shape

    assert same(told)[0]["inputs"]["grid"][0] == [2, 2, 3]


@pytest.mark.parametrize("over", ["http", "grpc"])
@pytest.mark.parametrize(
    ("model", "x"), [("scale", [[1, 3, 2, 5], [4, 3, 2, 1]]), ("whole", [1, 2])]
)
def test_classification(same, over, model, x):
    wanted = [getattr(tritonclient, over).InferRequestedOutput("y", class_count=3)]
    classes = same(lambda s: s.y(model, np.array(x, np.float32), over=over, outputs=wanted))
    assert classes[0] in ([b"15.000000:3", b"9.000000:1:b", b"6.000000:2:c"], b"20.000000:1")


def test_mixed_json_and_binary_tensors(same):
    head = v2("FP32", [[1.5]])
    head["inputs"].append(
        {
            "name": "INT16",
            "datatype": "INT16",
            "shape": [1, 2],
            "parameters": {"binary_data_size": 4},
        }
    )
    head["outputs"] = [
        {"name": "FP32_out", "parameters": {"binary_data": True}},
        {"name": "INT16_out"},
    ]
    head = json.dumps(head).encode()

    def call(server):
        headers = {"Inference-Header-Content-Length": str(len(head)), "Content-Encoding": "gzip"}
        body = gzip.compress(head + struct.pack("<2h", 7, -8))
        reply = server.raw.post("/v2/models/echo/infer", content=body, headers=headers)
        length = int(reply.headers["Inference-Header-Content-Length"])
        document = by_name(json.loads(reply.content[:length]))
        return document, reply.content[length:], reply.headers["Content-Type"]

    assert same(call)[1] == struct.pack("<f", 1.5)


def test_a_body_that_is_one_raw_tensor(same):
    def call(server):
        headers = {"Inference-Header-Content-Length": "0"}
        reply = server.raw.post(
            "/v2/models/whole/infer", content=floats(1, 2).tobytes(), headers=headers
        )
        return reply.content[int(reply.headers["Inference-Header-Content-Length"]) :]

    assert same(call) == floats(10, 20).tobytes()


def test_generate(same):
    def events(server):
        reply = server.raw.post("/v2/models/count/generate_stream", json={"x": -2})
        lines = reply.text.split("\n\n")
        return reply.headers["Content-Type"], [
            json.loads(e.removeprefix("data: ")) for e in lines if e
        ]

    body = {"x": [1, 2], "id": "mine", "parameters": {"mood": "calm"}}
    assert same(lambda s: s.raw.post("/v2/models/whole/generate", json=body).json())["y"] == [
        10,
        20,
    ]
    assert same(lambda s: s.raw.post("/v2/models/count/generate", json={"x": 1}).json())["i"] == 0
    assert same(events)[1][-1] == {"error": "negative"}


@pytest.mark.parametrize("empty_final", [False, True])
def test_a_stream(same, empty_final):
    def converse(server):
        with server.stream() as (send, receive):
            count = {"x": np.array([2], np.int32)}
            send("count", count, request_id="a", enable_empty_final_response=empty_final)
            results = [receive() for _ in range(2 + empty_final)]
            send("scale", {"x": floats(-3)})
            error = receive().message()
            send("echo", {"FP32": floats(7)}, request_id="b")
            results.append(receive())
        return error, [{**MessageToDict(r.get_response()), "modelVersion": ""} for r in results]

    assert same(converse)[0] == "no"


def test_sequences(same):
    def converse(server):
        seen = []
        for identity, x, start, end in [
            (1, 1, 1, 0),
            (2, 10, 1, 0),
            (1, 2, 0, 0),
            (2, 5, 0, 1),
            (1, 4, 0, 1),
        ]:
            flags = {"sequence_start": bool(start), "sequence_end": bool(end)}
            result = server.infer("add_up", {"x": floats(x)}, sequence_id=identity, **flags)
            seen.append((result.as_numpy("y").item(), json.loads(result.as_numpy("facts").item())))
        return seen

    assert [total for total, _ in same(converse)] == [1, 10, 3, 15, 7]


def test_ensembles_and_calls_between_models(same):
    def call(name):
        arrays = {"model": np.array([name], dtype=object), "x": floats(3)}
        return lambda server: outcome(lambda: server.infer("call", arrays).as_numpy("y").tolist())

    assert same(lambda server: server.y("diamond", floats(1, 2))) == [[9, 18]]
    assert same(call(b"diamond")) == [[27]]
    assert same(call(b"count")) == [[0, 1, 2]]
    assert same(call(b"nobody")) == "StatusCode.INTERNAL"


@pytest.mark.parametrize("over", ["http", "grpc"])
@pytest.mark.parametrize(
    ("model", "arrays", "options"),
    [
        ("scale", {"x": floats(-1)}, {}),
        ("scale", {"x": floats(-3)}, {}),
        ("diamond", {"x": floats(-3)}, {}),
        ("scale", {"x": floats(1)[0]}, {}),
        ("scale", {"x": floats(1).astype(np.float64)}, {}),
        ("scale", {"z": floats(1)}, {}),
        ("call", {"x": floats(1)}, {}),
        ("echo", {"FP32": floats(1), "INT8": np.ones((2, 1), np.int8)}, {}),
        ("count", {"x": np.array([1], np.int32)}, {}),
        ("add_up", {"x": floats(1)}, {}),
        ("add_up", {"x": floats(1)}, {"sequence_id": 99}),
    ],
)
def test_statuses_of_failures(same, over, model, arrays, options):
    status = same(lambda server: outcome(lambda: server.infer(model, arrays, over, **options)))
    assert isinstance(status, str)


def test_statistics_and_metrics(same):
    def counted(server):
        def read():
            (found,) = server.http.get_inference_statistics("whole")["model_stats"]
            counts = {name: each["count"] for name, each in found["inference_stats"].items()}
            metrics = {
                (sample.name, sample.labels.get("reason")): sample.value
                for sample in server.metrics()
                if sample.labels.get("model") == "whole" and "duration" not in sample.name
                if sample.name.startswith("nv_")
            }
            names = {s.name for s in server.metrics() if s.name.startswith("nv_inference")}
            figures = {**counts, **metrics, "rows": found["inference_count"]}
            return sorted(found), names, figures

        *_, before = read()
        for x in (101, 102, 101):
            server.y("whole", floats(x)[0])
        # Triton answers first, and counts afterwards.
        wait_until(lambda: read()[-1]["rows"] >= before["rows"] + 2)
        wait_until(lambda: read()[-1]["success"] >= before["success"] + 3)
        *shape, after = read()
        return shape, {name: after[name] - before[name] for name in after if name != "queue"}

    assert same(counted)[1]["cache_hit"] == 1


@pytest.mark.parametrize("over", ["http", "grpc"])
def test_shared_memory(same, over):
    def through_memory(server):
        client, module = getattr(server, over), getattr(tritonclient, over)
        region = shm.create_shared_memory_region("both", f"/inferry_test_{os.getpid()}", 64)
        try:
            shm.set_shared_memory_region(region, [floats(0, 0, 1, 2)])
            client.register_system_shared_memory("both", f"/inferry_test_{os.getpid()}", 64)
            x, y = module.InferInput("x", [1, 2], "FP32"), module.InferRequestedOutput("y")
            x.set_shared_memory("both", 8, offset=8)
            y.set_shared_memory("both", 8, offset=24)
            client.infer("scale", [x], outputs=[y])
            status = server.http.get_system_shared_memory_status()
            return status, shm.get_contents_as_numpy(region, np.float32, [8]).tolist()
        finally:
            client.unregister_system_shared_memory()
            shm.destroy_shared_memory_region(region)

    assert same(through_memory)[1] == [0, 0, 1, 2, 0, 0, 3, 6]


def test_typed_contents(same):
    def call(server):
        request = tritonclient.grpc.service_pb2.ModelInferRequest(model_name="echo")
        for name, field, values in (
            ("INT8", "int", [-5]),
            ("BYTES", "bytes", [b"\xff"]),
            ("FP64", "fp64", [0.1]),
        ):
            request.inputs.add(
                name=name, datatype=name, shape=[1, 1], contents={f"{field}_contents": values}
            )
        reply = server.grpc._client_stub.ModelInfer(request)
        return dict(
            zip([each.name for each in reply.outputs], reply.raw_output_contents, strict=True)
        )

    assert same(call)["INT8_out"] == b"\xfb"


def test_loading_with_a_config(same):
    def reload(server):
        config = server.http.get_model_config("whole")
        config["parameters"]["factor"]["string_value"] = "7"
        server.grpc.load_model("whole", config=json.dumps(config))
        changed = server.y("whole", floats(1000)[0])
        server.http.unload_model("whole")
        ready = server.grpc.is_model_ready("whole")
        server.http.load_model("whole")
        index = server.raw.post("/v2/repository/index", json={"ready": True}).json()
        return changed, ready, server.y("whole", floats(1001)[0]), index

    assert same(reload)[:3] == ([7000], False, [10010])
