"""What an 8-bit cache costs in accuracy, and gains in speed, at 8,000 tokens."""

import argparse
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from workloads import SMOLLM

import inferry
from inferry.core.generation import Sampling
from inferry.engine.sampling import log_softmax
from inferry.tasks.loading import capability_of

ROOT = Path(__file__).parents[1]
TOKENS, SCORED, NEW = 8000, 256, 32
CACHES = ("bf16", "int8")


def divergence(model: str, ids: list[int]) -> float:
    """The mean KL from the bf16 cache, over the last tokens. bf16 weights add little noise."""
    rows = []
    for cache in CACHES:
        with inferry.Generator(model, cache_precision=cache) as generator:
            rows.append(np.array([*map(log_softmax, generator.logits(ids)[-SCORED:])]))
    return float((np.exp(rows[0]) * (rows[0] - rows[1])).sum(-1).mean())


def run(generator: inferry.Generator, ids: list[int]) -> tuple[float, float]:
    """Tokens/s of the prompt, and of the answer."""
    model, sampling = capability_of(generator), Sampling(max_tokens=NEW + 1, ignore_eos=True)
    began = time.monotonic()
    with model.start([model.encode(ids, sampling)], sampling) as job:
        job.result()
    first = job.first_token_time
    return len(ids) / (first - began), NEW / (time.monotonic() - first)


def compare(stack: ExitStack, model: str, rounds: int) -> None:
    settings = {"precision": "int8", "speculate": "off"}
    generators = {
        cache: stack.enter_context(inferry.Generator(model, cache_precision=cache, **settings))
        for cache in CACHES
    }
    text = "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
    ids = capability_of(generators["bf16"]).tokenizer.encode(text, add_specials=False)[:TOKENS]
    # Only the first round reads the prompt. The others find it in the cache.
    results = [[run(each, ids) for each in generators.values()] for _ in range(rounds)]
    print(f"\n{model}: KL {divergence(model, ids):.2g}")
    for cache, own in zip(CACHES, zip(*results, strict=True), strict=True):
        answer = statistics.median(rate for _, rate in own)
        print(f"  {cache}: prompt {own[0][0]:.0f} tokens/s, answer {answer:.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMOLLM])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for model in args.models:
        with ExitStack() as stack:
            compare(stack, model, args.rounds)


if __name__ == "__main__":
    main()
