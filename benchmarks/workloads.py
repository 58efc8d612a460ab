"""The workloads, and timing several contenders on them in turns."""

import gc
import json
import os
import random
import statistics
import subprocess
import time
import timeit
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import inferry

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Generates greedily from the prompts with no early stop, and returns the seconds taken.
Contender = Callable[[list[list[int]], int], float]
Call = Callable[[], object]

_random = random.Random(0)


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int
    prompt_tokens: int
    new_tokens: int
    vocabulary: int = 40_000

    @property
    def counted_tokens(self) -> int:
        return self.streams * (self.new_tokens if self.new_tokens > 1 else self.prompt_tokens)

    def fresh_prompts(self) -> list[list[int]]:
        """Never the same twice, so that no one's prefix cache helps."""
        ids = range(100, self.vocabulary)
        return [_random.choices(ids, k=self.prompt_tokens) for _ in range(self.streams)]


ONE_STREAM = Workload("one stream", 1, 32, 128)
SIXTEEN_STREAMS = Workload("16 streams", 16, 64, 64)
PREFILL = Workload("prefill", 1, 512, 1)
LONG_CONTEXT = Workload("long context", 1, 2048, 128)


def in_process(generator: "inferry.Generator", **options: object) -> Contender:
    options |= {"temperature": 0, "ignore_eos": True}

    def run(prompts: list[list[int]], new_tokens: int) -> float:
        start = time.perf_counter()
        answers = generator.generate(prompts, max_tokens=new_tokens, **options)
        seconds = time.perf_counter() - start
        assert all(len(each.token_ids) == new_tokens and not each.cached_tokens for each in answers)
        return seconds

    return run


def worker(stack: ExitStack, python: object, peer: str, model: object, threads: int) -> Contender:
    """A peer in a process of its own, which that Python runs."""
    command = map(str, [python, Path(__file__).parent / "peers/worker.py", peer, model, threads])
    process = stack.enter_context(
        subprocess.Popen([*command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )

    def run(prompts: list[list[int]], new_tokens: int) -> float:
        print(json.dumps([prompts, new_tokens]), file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return run


def race(
    contenders: Mapping[str, Contender],
    workload: Workload,
    rounds: int,
    warm_up: Workload | None = None,
) -> dict[str, float]:
    """Each contender's median tokens/s, prefill time included, after a round to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for each in [warm_up or workload] + [workload] * rounds:
        for name, run in contenders.items():
            time.sleep(0.25)  # for the last contender's threads to stop spinning
            seconds[name].append(run(each.fresh_prompts(), each.new_tokens))
    return {
        name: workload.counted_tokens / statistics.median(times[1:])
        for name, times in seconds.items()
    }


def call_medians(ways: Mapping[str, Call], rounds: int = 12, calls: int = 6) -> dict[str, float]:
    """Each way's median call in milliseconds. In a round, each makes one more to warm up."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, call in ways.items():
            time.sleep(0.25)  # for the last one's threads to stop spinning
            call()
            times[name] += timeit.repeat(call, gc.enable, number=1, repeat=calls)
    return {name: statistics.median(each) * 1e3 for name, each in times.items()}
