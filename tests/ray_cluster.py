"""A Ray cluster on this machine, in a network namespace that has nothing but loopback.

Left to itself, Ray contacts addresses outside the machine. Run as a program, this file holds the
namespace open, starts the nodes, and relays a loopback port outside it to Serve's within.
"""

import asyncio
import fcntl
import json
import os
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

ADDRESS = "127.0.0.1:6379"
PORT = 8000
URL = f"http://127.0.0.1:{PORT}"

_SERVE = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
_IS_ROOT = os.geteuid() == 0
UNSHARE = ["unshare", "--net", *([] if _IS_ROOT else ["--user", "--map-root-user"])]
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP


def can_isolate():
    has_tools = shutil.which("unshare") and shutil.which("nsenter")
    return has_tools and not subprocess.run([*UNSHARE, "true"], capture_output=True).returncode


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            root = psutil.Process(process.pid)
            for each in [root, *root.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
    process.wait()


class Cluster:
    def __init__(self, stack):
        self._stack = stack
        # Not under pytest's folder, whose name is too long for Ray's sockets.
        self.home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray")))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or it asks for cloud metadata
        self.logs = self.home / "ray/session_latest/logs"
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
            "HOME": str(self.home),
            "RAY_TMPDIR": str(self.home),
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps it on loopback
            "RAY_memory_monitor_refresh_ms": "0",  # the rest of the machine is no business of its
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",  # on a busy machine, 5 is too few
            "RAY_health_check_period_ms": "500",  # finds a dead node sooner
            "RAY_raylet_start_wait_time_s": "180",
            "RAY_enable_worker_prestart": "0",
        }
        files = {"CONFIG_FILE_LOC": "cfg", "SERVER_STATE_BASE": "", "SERVER_STATE_FILE": "state"}
        files |= {f"{name}SOCKET_PATH": name[:1] + "s" for name in ("", "EXPORTER_", "METRICS_")}
        for name, file in files.items():
            self.env[f"RAY_SERVE_HAPROXY_{name}"] = str(self.home / file)
        self._nodes = 0
        outer = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._url = f"http://127.0.0.1:{outer.getsockname()[1]}"
        command = [*UNSHARE, sys.executable, __file__, str(outer.fileno())]
        self._holder = self._keep(command, pass_fds=[outer.fileno()])
        assert self._holder.stdout.readline() == "lo\n"

    def start(self, *command, env=None, **options):
        user = [] if _IS_ROOT else ["--user", "--preserve-credentials"]
        inside = ["nsenter", f"--target={self._holder.pid}", "--net", *user]
        return self._keep([*inside, *map(str, command)], env, **options)

    def add_node(self, cpus, env=None, **options):
        """Returns its number. The first is the head. The others' proxies take other ports."""
        self._nodes += 1
        ports = {"WORKER_PROXY_HTTP": 8100, "HAPROXY_STATS": 8400, "HAPROXY_METRICS": 9100}
        own = {f"RAY_SERVE_{name}_PORT": str(port + self._nodes) for name, port in ports.items()}
        env = self.env | own | (env or {})
        self._order(
            "add", env, {"num_cpus": cpus, "include_dashboard": False, "no_monitor": True} | options
        )
        return self._nodes - 1

    def remove_node(self, number):
        """With no warning, as when its machine fails."""
        self._order("remove", number)

    def deploy(self, config):
        """Returns once Serve has a route to each application, which may still be loading."""
        (self.home / "serve.yaml").write_text(json.dumps(config))
        run = ["run", self.home / "serve.yaml", "--address", ADDRESS, "--non-blocking"]
        assert self.start(*_SERVE, *run).wait() == 0
        routes = {each["route_prefix"] for each in config["applications"]}
        with self.client() as http:
            while not ((reply := http.get("/-/routes")).is_success and routes <= {*reply.json()}):
                time.sleep(0.1)

    def shut_down_serve(self):
        code = f"import ray.serve; ray.init({ADDRESS!r}); ray.serve.shutdown()"
        assert self.start(sys.executable, "-c", code).wait() == 0

    def client(self, **options):
        return httpx.Client(base_url=self._url, timeout=120, trust_env=False, **options)

    def _order(self, *words):
        print(json.dumps(words), file=self._holder.stdin, flush=True)
        assert "done\n" in self._holder.stdout

    def _keep(self, command, env=None, **options):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **options}
        process = subprocess.Popen(command, env=self.env | (env or {}), **options)
        self._stack.enter_context(process)
        self._stack.callback(kill_tree, process)
        return process


@contextmanager
def cluster():
    with ExitStack() as stack:
        yield Cluster(stack)


async def _relay(descriptor):
    async def pump(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
        writer.close()

    async def relay(reader, writer):
        try:
            replies, requests = await asyncio.open_connection("127.0.0.1", PORT)
        except OSError:
            writer.close()
        else:
            await asyncio.gather(pump(reader, requests), pump(replies, writer))

    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    await asyncio.start_server(relay, sock=socket.socket(fileno=descriptor))
    lines = Path("/proc/self/net/dev").read_text().splitlines()[2:]
    print(*(line.partition(":")[0].strip() for line in lines), flush=True)
    await asyncio.Future()


def _obey():
    from ray import cluster_utils

    made, nodes = cluster_utils.Cluster(), []

    def add(env, options):
        os.environ.update(env)
        nodes.append(made.add_node(**options, **({} if nodes else {"gcs_server_port": 6379})))

    def remove(number):
        for each in nodes[number].all_processes["raylet"]:
            kill_tree(each.process)
        made.remove_node(nodes[number], allow_graceful=False)

    for order, *arguments in map(json.loads, sys.stdin):
        {"add": add, "remove": remove}[order](*arguments)
        print("done", flush=True)


if __name__ == "__main__":
    threading.Thread(target=asyncio.run, args=[_relay(int(sys.argv[1]))], daemon=True).start()
    _obey()
