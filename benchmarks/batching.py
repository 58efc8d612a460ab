"""`inferry.batched` beside the libraries batched and service-streamer, each at its best wait."""

import argparse
import asyncio
import contextlib
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
import uvloop
from batchers import CALLERS

import inferry

WAITS = (0.01, 0.1, 1, 5)  # milliseconds
PEERS = {
    "threads": ("batched", "service-streamer"),
    "tasks": ("batched", "batched-coroutine", "service-streamer"),
    "lone": ("batched", "service-streamer"),
    "tornado": ("batched", "service-streamer"),
}
TITLES = {
    "threads": "64 threads, calls/s",
    "tasks": "64 tasks, calls/s",
    "lone": "A lone call, ms",
    "tornado": "Tornado, 10 ms a batch, 64 connections: requests/s, and the mean batch",
}


async def load_tornado(port: int, seconds: float = 2) -> tuple[float, float]:
    sizes = []

    async def connection() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while time.perf_counter() < start + seconds:
            writer.write(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n")
            await reader.readuntil(b"\r\n\r\n")
            sizes.append(int((await reader.readuntil(b";"))[:-1]))
        writer.close()

    start = time.perf_counter()
    await asyncio.gather(*(connection() for _ in range(CALLERS)))
    # A batch of n is reported n times.
    return len(sizes) / (time.perf_counter() - start), statistics.harmonic_mean(sizes)


def measure(workload: str, library: str, wait: float) -> tuple[float, ...]:
    command = [
        sys.executable,
        Path(__file__).with_name("batchers.py"),
        workload,
        library,
        str(wait),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            line = process.stdout.readline()
            return uvloop.run(load_tornado(int(line))) if workload == "tornado" else (float(line),)
        finally:
            process.kill()


def compare(workload: str, rounds: int) -> None:
    entries = [("inferry", 0), *((peer, wait) for peer in PEERS[workload] for wait in WAITS)]
    runs = [[measure(workload, *entry) for entry in entries] for _ in range(rounds)]
    medians = {
        entry: [statistics.median(figures) for figures in zip(*results, strict=True)]
        for entry, *results in zip(entries, *runs, strict=True)
    }
    print(f"\n{TITLES[workload]}")
    best, ours = min if workload == "lone" else max, medians["inferry", 0][0]
    for library in ("inferry", *PEERS[workload]):
        entry = best((each for each in entries if each[0] == library), key=medians.get)
        figures = "".join(f"{figure:12.{3 if figure < 9 else 0}f}" for figure in medians[entry])
        ratio = medians[entry][0] / ours if workload == "lone" else ours / medians[entry][0]
        note = "" if library == "inferry" else f"   at {entry[1]} ms; Inferry is {ratio:.2f}x"
        print(f"  {library:20}{figures}{note}", flush=True)


async def watch_memory(calls: int = 1_000_000) -> None:
    """Every call has a timeout. Most would have had an hour, and one in ten has a millisecond."""

    @inferry.batched
    def model(items):
        time.sleep(0.001)
        return items

    async def caller(count: int) -> None:
        for i in range(count):
            with contextlib.suppress(TimeoutError):
                await model.aio(bytes(1000), timeout=3600 if i % 10 else 0.001)

    sizes = []
    for _ in range(10):
        await asyncio.gather(*(caller(calls // 10 // 100) for _ in range(100)))
        sizes.append(f"{psutil.Process().memory_info().rss / 1e6:.1f}")
    print(f"\nMB after each tenth of {calls} calls, {model.stats().timed_out} of which timed out")
    print(" ", *sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for workload in PEERS:
        compare(workload, args.rounds)
    asyncio.run(watch_memory())


if __name__ == "__main__":
    main()
