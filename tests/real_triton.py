"""Running the `tritonserver` that comes in NVIDIA's pytriton wheel. `make` installs it."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ENVIRONMENT = Path(sys.prefix, "triton")
HOME = Path(sysconfig.get_path("purelib", vars={"base": ENVIRONMENT}), "pytriton", "tritonserver")
STUB = HOME / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def command(repository, ports):
    """And its environment."""
    if not (HOME / "backends" / "python" / STUB.name).exists():
        shutil.copy(STUB, HOME / "backends" / "python")
    words = [HOME / "bin" / "tritonserver", f"--model-repository={repository}"]
    words += [f"--backend-directory={HOME / 'backends'}", f"--cache-directory={HOME / 'caches'}"]
    words += [
        "--allow-gpu-metrics=false",
        "--exit-timeout-secs=5",
        "--log-info=false",
        "--log-warning=false",
    ]
    for name, port in zip(("http", "grpc", "metrics"), ports, strict=True):
        words += [f"--{name}-address=127.0.0.1", f"--{name}-port={port}"]
    environment = {
        **os.environ,
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        "PATH": f"{ENVIRONMENT / 'bin'}{os.pathsep}{os.environ['PATH']}",
    }
    return words, environment


@contextmanager
def running(repository, *flags):
    """Yields the addresses of HTTP, gRPC and the metrics."""
    ports = free_ports(3)
    words, environment = command(repository, ports)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([*words, *flags], env=environment) as process:
        try:
            while True:
                assert process.poll() is None, "tritonserver ended"
                with suppress(OSError), opener.open(f"http://127.0.0.1:{ports[0]}/v2/health/ready"):
                    break
                time.sleep(0.05)
            yield [f"127.0.0.1:{port}" for port in ports]
        finally:
            process.terminate()  # so that it removes its shared memory
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)
            process.kill()
