"""How long a light request waits beside a heavy one, and what it costs the heavy one, over HTTP."""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

from support import Served, serving
from workloads import SMOLLM

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
DELAY = 0.6  # from the heavy request to the light one
_random = random.Random(0)

Light = Callable[[], list[float]]  # gives the wait for each of its answer's pieces


def tokens(count: int) -> list[int]:
    """Never the same twice, so that the prefix cache doesn't help."""
    return _random.choices(range(1000, 30_000), k=count)


def post(server: Served, path: str, body: Callable[[], dict]) -> list[float]:
    content, began = body(), time.perf_counter()
    server.http.post(path, json=content, timeout=None).raise_for_status()
    return [time.perf_counter() - began]


def stream(server: Served) -> list[float]:
    body = {"model": "one", "prompt": tokens(12), "max_tokens": 16, "ignore_eos": True}
    times = [time.perf_counter()]
    with server.http.stream("POST", "/v1/completions", json={**body, "stream": True}) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                assert "choices" in json.loads(line[6:])
                times.append(time.perf_counter())
    return [end - start for start, end in pairwise(times)]


def cases(server: Served) -> dict[str, tuple[Light, Light]]:
    """Each has a heavy request and a light one."""

    def complete(model: str, prompts: int, length: int, n: int, new: int) -> Light:
        def body() -> dict:
            options = {"model": model, "n": n, "max_tokens": new, "ignore_eos": True}
            return {"prompt": [tokens(length) for _ in range(prompts)], **options}

        return partial(post, server, "/v1/completions", body)

    def embed(texts: int, length: int) -> Light:
        def body() -> dict:
            inputs = [tokens(length) for _ in range(texts)]
            return {"model": "embedder", "input": inputs, "add_special_tokens": False}

        return partial(post, server, "/v1/embeddings", body)

    light = partial(stream, server)
    return {
        "n=128": (complete("one", 1, 16, 128, 96), light),
        "17 prompts with n=64": (complete("one", 17, 16, 64, 12), light),
        "8,100 tokens to the same model": (complete("one", 1, 8100, 1, 1), light),
        "5,000 tokens to another model": (complete("two", 1, 5000, 1, 1), light),
        "600 texts to embed": (embed(600, 250), embed(1, 3)),
    }


def measure(heavy: Light, light: Light) -> tuple[float, ...]:
    own, [alone] = light(), heavy()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(heavy)
        time.sleep(DELAY * _random.uniform(0.8, 1.2))
        assert not running.done(), "the heavy request was too light"
        waits = light()
        [beside] = running.result()
    return own[0], waits[0], max(own[1:], default=0), max(waits[1:], default=0), alone / beside


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    models = f"one={args.model}", f"two={args.model}", f"embedder={EMBEDDER}"
    with serving(*models, "--precision", "int8") as server:
        headings = "Seconds", "First: alone", "beside", "Gap: alone", "beside", "Heavy's rate"
        print("{:32}{:>13}{:>8}{:>12}{:>8}{:>14}".format(*headings))
        for name, case in cases(server).items():
            rounds = [measure(*case) for _ in range(args.rounds)]
            medians = map(statistics.median, zip(*rounds, strict=True))
            line = "{:32}{:13.3f}{:8.3f}{:12.3f}{:8.3f}{:14.0%}"
            print(line.format(name, *medians), flush=True)


if __name__ == "__main__":
    main()
