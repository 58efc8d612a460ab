"""How time and memory grow with a request, and what a request at or past a limit costs.

Meanwhile a health check is sent every few milliseconds, and the slowest is reported.
"""

import argparse
import gzip
import http.client
import json
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import grpc
import psutil
import tiny
import zoo
from support import Served, serving
from tritonclient.grpc import service_pb2

Send = Callable[[Served], object]  # returns the status
GRAPHS = {
    "m": zoo.times(1, "N, M"),
    "sum": "(float[N, M] x) => (float[1, 1] y) { y = ReduceSum(x) }",
    "text": "(string[N, M] x) => (string[N, M] y) { y = Identity(x) }",
}
MOST = (64 << 20) - 200  # what the largest body has room for


def raw(sent: bytes) -> Send:
    """The last response's status. The last request must ask to close."""

    def send(server: Served) -> object:
        with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
            writer = threading.Thread(target=write, args=[connection])
            writer.start()
            status = b"?"
            with suppress(ConnectionError):
                while part := connection.recv(1 << 20):
                    if (at := part.rfind(b"HTTP/1.1 ")) >= 0:
                        status = part[at + 9 : at + 12]
            writer.join()
        return status.decode()

    def write(connection: socket.socket) -> None:
        with suppress(ConnectionError):
            connection.sendall(sent)

    return send


def request(path: str, body: bytes, lines: str = "connection: close\r\n") -> bytes:
    return f"POST {path} HTTP/1.1\r\n{lines}content-length: {len(body)}\r\n\r\n".encode() + body


def post(path: str, body: bytes | dict, lines: str = "") -> Send:
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return raw(request(path, content, f"connection: close\r\n{lines}"))


def listed(item: bytes, count: int) -> bytes:
    return b"[%b%b]" % ((item + b",") * (count - 1), item)


def tensor(data: bytes, *shape: int, datatype: bytes = b"FP32") -> bytes:
    head = b'{"inputs":[{"name":"x","datatype":"%b","shape":[%d,%d],' % (datatype, *shape)
    return head + b'"data":%b}]}' % data


def infer(model: str, body: bytes, lines: str = "") -> Send:
    return post(f"/v2/models/{model}/infer", body, lines)


def instances(model: str, rows: bytes) -> Send:
    return post(f"/v1/models/{model}:predict", b'{"instances":%b}' % rows)


def complete(**fields: object) -> Send:
    body = {"model": "llama", "prompt": "a", "max_tokens": 8, "ignore_eos": True, "seed": 0}
    return post("/v1/completions", body | fields)


def in_chunks(count: int) -> Send:
    head = b"POST /predict/size HTTP/1.1\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n"
    return raw(head + b"1\r\n \r\n" * count + b"2\r\n[]\r\n0\r\n\r\n")


def sent_ahead(count: int) -> Send:
    path, body = "/v2/models/m/infer", tensor(b"[1]", 1, 1)
    return raw(request(path, body, "") * count + request(path, body))


def over_grpc(model: str, datatype: str, count: int, item: bytes, messages: int = 1) -> Send:
    described = {"name": "x", "datatype": datatype, "shape": [1, count]}
    message = service_pb2.ModelInferRequest(
        model_name=model, inputs=[described], raw_input_contents=[item * count]
    ).SerializeToString()

    def send(server: Served) -> object:
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(server.address("gRPC"), options) as channel:
            method = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
            replies = map(
                service_pb2.ModelStreamInferResponse.FromString, method(iter([message] * messages))
            )
            return "error" if any([each.error_message for each in replies]) else "OK"  # noqa: C419

    return send


STOPS = [f"{'a' * 254}{n:02}" for n in range(16)]
A = {str(tiny.tokenizer().convert_tokens_to_ids("a")): 100}  # so each stop string nearly matches
GROWTH: dict[str, tuple[int, Callable[[int], Send]]] = {
    "JSON values, in and out": (150_000, lambda n: infer("m", tensor(listed(b"0.12345", n), 1, n))),
    "NaN values": (150_000, lambda n: infer("m", tensor(listed(b"NaN", n), 1, n))),
    "Rows of two": (20_000, lambda n: instances("m", listed(b"[1,2]", n))),
    "Named rows": (20_000, lambda n: instances("m", listed(b'{"x":[1,2]}', n))),
    "Rows, the last ragged": (150_000, lambda n: instances("m", listed(b"[1,2]", n)[:-4] + b"]]")),
    "Strings in JSON": (
        50_000,
        lambda n: infer("text", tensor(listed(b'"ab"', n), 1, n, datatype=b"BYTES")),
    ),
    "Escapes beside a NaN": (500_000, lambda n: instances("size", b'[[NaN,"%b"]]' % (rb"\"" * n))),
    "Lists 100 deep": (500, lambda n: post("/predict/size", listed(b"[" * 100 + b"]" * 100, n))),
    "Function instances": (1600, lambda n: instances("size", listed(b"[]", n))),
    "Chunks of one byte": (50_000, in_chunks),
    "Requests sent ahead": (500, sent_ahead),
    "gRPC values": (1_000_000, lambda n: over_grpc("m", "FP32", n, bytes(4))),
    "gRPC strings": (50_000, lambda n: over_grpc("text", "BYTES", n, struct.pack("<I", 1) + b"a")),
    "Messages of a gRPC stream": (500, lambda n: over_grpc("m", "FP32", 1, bytes(4), n)),
    "Prompts": (100, lambda n: complete(prompt=["a"] * n)),
    "n": (12, lambda n: complete(n=n, max_tokens=32)),
    "Streamed tokens": (300, lambda n: complete(max_tokens=n, stream=True, logit_bias=A)),
    "The same, with 16 long stops": (
        300,
        lambda n: complete(max_tokens=n, stream=True, logit_bias=A, stop=STOPS),
    ),
    "Texts to embed": (
        500,
        lambda n: post("/v1/embeddings", {"model": "bert", "input": ["a"] * n}),
    ),
}
EXTREMES: dict[str, Callable[[], Send]] = {
    "64 MiB of floats": lambda: infer("sum", tensor(listed(b"0.12345", MOST // 8), 1, MOST // 8)),
    "The same, sent back": lambda: infer("m", tensor(listed(b"0.12345", MOST // 8), 1, MOST // 8)),
    "64 MiB of zeros": lambda: infer("sum", tensor(listed(b"0", MOST // 2), 1, MOST // 2)),
    "16 MiB of empty lists": lambda: post("/predict/size", listed(b"[]", 5_500_000)),
    "A million empty lists": lambda: post("/predict/size", listed(b"[]", 1_000_000)),
    "A gRPC tensor of 250 MB": lambda: over_grpc("sum", "FP32", 62_500_000, bytes(4)),
    "15 texts of 1 MB to embed": lambda: post(
        "/v1/embeddings", {"model": "bert", "input": ["1,2," * 250_000] * 15, "truncate": True}
    ),
    "A chat of 200,000 messages": lambda: post(
        "/v1/chat/completions",
        {"model": "llama", "messages": [{"role": "user", "content": "a"}] * 200_000},
    ),
    "A body of 65 MiB": lambda: infer("m", bytes(65 << 20)),
    "One that inflates to 512 MiB": lambda: infer(
        "m", gzip.compress(bytes(512 << 20), 1), "content-encoding: gzip\r\n"
    ),
    "A head of 16 MiB": lambda: raw(b"GET /%b HTTP/1.0\r\n\r\n" % (b"a" * (16 << 20))),
    "JSON nested 8 million deep": lambda: post("/predict/size", b"[" * 8_000_000),
    "A shape of 2^60": lambda: infer("m", tensor(b"[1]", 2**30, 2**30)),
    "22 million strings": lambda: instances("text", listed(b'""', MOST // 3)),
    "33 million instances": lambda: instances("size", listed(b"0", MOST // 2)),
    "3 million prompts": lambda: complete(prompt=["a"] * 3_000_000),
    "3 million stop strings": lambda: complete(stop=["a"] * 3_000_000),
    "n of a billion": lambda: complete(n=10**9),
}


class Cost(NamedTuple):
    status: object
    milliseconds: float
    megabytes: float  # by which the server's resident memory rose
    slowest_check: float


def measure(server: Served, send: Send) -> Cost:
    process, is_done, checks = psutil.Process(server.process.pid), threading.Event(), [0.0]

    def check() -> None:
        connection = http.client.HTTPConnection("127.0.0.1", server.http.base_url.port)
        while not is_done.wait(0.005):
            began = time.perf_counter()
            connection.request("GET", "/v2/health/live")
            connection.getresponse().read()
            checks.append(time.perf_counter() - began)
        connection.close()

    def weigh() -> None:
        while not is_done.wait(0.002):
            sizes.append(process.memory_info().rss)

    sizes = [process.memory_info().rss]
    watchers = [threading.Thread(target=each) for each in (check, weigh)]
    for watcher in watchers:
        watcher.start()
    began = time.perf_counter()
    try:
        status, seconds = send(server), time.perf_counter() - began
    finally:
        is_done.set()
        for watcher in watchers:
            watcher.join()
    return Cost(status, 1e3 * seconds, (max(sizes) - sizes[0]) / 1e6, 1e3 * max(checks))


def typical(server: Served, send: Send) -> Cost:
    """The median time of three, and the most memory, since what was freed may be kept."""
    costs = sorted((measure(server, send) for _ in range(3)), key=lambda each: each.milliseconds)
    return costs[1]._replace(megabytes=max(each.megabytes for each in costs))


def models_in(folder: Path) -> list[object]:
    (folder / "app.py").write_text("def size(items):\n    return list(map(len, items))\n")
    return [
        *(zoo.graph(folder / f"{name}.onnx", text) for name, text in GRAPHS.items()),
        f"{folder}/app.py:size",
        tiny.save(tiny.model(max_position_embeddings=4096), folder / "llama"),
        tiny.save(tiny.model("bert", ""), folder / "bert"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases that have one of these")
    words = parser.parse_args().words or [""]
    chosen = {name for name in (*GROWTH, *EXTREMES) if any(word in name for word in words)}
    with tempfile.TemporaryDirectory() as folder, serving(*models_in(Path(folder))) as server:
        print(
            "| Of | Usual | Status | ms | ms at 10x | Ratio | MB | MB at 10x | Slowest check, ms |"
        )
        print("|---" * 9 + "|")
        for name, (size, make) in GROWTH.items():
            if name in chosen:
                usual, large = (typical(server, make(n)) for n in (size, 10 * size))
                print(
                    f"| {name} | {size:,} | {large.status} | {usual.milliseconds:.0f} "
                    f"| {large.milliseconds:.0f} | {large.milliseconds / usual.milliseconds:.1f} "
                    f"| {usual.megabytes:.0f} | {large.megabytes:.0f} "
                    f"| {large.slowest_check:.0f} |",
                    flush=True,
                )
        print("\n| Request | Status | ms | MB | Slowest check, ms |\n" + "|---" * 5 + "|")
        for name, make_extreme in EXTREMES.items():
            if name in chosen:
                status, *figures = measure(server, make_extreme())
                print(f"| {name} | {status} |", *(f"{each:.0f} |" for each in figures), flush=True)


if __name__ == "__main__":
    main()
