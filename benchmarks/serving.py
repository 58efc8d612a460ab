"""What serving costs: HTTP, a busy neighbour, sitting idle, and starting up."""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import openai
import psutil
import uvloop
from workloads import ONE_STREAM, SIXTEEN_STREAMS, SMOLLM, Contender, in_process, race

import inferry

warnings.filterwarnings("ignore", "deprecated")  # the openai client, of /v1/completions

INFERRY = [sys.executable, "-m", "inferry"]


@contextmanager
def running(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.terminate()


def port_when_ready(server: subprocess.Popen[bytes]) -> int:
    ready = next(line for line in server.stdout if line.startswith(b"Ready"))
    return int(re.search(rb":(\d+)", ready)[1])


def over_http(port: int, stream_one) -> Contender:
    """A connection and a stream for each prompt. The client shares the server's cores."""

    async def stream_all(prompts: list[list[int]], new_tokens: int) -> float:
        options = {"max_tokens": new_tokens, "temperature": 0, "stream": True}
        options["stream_options"] = {"include_usage": True}
        async with openai.AsyncOpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="-"
        ) as client:
            start = time.perf_counter()
            counts = await asyncio.gather(
                *(stream_one(client, {"prompt": prompt, **options}) for prompt in prompts)
            )
            seconds = time.perf_counter() - start
        assert counts == [new_tokens] * len(prompts)
        return seconds

    return lambda *work: uvloop.run(stream_all(*work))


async def plain_client(client: openai.AsyncOpenAI, options: dict) -> int:
    """Reads and parses each event as it comes, and does no more."""
    reader, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port)
    body = json.dumps({**options, "ignore_eos": True}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
    writer.write(head % len(body) + body)
    async for line in reader:
        if line.startswith(b"data: {") and (usage := json.loads(line[6:])["usage"]):
            writer.close()
            return usage["completion_tokens"]
    raise ConnectionError("the stream ended early")


async def openai_client(client: openai.AsyncOpenAI, options: dict) -> int:
    stream = await client.completions.create(
        model=SMOLLM, extra_body={"ignore_eos": True}, **options
    )
    return [chunk async for chunk in stream][-1].usage.completion_tokens


def beside_busy_process(contender: Contender) -> Contender:
    def run(prompts: list[list[int]], new_tokens: int) -> float:
        with running([sys.executable, "-uc", "print()\nwhile True: pass"]) as neighbour:
            neighbour.stdout.readline()
            return contender(prompts, new_tokens)

    return run


def idle_share(pid: int, seconds: float = 20) -> float:
    process = psutil.Process(pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return (sum(process.cpu_times()[:2]) - before) / seconds


def seconds_to_first_token(flags: list[str]) -> float:
    start = time.perf_counter()
    with running([*INFERRY, "run", SMOLLM, "What is a ferry?", *flags]) as process:
        assert process.stdout.read(1)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    flags = ["--precision", "int8", "--threads", str(args.threads), "--speculate", "off"]

    local = in_process(
        inferry.Generator(SMOLLM, precision="int8", threads=args.threads, speculate="off")
    )
    with running([*INFERRY, "serve", SMOLLM, "--http-port", "0", *flags]) as server:
        port = port_when_ready(server)
        contenders = {
            "in process": local,
            "HTTP, plain client": over_http(port, plain_client),
            "HTTP, openai client": over_http(port, openai_client),
            "in process, busy neighbour": beside_busy_process(local),
            "HTTP, busy neighbour": beside_busy_process(over_http(port, plain_client)),
        }
        for workload in (ONE_STREAM, SIXTEEN_STREAMS):
            print(f"\n{SMOLLM}, {workload.name}")
            rates = race(contenders, workload, args.rounds)
            for name, rate in rates.items():
                print(f"  {name:28}{rate:6.0f} tokens/s  {rate / rates['in process']:4.0%}")
        print(f"\nIdle server: {idle_share(server.pid):.2%} of a core")
    starts = [seconds_to_first_token(flags) for _ in range(args.rounds)]
    print(f"From `inferry run` to the first token: {statistics.median(starts):.2f} s")


if __name__ == "__main__":
    main()
