"""Eight clients over six models with room for two, kills, cancellations and a memory cap."""

import itertools
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random

import httpx
import psutil
import tiny
import zoo
from support import Served, serving

from inferry.core import machine
from soak.ledger import Verdict

BUDGET, CLIENTS, PATIENCE = 800_000_000, 8, 60
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CHECKPOINTS = {"smol": tiny.SMOLLM, "twin": tiny.SMOLLM, "gpt2": tiny.GPT2}
CHECKPOINTS |= {"embed": tiny.MINILM, "classify": CLASSIFIER}
TEXTS = [tiny.PROSE[start : start + length] for start, length in ((0, 40), (90, 400), (300, 1500))]


def ask(http: httpx.Client, model: str, text: str, seconds: float = PATIENCE) -> object:
    """Returns what must be the same each time."""
    path, body, field = (
        "/v1/completions",
        {"prompt": text, "max_tokens": 24, "temperature": 0},
        "choices",
    )
    if model in ("embed", "classify"):
        path = "/v1/embeddings" if model == "embed" else "/v1/classify"
        body, field = {"input": [text] * 8}, "data"
    if model == "worker":
        path, body, field = "/v2/models/worker/generate", {"x": [len(text)]}, "y"
    else:
        body["model"] = model
    return http.post(path, json=body, timeout=seconds).raise_for_status().json()[field]


@contextmanager
def memory_cap() -> Iterator[Path | None]:
    """A control group inside this process's own, if the system lets it make one."""
    for parent in machine._cgroups("memory"):
        group = parent / f"inferry-soak-{os.getpid()}"
        if (parent / "cgroup.procs").exists():
            break
    try:
        group.mkdir()
        limit = next(
            file for x in ("max", "limit_in_bytes") if (file := group / f"memory.{x}").exists()
        )
        limit.write_text(str(BUDGET))
    except (OSError, StopIteration):
        limit = None
    try:
        yield limit and group
    finally:
        with suppress(OSError):
            group.rmdir()


class Swapping:
    def __init__(self, server: Served, seconds: float, seed: int) -> None:
        self._server, self._seed = server, seed
        self._cases = list(itertools.product([*CHECKPOINTS, "worker"], TEXTS))
        self._expected = {case: ask(server.http, *case) for case in self._cases}
        self._end = time.monotonic() + seconds
        self._killed = 0.0
        self.outcomes, self.waits, self.peak = Counter[str](), list[float](), 0

    def client(self, number: int) -> None:
        """The first two never let their models fall idle."""
        rng = Random(f"{self._seed} {number}")
        with httpx.Client(base_url=self._server.url, trust_env=False) as http:
            while (began := time.monotonic()) < self._end:
                case = self._cases[3 * number] if number < 2 else rng.choice(self._cases)
                leaves = number >= 2 and rng.random() < 0.2
                try:
                    answer = ask(http, *case, rng.uniform(0.01, 1) if leaves else PATIENCE)
                    outcome = "right" if answer == self._expected[case] else "wrong"
                    self.waits.append(time.monotonic() - began)
                except httpx.TimeoutException:
                    outcome = "left" if leaves else "starved"
                except httpx.HTTPError as error:
                    is_excused = case[0] == "worker" and self._killed > began - 6
                    outcome = (
                        "excused"
                        if is_excused
                        else f"failed: {getattr(error, 'response', error)!r}"
                    )
                self.outcomes[outcome] += 1

    def watch(self) -> None:
        pid = self._server.process.pid
        while (now := time.monotonic()) < self._end:
            self.peak = max(self.peak, machine.resident_bytes(pid))
            for worker in psutil.Process(pid).children() if now > self._killed + 15 else ():
                with suppress(psutil.NoSuchProcess):
                    self._killed = now
                    worker.kill()
                    self.outcomes["kills"] += 1
            time.sleep(0.01)


def run(folder: Path, seconds: float, seed: int) -> list[Verdict]:
    zoo.python(folder / "swapped", "worker", "scale", zoo.SCALE)
    arguments = [f"{name}={source}" for name, source in CHECKPOINTS.items()]
    arguments += ["--on-demand", "--max-loaded-models=2", f"--memory-budget={BUDGET}"]
    arguments += ["--precision=int8", f"--model-repository={folder / 'swapped'}"]
    with (
        memory_cap() as group,
        (folder / "swapping.log").open("w") as log,
        serving(*arguments, "--grpc-port=0", "--metrics-port=0", stderr=log) as server,
    ):
        if group:
            (group / "cgroup.procs").write_text(str(server.process.pid))
        world = Swapping(server, seconds, seed)
        (watcher := threading.Thread(target=world.watch)).start()
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(world.client, range(CLIENTS)))
        watcher.join()
        loads = server.metric("inferry_model_loads_total")
    outcomes = world.outcomes
    faults = outcomes.keys() - {"right", "left", "excused", "kills"}
    cap = "in a control group of that size" if group else "with NO control group, which needs root"
    return [
        Verdict("swapping: answers", not faults and outcomes["right"] > 0, str(dict(outcomes))),
        Verdict(
            "swapping: waits",
            loads > 12,
            f"at most {max(world.waits):.1f} s, over {loads:.0f} loads",
        ),
        Verdict(
            "swapping: memory",
            world.peak <= BUDGET,
            f"{world.peak / 1e6:.0f} of {BUDGET / 1e6:.0f} MB, {cap}",
        ),
    ]
