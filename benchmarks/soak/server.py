"""The server under test: starting it, commanding it, and seeing what it holds."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families
from sounds import WHISPER
from support import Served, serving

from inferry.tools.bench.client import Address, ClientConnection
from soak import functions, models
from soak.collector import SpanCounter, counting_spans

PATIENCE = 20  # seconds, after which a request has hung
_WORKERS = 2 * 3 + 2  # of each copy's Python models, and of the function
_GAUGES = ("_running", "_waiting", "_pending_request_count", "_cache_usage_ratio")


class Server:
    def __init__(self, served: Served, root: Path, collector: SpanCounter) -> None:
        self.root, self.process = root, psutil.Process(served.process.pid)
        self.collector, self.metric = collector, served.metric
        self.http, self.grpc = Address.parse(served.url, None), served.address("gRPC")
        self._popen = served.process
        # Only the calm models have been loaded so far.
        self._calm = {
            c for c in self.process.children() if "inferry.batching" not in str(c.cmdline())
        }

    async def ask(self, path: str, body: bytes | None = None) -> bytes:
        with closing(ClientConnection(self.http, PATIENCE)) as connection:
            return (await connection.send(self.http.request(path, body))).body

    async def load(self, name: str, *, afresh: bool = True) -> None:
        if name.endswith(models.ON_DEMAND):
            await self.ask(f"/console/unload/{name}", b"{}")  # as soon as it is idle
            await asyncio.sleep(0.5)  # or the load would only call that off
            await self.ask(f"/console/load/{name}", b"{}")
            return
        if afresh:
            os.utime(self.root / name / "config.pbtxt")
        await self.ask(f"/v2/repository/models/{name}/load", b"{}")

    async def unload(self, name: str) -> None:
        await self.ask(f"/v2/repository/models/{name}/unload", b"{}")

    def rough_workers(self) -> list[psutil.Process]:
        return [child for child in self.process.children() if child not in self._calm]

    async def comes_to_rest(self) -> str | None:
        """Says what is still going on, if it doesn't."""
        deadline = time.monotonic() + PATIENCE
        while (unrest := await self._unrest()) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        return unrest

    def stop(self) -> str | None:
        """Says what was wrong with its end, if anything was."""
        children = self.process.children(recursive=True)
        self._popen.terminate()
        with suppress(Exception):
            self._popen.wait(PATIENCE)
        if self._popen.returncode != 0:
            return f"its status after SIGTERM is {self._popen.returncode}"
        left = psutil.wait_procs(children, timeout=2)[1]
        return f"{len(left)} workers outlived it" if left else None

    async def _unrest(self) -> str | None:
        for family in text_string_to_metric_families((await self.ask("/metrics")).decode()):
            for name, labels, value, *_ in family.samples:
                if value and name.endswith(_GAUGES):
                    return f"{name} is {value:g} for {labels['model']}"
        if unsent := self.metric("inferry_spans_started_total") - self.collector.num_spans:
            return f"{unsent:g} spans were begun and haven't reached the collector"
        if (count := len(self.process.children())) != _WORKERS:
            return f"it has {count} workers, not {_WORKERS}"
        return None


@contextmanager
def started(folder: Path, answers: models.Answers, *, sabotage: bool) -> Iterator[Server]:
    (root := folder / "models").mkdir()
    models.write_repository(root, answers)
    models.write_config(folder / "inferry.toml", answers)
    arguments = [
        f"calm_function={functions.__file__}:{'sabotaged' if sabotage else 'in_thread'}",
        f"rough_function={functions.__file__}:in_workers",
        f"{functions.__file__}:census",
        *(f"{copy}_adapted={answers.folder / 'adapted'}" for copy in ("calm", "rough")),
        *(f"{copy}_transcriber={WHISPER}" for copy in ("calm", "rough")),
        f"--config={folder / 'inferry.toml'}",
        f"--model-repository={root}",
        "--model-control-mode=explicit",
        *(f"--load-model=calm_{kind}" for kind in models.IN_REPOSITORY),
        f"--precision={models.PRECISION}",
        f"--max-queue={models.QUEUE}",
        "--max-batch-size=16",
        "--trace-config=rate=5",
        "--trace-config=opentelemetry,bsp_schedule_delay=500",
    ]
    with (folder / "log").open("w") as log, counting_spans() as collector:
        arguments.append(f"--otlp-traces-endpoint=http://127.0.0.1:{collector.server_port}")
        with serving(*arguments, stderr=log) as served:
            yield Server(served, root, collector)
