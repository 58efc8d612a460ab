"""What the spool costs: a round trip, sitting idle, a long backlog, and taking over."""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import psutil

ECHO = [sys.executable, "-m", "inferry", "serve", "--echo", "--http-port", "0", "--spool"]
TIMED = 4000  # requests of a backlog


@contextmanager
def serving(root: Path) -> Iterator[psutil.Popen]:
    with psutil.Popen([*ECHO, root], stdout=subprocess.PIPE) as server:
        try:
            next(line for line in server.stdout if b"curl" in line)
            yield server
        finally:
            server.kill()


def wait_for(condition: Callable[[], object], pause: float = 0.0002) -> float:
    while not condition():
        time.sleep(pause)
    return time.perf_counter()


def round_trip(root: Path) -> str:
    times = []
    with serving(root):
        for number in range(200):
            time.sleep(0.013)
            began = time.perf_counter()
            (root / f"requests/{number}.request").write_text("A ferry is")
            times.append(1e3 * (wait_for((root / f"requests/{number}.back").exists) - began))
    p99 = statistics.quantiles(times, n=100)[-1]
    return f"median {statistics.median(times):.1f} ms, p99 {p99:.1f} ms"


def idle_share(server: psutil.Popen, seconds: float = 15) -> str:
    time.sleep(1)
    before = sum(server.cpu_times()[:2])
    time.sleep(seconds)
    return f"{(sum(server.cpu_times()[:2]) - before) / seconds:.2%} of a core"


def idle(root: Path) -> str:
    with serving(root) as server:
        return idle_share(server)


def fill(root: Path, count: int, ending: str) -> None:
    (root / "requests").mkdir()
    for number in range(count):
        (root / f"requests/{number:06}.{ending}").write_text("A ferry is")
    os.sync()  # or the answers would wait for the disk to take all these


def idle_among_answers(root: Path) -> str:
    fill(root, 100_000, "back")
    with serving(root) as server:
        return idle_share(server)


def backlog(count: int) -> Callable[[Path], str]:
    def measure(root: Path) -> str:
        fill(root, count, "request")
        marks, clocks = range(0, TIMED + 1, TIMED // 10), []
        with serving(root) as server:
            began = time.perf_counter()
            for mark in marks:
                now = wait_for((root / f"requests/{mark:06}.back").exists, pause=0.005)
                clocks.append((now, sum(server.cpu_times()[:2])))
        wall, cpu = (
            1e3 * statistics.median(b - a for a, b in pairwise(readings)) / marks.step
            for readings in zip(*clocks, strict=True)
        )
        return f"{wall:.2f} ms each, {cpu:.2f} of CPU, the first after {clocks[0][0] - began:.1f} s"

    return measure


def take_over(ending: signal.Signals) -> Callable[[Path], str]:
    def measure(root: Path) -> str:
        with serving(root) as victim, serving(root):
            [heartbeat] = root.glob(f"flags/*-{victim.pid}-*.hb.flag")
            began = time.perf_counter()
            victim.send_signal(ending)
            return f"{wait_for(lambda: not heartbeat.exists()) - began:.2f} s"

    return measure


CASES = {
    "round-trip": round_trip,
    "idle": idle,
    "idle-among-100k-answers": idle_among_answers,
    "backlog-5k": backlog(5000),
    "backlog-100k": backlog(100_000),
    "take-over-killed": take_over(signal.SIGKILL),
    "take-over-silent": take_over(signal.SIGSTOP),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    for name in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {CASES[name](Path(folder))}", flush=True)
