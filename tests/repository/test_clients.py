"""tritonclient's four clients, and plain HTTP, with good requests."""

import asyncio
import json
import socket

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
import tritonclient.http.aio
import zoo
from clients import floats, inputs_of
from tritonclient.utils import InferenceServerException


def model_for(datatype):
    return "echo_bf16" if datatype == "BF16" else "echo"


@pytest.mark.parametrize("over", ["http", "grpc"])
@pytest.mark.parametrize("datatype", zoo.DATATYPES)
def test_every_type(server, datatype, over):
    for shape in ((2, 3), (1, 0)):
        array = zoo.sample(datatype, shape)
        found = server.infer(model_for(datatype), {datatype: array}, over).as_numpy(
            f"{datatype}_out"
        )
        assert (found.shape, found.tolist()) == (shape, array.tolist())


@pytest.mark.parametrize("datatype", zoo.DATATYPES)
def test_every_type_as_json(server, datatype):
    array = zoo.sample(datatype)
    data = [each.decode() if datatype == "BYTES" else each for each in array.ravel().tolist()]
    tensor = {"name": datatype, "datatype": datatype, "shape": [2, 3], "data": data}
    reply = server.raw.post(f"/v2/models/{model_for(datatype)}/infer", json={"inputs": [tensor]})
    assert reply.json()["outputs"] == [{**tensor, "name": f"{datatype}_out"}]


@pytest.mark.parametrize("over", ["http", "grpc"])
def test_the_asyncio_clients(server, over):
    module = getattr(tritonclient, over).aio

    async def converse():
        async with module.InferenceServerClient(server.addresses[over]) as client:
            assert await client.is_server_live()
            assert await client.is_server_ready()
            arrays = [{datatype: zoo.sample(datatype)} for datatype in zoo.DATATYPES]
            calls = [client.infer(model_for(*each), inputs_of(module, each)) for each in arrays]
            return await asyncio.gather(*calls)

    for datatype, result in zip(zoo.DATATYPES, asyncio.run(converse()), strict=True):
        assert result.as_numpy(f"{datatype}_out").tolist() == zoo.sample(datatype).tolist()


def test_a_stream_keeps_its_order_and_ends_when_its_requests_do(server):
    module = tritonclient.grpc.aio

    async def requests():
        for i in range(200):
            x = np.full((1 + i % 7, 1 + i % 2), i, np.float32)  # some are split, and some overtake
            yield {"model_name": "scale", "inputs": inputs_of(module, {"x": x})}

    async def converse():
        async with module.InferenceServerClient(server.addresses["grpc"]) as client:
            return [
                result.as_numpy("y")[0, 0] async for result, _ in client.stream_infer(requests())
            ]

    assert asyncio.run(converse()) == [3 * i for i in range(200)]


def test_a_streams_errors_keep_their_places(server):
    with server.stream() as (send, receive):
        for _ in range(20):
            send("diamond", {"x": floats(1)})
            send("nobody", {"x": floats(1)})
        assert [isinstance(receive(), Exception) for _ in range(40)] == [False, True] * 20


def test_a_stream_can_ask_to_end_at_an_error(server):
    with server.stream(headers={"triton_grpc_error": "true"}) as (send, receive):
        send("nobody", {"x": floats(1)})
        assert receive().status() == "StatusCode.NOT_FOUND"


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(server, algorithm):
    x = np.ones((4, 5000), np.float32)
    options = dict.fromkeys(
        ("request_compression_algorithm", "response_compression_algorithm"), algorithm
    )
    assert server.y("scale", x, over="http", **options) == (3 * x).tolist()
    assert server.y("scale", x, compression_algorithm=algorithm) == (3 * x).tolist()
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}]}
    reply = server.raw.post(
        "/v2/models/scale/infer", json=body, headers={"Accept-Encoding": algorithm}
    )
    assert reply.headers["Content-Encoding"] == algorithm
    assert reply.num_bytes_downloaded < 2000


def test_a_message_beyond_grpcs_usual_limit(server):
    x = np.random.default_rng(0).random((2, 3 << 20), np.float32)
    assert np.array_equal(server.infer("echo", {"FP32": x}).as_numpy("FP32_out"), x)


def test_the_server_describes_itself(server):
    assert server.http.get_server_metadata() == server.grpc.get_server_metadata(as_json=True)
    assert "binary_tensor_data" in server.http.get_server_metadata()["extensions"]
    index = server.grpc.get_model_repository_index(as_json=True)["models"]
    assert index == server.http.get_model_repository_index()
    assert {"name": "graph", "version": "1", "state": "READY"} in index
    assert len(server.grpc.get_inference_statistics().model_stats) == len(index)
    with grpc.insecure_channel(server.addresses["grpc"]) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"


@pytest.mark.parametrize("over", ["http", "grpc"])
def test_what_is_not_offered_is_refused_by_name(server, over):
    client = getattr(server, over)
    client.unregister_cuda_shared_memory()  # which scripts do first, just in case
    for call, cause in [
        (lambda: client.load_model("scale"), "--model-control-mode=explicit"),
        (client.get_trace_settings, "set by flags alone"),
        (lambda: client.update_log_settings({"log_file": "/tmp/x"}), "flags alone"),
        (lambda: client.register_cuda_shared_memory("a", b"AAAA", 0, 4), "CUDA"),
    ]:
        with pytest.raises(InferenceServerException, match=cause):
            call()


def test_the_metrics_port_serves_no_model(server):
    url = f"http://{server.addresses['metrics']}"
    assert server.raw.get(f"{url}/v2/models/scale").status_code == 404
    assert b" 404 " in exchange(server, request("whole", [1]), 1, port="metrics")
    assert server.metric("nv_cpu_memory_total_bytes") > 0


def request(model, data, extra=""):
    tensor = {"name": "x", "datatype": "FP32", "shape": [len(data)], "data": data}
    body = json.dumps({"inputs": [tensor]})
    head = (
        f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: a\r\n{extra}Content-Length: {len(body)}"
    )
    return f"{head}\r\n\r\n{body}".encode()


def exchange(server, sent, replies, port="http", cuts=()):
    host, port = server.addresses[port].split(":")
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start, end in zip((0, *cuts), (*cuts, None), strict=True):
            connection.sendall(sent[start:end])
            server.raw.get("/v2/health/live")  # so that each part is read by itself
        received = b""
        while received.count(b"HTTP/1.1 ") < replies or not received.endswith(b"}"):
            received += connection.recv(1 << 16)
        return received


def test_requests_are_answered_in_order_however_they_are_cut(server):
    """Those whose heads come whole take a short cut past uvicorn, and the others don't."""
    rng = np.random.default_rng(0)
    parts = [request("whole", [i], "Expect: nothing\r\n" * (i == 3)) for i in range(6)]
    borders = np.cumsum([len(part) for part in parts])[:-1]
    for _ in range(25):
        cuts = {*rng.choice(borders, 4).tolist(), *rng.integers(1, borders[-1], 2).tolist()}
        received = exchange(server, b"".join(parts), 6, cuts=sorted(cuts)).decode()
        values = [part.partition("]")[0] for part in received.split('"data":[')[1:]]
        assert values == [f"{10 * i}.0" for i in range(6)]


def test_a_body_that_looks_like_a_request_is_not_one(server):
    inner = request("whole", [1])
    head = b"POST /v2/models/whole/infer HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(inner)
    assert exchange(server, head + inner, 1, cuts=[len(head)]).startswith(b"HTTP/1.1 400")
