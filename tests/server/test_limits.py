"""Past a limit of `docs/limits.md` a client is refused, and the server goes on serving."""

import json
import socket
import struct
import sys
from contextlib import ExitStack, contextmanager, suppress

import hpack
import numpy as np
import psutil
import pytest
import support
import zoo
from clients import inferry_serving
from support import serving, wait_until
from tritonclient.grpc import service_pb2

from inferry.core import limits
from inferry.transport import connections

CONNECTIONS, HELD_BYTES = 30, 40 << 20
STINGY = f"""
from inferry import cli
from inferry.core import limits, memory
limits.CLIENT_SECONDS, limits.IDLE_SECONDS, limits.CONNECTIONS = %d, 1, {CONNECTIONS}
memory._LEAST_FOR_REQUESTS = memory._MOST_FOR_REQUESTS = {HELD_BYTES} / memory.memory_budget()
cli.main()
"""
FUNCTIONS = """
import inferry

@inferry.batched(max_queue=512)
def same(items):
    return items

def filler(items):
    return ["a" * size for size in items]
"""
FILL = "(int64[1] x) => (float[N] y) { y = ConstantOfShape(x) }"
TEXT = "(string[N] x) => (string[N] y) { y = Identity(x) }"
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"  # with no settings
POST = {":method": "POST", ":scheme": "http"}
INFER = "/v2/models/m/infer"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    (folder / "functions.py").write_text(FUNCTIONS)
    graphs = {"m": zoo.times(1, "N, M"), "fill": FILL, "text": TEXT}
    files = [zoo.graph(folder / f"{name}.onnx", text) for name, text in graphs.items()]
    return [*files, *(f"{folder}/functions.py:{name}" for name in ("same", "filler"))]


@pytest.fixture(scope="module")
def server(models):
    with serving(*models) as served:
        yield served


@contextmanager
def with_little_room(models, log, seconds):
    with pytest.MonkeyPatch.context() as patch, log.open("w") as stream, ExitStack() as stack:
        patch.setattr(support, "INFERRY", [sys.executable, "-c", STINGY % seconds])
        served = stack.enter_context(serving(*models, stderr=stream))
        served.log = log
        patch.undo()
        yield served
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def stingy(models, tmp_path_factory):
    """A server with little patience, and little room."""
    with with_little_room(models, tmp_path_factory.mktemp("stingy") / "log", 1) as served:
        yield served


@pytest.fixture(scope="module")
def patient(models, tmp_path_factory):
    with with_little_room(models, tmp_path_factory.mktemp("patient") / "log", 60) as served:
        yield served


def connect(server, port="Ready"):
    return socket.create_connection(("127.0.0.1", server.address(port).split(":")[1]), timeout=30)


def connections_of(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    return sum(each.status != psutil.CONN_LISTEN for each in sockets)


def until_closed(connection):
    received = b""
    with suppress(ConnectionError):
        while part := connection.recv(1 << 20):
            received += part
    return received


def reply_to(server, sent, port="Ready"):
    with connect(server, port) as connection:
        with suppress(ConnectionError):
            connection.sendall(sent)
        return until_closed(connection)


def post(path, body, length=None):
    length = len(body) if length is None else length
    return b"POST %b HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (path.encode(), length, body)


def frame(kind, flags, number, payload):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, number) + payload


def call(number, method):
    path = f"/inference.GRPCInferenceService/{method}"
    headers = POST | {":path": path, "content-type": "application/grpc"}
    return frame(1, 4, number, hpack.Encoder().encode(headers))


def fill_call(number, count):
    tensor = {"name": "x", "datatype": "INT64", "shape": [1]}
    message = service_pb2.ModelInferRequest(
        model_name="fill", inputs=[tensor], raw_input_contents=[struct.pack("<q", count)]
    ).SerializeToString()
    return call(number, "ModelInfer") + frame(
        0, 1, number, struct.pack(">BI", 0, len(message)) + message
    )


def read_until(connection, wanted):
    received = b""
    while wanted not in received:
        part = connection.recv(1 << 16)
        assert part, received[-300:]
        received += part


LATE = b"HTTP/1.1 408"
CALM = frame(7, 0, 0, bytes(8))[:9]
SLOW_CLIENTS = {
    "silent": ("Ready", b"", b""),
    "silent, for metrics": ("Metrics", b"", b""),
    "idle": ("Ready", b"GET /health HTTP/1.1\r\n\r\n", b"HTTP/1.1 200"),
    "head": ("Ready", b"GET /health HTTP/1.1\r\na: ", LATE),
    "head, for metrics": ("Metrics", b"GET /metr", LATE),
    "body, by the short cut": ("Ready", post(INFER, b"{", 9), LATE),
    "body": ("Ready", post("/predict/same", b"[", 9), LATE),
    "body that nothing reads": ("Ready", post("/none", b"[", 9), b"HTTP/1.1 404"),
    "preface": ("gRPC", PREFACE[:5], b""),
    "frame": ("gRPC", PREFACE + call(1, "ModelInfer")[:-1], CALM),
    "metadata": ("gRPC", PREFACE + frame(1, 0, 1, b"\x83"), CALM),
    "message": ("gRPC", PREFACE + call(1, "ModelInfer") + frame(0, 0, 1, bytes(3)), CALM),
    "window": ("gRPC", PREFACE + fill_call(1, 1 << 16), CALM),
}


def test_clients_that_stop_halfway_are_let_go_and_an_idle_channel_is_not(stingy):
    with ExitStack() as stack:
        channel = stack.enter_context(connect(stingy, "gRPC"))
        channel.sendall(PREFACE + call(1, "ModelStreamInfer"))
        connections = {}
        for name, (port, sent, _) in SLOW_CLIENTS.items():
            connections[name] = stack.enter_context(connect(stingy, port))
            connections[name].sendall(sent)
        for name, (*_, expected) in SLOW_CLIENTS.items():
            assert expected in until_closed(connections[name]), name
        channel.sendall(frame(6, 0, 0, b"12345678"))
        read_until(channel, b"12345678")


@pytest.mark.parametrize(
    "start",
    [b"GET /health HTTP/1.1\r\na: ", post(INFER, b"", 10**6), post("/none", b"", 10**6)],
    ids=["head", "body", "unread body"],
)
def test_a_trickle_buys_no_time(stingy, start):
    def is_cut_off():
        try:
            connection.sendall(b"a")
        except ConnectionError:
            return True

    with connect(stingy) as connection:
        connection.sendall(start)
        wait_until(is_cut_off)


def test_a_client_that_does_not_read_is_let_go(stingy):
    with connect(stingy) as connection:
        connection.sendall(post("/predict/filler", b"30000000"))
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not connections_of(stingy))
        assert len(until_closed(connection)) < 30_000_000


def test_connections_are_counted_and_metrics_stay_in_reach(stingy):
    wait_until(lambda: not connections_of(stingy))
    with ExitStack() as stack:
        for _ in range(CONNECTIONS):
            channel = stack.enter_context(connect(stingy, "gRPC"))
            channel.sendall(PREFACE)
            assert channel.recv(9)
        assert b"as many connections" in reply_to(stingy, b"")
        assert reply_to(stingy, PREFACE, "gRPC") == b""
        assert b" 200 " in reply_to(stingy, b"GET /health HTTP/1.0\r\n\r\n", "Metrics")
        page = reply_to(stingy, b"GET /metrics HTTP/1.0\r\n\r\n", "Metrics")
        assert b"inferry_connections_refused_total 2.0" in page
        wait_until(lambda: f"refused: the limit is {CONNECTIONS}." in stingy.log.read_text())
    wait_until(lambda: b" 200 " in reply_to(stingy, b"GET /health HTTP/1.0\r\n\r\n"))


@pytest.mark.parametrize("path", [INFER, "/v1/models/m:predict"])
def test_unfinished_bodies_share_one_budget(patient, path):
    """This one is over it alone. The next, which is not, finds that all was given back."""
    reply = reply_to(patient, post(path, bytes(HELD_BYTES + (1 << 20)), 60 << 20))
    assert reply.startswith(b"HTTP/1.1 503")
    assert b"fill a quarter" in reply
    with connect(patient) as connection:
        connection.sendall(post(path, b"x" * (2 << 20)))
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_so_do_messages_and_unread_responses(stingy):
    with connect(stingy, "gRPC") as channel:
        channel.sendall(PREFACE + call(1, "ModelInfer") + frame(0, 0, 1, b"\0\x7f\0\0\0"))
        channel.sendall(frame(0, 0, 1, bytes(1 << 20)) * (1 + (HELD_BYTES >> 20)))
        read_until(channel, b"fill a quarter")
        channel.sendall(fill_call(3, HELD_BYTES // 3))
        read_until(channel, bytes(100))
        channel.sendall(call(5, "ServerLive"))
        read_until(channel, frame(3, 0, 5, b"\0\0\0\7"))


@pytest.mark.parametrize("port", ["Ready", "Metrics"])
def test_a_head_is_bounded(server, port):
    start, end = b"GET /health HTTP/1.0\r\na: ", b"\r\n\r\n"
    fits = start.ljust(limits.HEAD_BYTES - len(end), b"a")
    assert reply_to(server, fits + end, port).startswith(b"HTTP/1.1 200")
    for endless in (fits + b"a" * len(end), b"GET /".ljust(limits.HEAD_BYTES, b"a")):
        assert reply_to(server, endless, port).startswith(b"HTTP/1.1 431")


def test_so_are_trailers(server):
    start = b"POST /predict/same HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\n1\r\n0\r\na: "
    assert reply_to(server, start.ljust(2 * limits.HEAD_BYTES, b"a")).startswith(b"HTTP/1.1 431")


def test_a_length_may_have_any_number_of_zeros(server):
    sent = b"POST /predict/same HTTP/1.0\r\ncontent-length: %b1\r\n\r\n7" % (b"0" * 5000)
    assert reply_to(server, sent).endswith(b"\r\n\r\n7")


@pytest.mark.parametrize(
    "asked",
    [b"GET /v2/health/live HTTP/1.1\r\n\r\n", post(INFER, b"{}")],
    ids=["ASGI", "short cut"],
)
def test_requests_sent_ahead_wait_in_the_socket(stingy, asked):
    process, sent = psutil.Process(stingy.process.pid), 0
    before = peak = process.memory_info().rss
    with connect(stingy) as connection, suppress(ConnectionError, TimeoutError):
        connection.settimeout(0.5)
        while sent < 200 << 20 and peak - before < 100 << 20:
            connection.sendall(asked * 10_000)
            sent, peak = sent + len(asked) * 10_000, max(peak, process.memory_info().rss)
    assert peak - before < 100 << 20
    assert sent < 200 << 20


@pytest.mark.parametrize(
    ("method", "most"),
    [("ServerLive", 64 << 10), ("ModelConfig", 16 << 20), ("ModelInfer", 2**31 - 1)],
)
def test_a_long_message_is_refused_at_its_first_bytes(server, method, most):
    with connect(server, "gRPC") as channel:
        channel.sendall(PREFACE + call(1, method) + frame(0, 0, 1, struct.pack(">BI", 0, most + 1)))
        read_until(channel, b"The limit for messages is %d bytes" % most)


@pytest.mark.parametrize(
    ("path", "wrapper"),
    [
        ("/predict/same", "%s"),
        ("/predictions/same", "%s"),
        ("/v1/models/same:predict", '{"instances": [%s]}'),
    ],
)
def test_nesting(server, path, wrapper):
    def nested(depth):
        body, headers = wrapper % ("[" * depth + "]" * depth), {"content-type": "application/json"}
        return server.http.post(path, content=body, headers=headers)

    assert nested(limits.JSON_DEPTH).status_code == 200
    for depth in (limits.JSON_DEPTH + 1, 900, 10**5):
        assert "nested over 128 deep" in nested(depth).text


def test_instances_are_counted_and_need_not_fit_a_queue(server):
    def predict(count):
        return server.http.post("/v1/models/same:predict", json={"instances": [*range(count)]})

    assert predict(limits.TEXTS).json() == {"predictions": [*range(limits.TEXTS)]}
    for count in (limits.TEXTS + 1, 200_000):
        assert "the limit is 16384" in predict(count).json()["error"]


def test_strings_are_counted_where_no_shape_tells(server):
    body = {"inputs": [""] * (limits.TENSOR_STRINGS + 1)}
    assert "limit of 1048576" in server.http.post("/v1/models/text:predict", json=body).text


def test_a_form_s_fields_and_their_heads(server):
    for files, cause in (
        ({f"f{i}": b"" for i in range(limits.FORM_FIELDS + 1)}, "over 256 fields"),
        ({"a": (";" * limits.FORM_HEAD_BYTES, b"")}, "over 2048 bytes"),
    ):
        assert cause in server.http.post("/predictions/same", files=files).json()["message"]


def test_large_json_comes_back_the_same_by_every_route(server):
    x = np.arange(2 * 70_000, dtype=np.float32).reshape(2, -1)
    x[1, -3:] = np.nan, np.inf, -np.inf
    data = x.tolist()
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": data}
    for path, body, find in (
        (INFER, {"inputs": [tensor], "id": "null"}, lambda y: y["outputs"][0]["data"]),
        ("/v2/models/m/generate", {"x": data}, lambda y: y["y"]),
        ("/v1/models/m:predict", {"instances": data}, lambda y: y["predictions"]),
        ("/predictions/m", data, lambda y: y),
    ):
        reply = server.http.post(path, content=json.dumps(body))
        np.testing.assert_array_equal(np.ravel(find(reply.json())), x.ravel())
    data[1][5] = None
    reply = server.http.post(INFER, content=json.dumps({"inputs": [tensor]}))
    assert (reply.status_code, "at value 70005" in reply.text) == (400, True)


def test_a_low_limit_on_files_leaves_half_for_connections(monkeypatch):
    monkeypatch.setattr(connections, "_most_files", lambda: 256)
    assert connections.ConnectionLimit().maximum == 128


def test_json_of_too_many_parts_is_refused_before_it_is_built(server):
    reply = server.http.post("/predict/same", content=b"[%b[]]" % (b"[]," * limits.JSON_PARTS))
    assert (reply.status_code, "lists, objects and strings" in reply.text) == (413, True)
    brackets = '\\"[{' * limits.JSON_PARTS + "\\"
    assert server.http.post("/predict/same", json=brackets).json() == brackets


def test_large_metadata_fails_its_own_call_alone(server):
    headers = {":path": "/a", "content-type": "application/grpc", "big": "a" * limits.HEAD_BYTES}
    with connect(server, "gRPC") as channel:
        channel.sendall(PREFACE + frame(1, 5, 1, hpack.Encoder().encode(headers, huffman=False)))
        read_until(channel, b"The metadata is over the limit")
        channel.sendall(fill_call(3, 100))
        read_until(channel, bytes(400))


def test_what_is_not_grpc_gets_a_415(server):
    with connect(server, "gRPC") as channel:
        channel.sendall(PREFACE + frame(1, 5, 1, hpack.Encoder().encode(POST | {":path": "/"})))
        read_until(channel, b"415")


def test_a_call_ends_at_its_deadline(server):
    path = "/inference.GRPCInferenceService/ModelStreamInfer"
    headers = POST | {":path": path, "content-type": "application/grpc", "grpc-timeout": "50m"}
    with connect(server, "gRPC") as channel:
        channel.sendall(PREFACE + frame(1, 4, 1, hpack.Encoder().encode(headers)))
        read_until(channel, b"grpc-status\x014")


def test_large_tensors_cross_grpc_whole_beside_small_ones(tmp_path):
    graph = "(float[N] a, int8[M] b) => (int8[M] p, float[N] q, int8[M] r)"
    zoo.onnx_model(
        tmp_path, "m", graph + "{ p = Neg(b) q = Neg(a) r = Abs(b) }", "max_batch_size: 0"
    )
    inputs = {"b": np.int8([1, 2, 3]), "a": np.arange(9_000_000, dtype=np.float32)}
    with inferry_serving(tmp_path) as clients, clients.stream() as (send, receive):
        send("m", inputs)
        for result in (clients.infer("m", inputs), receive()):
            np.testing.assert_array_equal(result.as_numpy("q"), -inputs["a"])
            assert [result.as_numpy(name).tolist() for name in "pr"] == [[-1, -2, -3], [1, 2, 3]]
