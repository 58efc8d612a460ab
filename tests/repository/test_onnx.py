"""ONNX models: through `inferry.Runtime`, as a file that is served, and in a repository."""

import asyncio

import httpx
import numpy as np
import pytest
import tritonclient.http
import zoo
from clients import floats, inferry_serving, inputs_of
from support import serving

import inferry

ONNX_TYPES = {
    "FP16": "float16",
    "FP32": "float",
    "FP64": "double",
    "BF16": "bfloat16",
    "BYTES": "string",
}
LOOKUP = "(int64[N, T] x) => (float[N, T] y) <float[3] table = {5, 6, 7}> { y = Gather(table, x) }"


def identity(datatype):
    kind = ONNX_TYPES.get(datatype, datatype.lower())
    return f"({kind}[N, M] x) => ({kind}[N, M] y) {{ y = Identity(x) }}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("onnx")
    for datatype in zoo.DATATYPES:
        zoo.onnx_model(root, datatype, identity(datatype))
    wait = "dynamic_batching { max_queue_delay_microseconds: 30000000 }"
    warm_up = """model_warmup { batch_size: 2
        inputs { key: "x" value { data_type: TYPE_INT64 dims: 3 random_data: true } } }"""
    padding = zoo.parameters(inferry__pad="x=0", inferry__trim="y=x")
    zoo.onnx_model(root, "lookup", LOOKUP, f"max_batch_size: 3 {wait} {warm_up} {padding}")
    config = f"""max_batch_size: 2 {wait}
        {zoo.tensor("input", "x", extra="allow_ragged_batch: true")}
        {zoo.tensor("output", "y")}
        {zoo.tensor("output", "z", dims=[1], extra="reshape { shape: [] }")}
        batch_input {{ kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ends"
            data_type: TYPE_FP32 source_input: "x" }}
        batch_output {{ target_name: "y" source_input: "x" }}"""
    ragged = (
        "(float[K] x, float[N] ends) => (float[K] y, float[N] z) { y = Neg(x) z = Identity(ends) }"
    )
    zoo.onnx_model(root, "ragged", ragged, config)
    zoo.onnx_model(root, "scalar", "(float x) => (float y) { y = Neg(x) }")
    zoo.onnx_model(
        root, "no_batch", "(float[N, 1] x) => (float[K, 1] y) { y = Concat<axis=0>(x, x) }"
    )
    with inferry_serving(root) as clients:
        yield clients


@pytest.mark.parametrize("datatype", zoo.DATATYPES)
def test_every_type(server, datatype):
    array = zoo.sample(datatype, (6, 2))
    assert server.y(datatype, array) == array.tolist()


def test_a_bad_row_fails_alone_in_a_padded_batch(server):
    waits = [server.send("lookup", {"x": np.array([row])}) for row in ([0], [1, 99], [2, 1, 0])]
    first, bad, last = (wait() for wait in waits)
    assert (first.as_numpy("y").tolist(), last.as_numpy("y").tolist()) == ([[5]], [[7, 6, 5]])
    assert (bad.status(), "idx=99" in bad.message()) == ("StatusCode.INVALID_ARGUMENT", True)


def test_a_ragged_batch(server):
    results = [wait() for wait in [server.send("ragged", {"x": floats(*x)}) for x in ([1], [2, 3])]]
    assert [each.as_numpy("y").tolist() for each in results] == [[[-1]], [[-2, -3]]]
    assert max(each.as_numpy("z").item() for each in results) == 3


def test_scalars_and_first_dimensions_that_are_no_batch(server):
    assert server.y("scalar", floats(2)[0]) == [-2]
    assert server.y("no_batch", floats(2)) == [[2], [2]]


def test_a_file_is_served_under_its_stem(tmp_path):
    file = zoo.graph(tmp_path / "double.onnx", zoo.times(2))
    with serving(file, f"other={file}") as served:
        assert f"curl {served.url}/v2/models/double" in served.banner
        with tritonclient.http.InferenceServerClient(served.address("Ready")) as client:
            assert client.get_model_config("other")["max_batch_size"] == 64
            result = client.infer("double", inputs_of(tritonclient.http, {"x": floats(1, 2, 3, 4)}))
        assert result.as_numpy("y").tolist() == [[2, 4, 6, 8]]


def test_a_runtime_in_another_application(tmp_path):
    app = inferry.Server({"m": inferry.Runtime(zoo.graph(tmp_path / "m.onnx", zoo.times(2)))}).asgi

    async def ask():
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://a"
        ) as http:
            return (await http.post("/v2/models/m/generate", json={"x": [1, 2, 3, 4]})).json()["y"]

    assert [asyncio.run(ask()) for _ in range(2)] == [[2, 4, 6, 8]] * 2
