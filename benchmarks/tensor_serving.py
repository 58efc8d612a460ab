"""Inferry beside Triton, mosec and LitServe, on a trivial Python model. Needs wrk and h2load."""

import argparse
import compileall
import json
import re
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import real_triton
import zoo
from tritonclient.grpc import service_pb2

import inferry

ROUTE = "/v2/models/double/infer"
START_SECONDS = 180
X = np.arange(16, dtype=np.float32)
BODY = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 16], "data": X.tolist()}]}
MODEL = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        xs = [pb.get_input_tensor_by_name(each, "x").as_numpy() for each in requests]
        return [pb.InferenceResponse([pb.Tensor("y", x * 2)]) for x in xs]
"""
CONFIG = (
    'backend: "python" max_batch_size: 64 dynamic_batching {} instance_group { kind: KIND_CPU }'
)
CONFIG += zoo.XY.replace("-1", "16")


def write_script(folder: Path, body: object) -> None:
    """What `load_http` sends."""
    (folder / "post.lua").write_text(
        f"wrk.method = 'POST'; wrk.body = '{json.dumps(body)}'\n"
        "wrk.headers['Content-Type'] = 'application/json'"
    )


def write_workload(folder: Path) -> None:
    (zoo.folder(folder / "models", "double", CONFIG) / "1" / "model.py").write_text(MODEL)
    zoo.graph(folder / "double.onnx", zoo.times(2, "N, 16"))
    write_script(folder, BODY)
    request = service_pb2.ModelInferRequest(model_name="double", raw_input_contents=[X.tobytes()])
    request.inputs.add(name="x", datatype="FP32", shape=[1, 16])
    message = request.SerializeToString()
    (folder / "grpc.bin").write_bytes(struct.pack(">BI", 0, len(message)) + message)


def inferry_command(*arguments: object, ports: list[int]) -> list[str]:
    flags = [
        f"--{name}-port={port}"
        for name, port in zip(("http", "grpc", "metrics"), ports, strict=True)
    ]
    return [sys.executable, "-m", "inferry", "serve", *map(str, arguments), *flags]


@contextmanager
def started(name: str, folder: Path, peers: Path) -> Iterator[tuple[list[int], float]]:
    """Yields its ports, and the seconds from its start to its first right answer."""
    ports, environment = real_triton.free_ports(3), None
    peer = [peers / "bin/python", Path(__file__).parent / "peers" / f"with_{name.lower()}.py"]
    if name == "Triton":
        command, environment = real_triton.command(folder / "models", ports)
    elif name == "mosec":
        command = [*peer, "--address=127.0.0.1", f"--port={ports[0]}", "--log-level=error"]
    elif name == "LitServe":
        command = [*peer, str(ports[0])]
    elif name == "Inferry":
        command = inferry_command("--model-repository", folder / "models", ports=ports)
    else:
        command = inferry_command(folder / "double.onnx", ports=ports)
    with httpx.Client(trust_env=False) as http:

        def check() -> None:
            reply = http.post(f"http://127.0.0.1:{ports[0]}{ROUTE}", json=BODY)
            np.testing.assert_array_equal(
                reply.raise_for_status().json()["outputs"][0]["data"], 2 * X
            )

        with running(command, environment, check) as seconds:
            yield ports, seconds


@contextmanager
def running(command: list, environment: dict | None, check: Callable[[], None]) -> Iterator[float]:
    """Yields the seconds from a server's start until `check` first meets no HTTP error."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    began = time.perf_counter()
    process = psutil.Popen(command, env=environment, **quiet)
    try:
        while True:
            with suppress(httpx.HTTPError):
                check()
                break
            if process.poll() is not None or time.perf_counter() - began > START_SECONDS:
                raise RuntimeError(f"This gave no answer: {' '.join(map(str, command))}")
            time.sleep(0.01)
        seconds = time.perf_counter() - began
        time.sleep(1)
        yield seconds
    finally:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            process.terminate()
            for each in psutil.wait_procs(family, timeout=5)[1]:
                each.kill()


def load_http(folder: Path, port: int, connections: int, seconds: int, route: str = ROUTE) -> float:
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "-s", folder / "post.lua"]
    report = subprocess.check_output([*command, f"http://127.0.0.1:{port}{route}"], text=True)
    if "Non-2xx" in report:
        raise RuntimeError(report)
    return float(re.search(r"Requests/sec: +([\d.]+)", report)[1])


def load_grpc(folder: Path, ports: list[int], seconds: int) -> float:
    """h2load can't see a call's status, so the server is asked whether any failed."""
    command = ["h2load", "-c4", "-m16", f"-D{seconds}", "-d", folder / "grpc.bin"]
    command += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    url = f"http://127.0.0.1:{ports[1]}/inference.GRPCInferenceService/ModelInfer"
    report = subprocess.check_output([*command, url], text=True)
    answered, data = (int(re.search(p, report)[1]) for p in (r"(\d+) succeeded", r"\((\d+)\) data"))
    if data < X.nbytes * answered:
        raise RuntimeError(report)
    return answered / seconds


def measure(name: str, folder: Path, ports: list[int], seconds: int) -> list[float]:
    figures = [load_http(folder, ports[0], connections, seconds) for connections in (1, 64)]
    if name in ("Inferry", "Triton"):
        figures.append(load_grpc(folder, ports, seconds))
        with ThreadPoolExecutor() as pool:
            http = pool.submit(load_http, folder, ports[0], 64, seconds)
            grpc = pool.submit(load_grpc, folder, ports, seconds)
            figures += [http.result(), grpc.result()]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="an environment with mosec and LitServe")
    parser.add_argument("--servers", nargs="+", default=["Inferry", "Triton", "mosec", "LitServe"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2)
    args = parser.parse_args()
    # pip has compiled the peers, but it leaves an editable install as it is.
    compileall.compile_dir(inferry.__path__[0], quiet=1)
    runs = {name: [] for name in args.servers}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_workload(folder)
        onnx_starts = []
        for _ in range(args.rounds):
            # One at a time, since some poll while they are idle.
            for name in args.servers:
                with started(name, folder, args.peers) as (ports, start):
                    runs[name].append([start, *measure(name, folder, ports, args.seconds)])
            with started("ONNX", folder, args.peers) as (_, start):
                onnx_starts.append(start)
    titles = ("Start, s", "HTTP, 1", "HTTP, 64", "gRPC, 64", "Both: HTTP", "Both: gRPC")
    print(f"{'Requests/s':12}", *(f"{title:>11}" for title in titles))
    medians = {
        name: [*map(statistics.median, zip(*rows, strict=True))] for name, rows in runs.items()
    }
    if {"Inferry", "Triton"} <= medians.keys():
        medians["Over Triton"] = [
            a / b for a, b in zip(medians["Inferry"], medians["Triton"], strict=True)
        ]
    for name, figures in medians.items():
        print(f"{name:12}", *(f"{each:11.{2 if each < 100 else 0}f}" for each in figures))
    print(
        f"A small ONNX model gives its first answer after {statistics.median(onnx_starts):.2f} s."
    )


if __name__ == "__main__":
    main()
