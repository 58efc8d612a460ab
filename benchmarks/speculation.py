"""What speculation gains on real prompts, beside `speculate="off"` and llama.cpp's own."""

import argparse
import json
import socket
import statistics
import subprocess
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import speculation_prompts as prompts
from workloads import SMOLLM

import inferry
from inferry.tasks.calls import GenerationCall
from inferry.tasks.loading import capability_of

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FILE_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Workload(NamedTuple):
    rounds: list[list[str]]  # the questions that are asked together
    options: dict


class Timing(NamedTuple):
    tokens: list[list[int]]
    seconds: float
    first_token_seconds: float

    def rates(self) -> tuple[float, float]:
        """Tokens/s of the whole request, and after the first token."""
        count = sum(map(len, self.tokens))
        later = (count - 1) / (self.seconds - self.first_token_seconds)
        return count / self.seconds, later


Contender = Callable[[list[GenerationCall]], Timing]


def one_by_one(questions: list[str], **options: object) -> Workload:
    return Workload([[each] for each in questions], {"temperature": 0, **options})


WORKLOADS = {
    "editing": one_by_one(prompts.EDITS, max_tokens=160),
    "a typed record": one_by_one(prompts.RECORDS, max_tokens=120, json_schema=prompts.ORDER),
    "a tool call": one_by_one(
        prompts.CALLS,
        max_tokens=80,
        tools=prompts.TOOLS,
        tool_choice="required",
        parallel_tool_calls=False,
    ),
    "chat": one_by_one(prompts.CHATS[:3], max_tokens=96),
    "sampled chat": one_by_one(prompts.CHATS[3:6], max_tokens=96, temperature=0.7, seed=1),
    "16 streams": Workload([prompts.CHATS] * 3, {"temperature": 0, "max_tokens": 40}),
}


def in_process(generator: inferry.Generator) -> Contender:
    def run(calls: list[GenerationCall]) -> Timing:
        began = time.monotonic()
        with capability_of(generator).start(
            [x.prompts[0] for x in calls], calls[0].sampling
        ) as job:
            tokens = [each.token_ids for each in job.result()]
        return Timing(tokens, time.monotonic() - began, job.first_token_time - began)

    return run


def llama_server(stack: ExitStack, home: Path, flags: list[object]) -> Callable[[dict], Timing]:
    """It is timed by its own figures, so HTTP costs it nothing."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [home / "llama.cpp/build/bin/llama-server", "--host", "127.0.0.1", "--port", port]
    command += ["--offline", "--log-disable", "-c", 2048, "-np", 1, *flags]
    server = stack.enter_context(subprocess.Popen([*map(str, command)]))
    stack.callback(server.terminate)

    def post(body: dict) -> Timing:
        url, data = f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()
        with _LOOPBACK.open(url, data) as response:
            answer = json.load(response)
        first, later = (answer["timings"][key] / 1e3 for key in ("prompt_ms", "predicted_ms"))
        return Timing([answer["tokens"]], first + later, first)

    while server.poll() is None:
        with suppress(OSError):
            post({"prompt": "Hello", "n_predict": 8})
            return post
        time.sleep(0.5)
    raise RuntimeError(f"{command} ended")


def llama_cpp_modes(home: Path, precision: str, threads: int) -> dict[str, list[object]]:
    def file(model: str, kind: str) -> Path:
        return home / "models" / model / f"{kind}.gguf"

    short = ["--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 8]
    modes = {
        "off": [],
        "ngram-simple": ["--spec-type", "ngram-simple"],
        "ngram-simple 3,8": ["--spec-type", "ngram-simple", *short],
        "draft model": ["--spec-type", "draft-simple", "-md", file(SMOLLM, "Q8_0")],
    }
    common = ["-m", file(LARGE, FILE_TYPES[precision]), "-t", threads]
    return {mode: [*common, *flags] for mode, flags in modes.items()}


def compare(stack: ExitStack, precision: str, args: argparse.Namespace) -> None:
    ours = {}
    for mode, speculate in {"off": "off", "lookup": "lookup", "draft model": SMOLLM}.items():
        settings = {"precision": precision, "threads": args.threads, "speculate": speculate}
        generator = stack.enter_context(inferry.Generator(LARGE, **settings))
        generator.chat([{"role": "user", "content": "Count to ten."}], max_tokens=24)
        ours[mode] = in_process(generator)
    modes = llama_cpp_modes(args.peers, precision, args.threads) if args.peers else {}
    theirs = {mode: llama_server(stack, args.peers, flags) for mode, flags in modes.items()}

    for name in args.only or WORKLOADS:
        (rounds, options), rates = WORKLOADS[name], defaultdict(list)
        for questions in rounds:
            chats = [[{"role": "user", "content": each}] for each in questions]
            calls = [
                GenerationCall.of_chat(capability_of(generator), chat, options) for chat in chats
            ]
            timings = {("inferry", mode): run(calls) for mode, run in ours.items()}
            assert all(x.tokens == timings["inferry", "off"].tokens for x in timings.values())
            if (
                len(calls) == 1 and "tools" not in options
            ):  # it has no format for this model's calls
                body = {**options, "prompt": calls[0].prompts[0].tokens, "return_tokens": True}
                timings |= {("llama.cpp", mode): post(body) for mode, post in theirs.items()}
            for who, timing in timings.items():
                rates[who].append(timing.rates())
        report(f"{precision}, {name}", rates)


def report(title: str, rates: dict[tuple[str, str], list[tuple[float, float]]]) -> None:
    """Medians over the rounds: of tokens/s, and of their ratio to the same engine's "off"."""
    print(f"\n{title:32}{'whole request':>16}{'after the first':>18}   each round")
    for (engine, mode), own in rates.items():
        line = f"  {engine:10}{mode:20}"
        for part in (0, 1):
            ratios = [x[part] / off[part] for x, off in zip(own, rates[engine, "off"], strict=True)]
            line += (
                f"{statistics.median(x[part] for x in own):9.1f}{statistics.median(ratios):7.2f}x"
            )
        print(line, "  ", *(f"{ratio:.2f}" for ratio in ratios), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, nargs="?", help="where the peers were installed")
    parser.add_argument("--only", action="append", choices=WORKLOADS)
    parser.add_argument("--precision", action="append", choices=FILE_TYPES)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    for precision in args.precision or FILE_TYPES:
        with ExitStack() as stack:
            compare(stack, precision, args)


if __name__ == "__main__":
    main()
