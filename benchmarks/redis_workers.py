"""One Redis worker and four, on a model that sleeps 20 ms for a batch of at most 4."""

import asyncio
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import inferry


def sleep(items: list[int]) -> list[int]:
    time.sleep(0.02)
    return items


def through_redis() -> inferry.Batched[int, int]:
    return inferry.batched(sleep, max_batch_size=4, broker=os.environ["BROKER"])


@contextmanager
def running(command: list[str], ready: bytes) -> Iterator[None]:
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            next(line for line in process.stdout if ready in line)
            yield
        finally:
            process.terminate()


async def rate(function: inferry.Batched[int, int], callers: int, seconds: float = 2) -> float:
    async def call() -> int:
        count = 0
        while time.perf_counter() < began + seconds:
            count = await function.aio(count) + 1
        return count

    began = time.perf_counter()
    counts = await asyncio.gather(*(call() for _ in range(callers)))
    return sum(counts) / (time.perf_counter() - began)


def main(rounds: int = 3) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    os.environ["BROKER"] = f"redis://127.0.0.1:{port}"
    worker = [sys.executable, "-m", "inferry", "worker", f"{__file__}:remote"]
    rates: dict[object, list[float]] = {1: [], 4: [], "local": [], "lone": []}
    with running(["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""], b"Ready"):
        local, function = inferry.batched(sleep), through_redis()
        for count in (1, 4) * rounds:
            with ExitStack() as stack:
                for _ in range(count):
                    stack.enter_context(running(worker, b"Taking"))
                rates[count].append(asyncio.run(rate(function, 64)))
                rates["lone"].append(asyncio.run(rate(function, 1, 0.5)))
                rates["local"].append(asyncio.run(rate(local, 1, 0.5)))
    one, four, local_rate, lone = map(statistics.median, rates.values())
    print(f"One worker: {one:.0f} items/s. Four: {four:.0f}, which is {four / one:.2f}x.")
    print(f"A lone call takes {1e3 / lone - 1e3 / local_rate:.1f} ms more than in one process.")


if __name__ == "__main__":
    main()
else:
    remote = through_redis()
