"""The torch executor beside transformers, on one GPU and in one precision."""

import argparse
import sys
from contextlib import ExitStack
from functools import partial

import torch
from encoders import (
    BART,
    EMBEDDING,
    GENERATION,
    MINILM,
    STEPPING,
    compare,
    embedding,
    generation,
    stepping,
)
from workloads import ONE_STREAM, SIXTEEN_STREAMS, SMOLLM, Contender, in_process, worker

import inferry

DTYPES = {"fp16": "float16", "bf16": "bfloat16"}


def decoding(**settings: object) -> Contender:
    return in_process(inferry.Generator(SMOLLM, **settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", choices=DTYPES, default="fp16")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    settings, dtype = {"device": args.device, "precision": args.precision}, DTYPES[args.precision]

    races = [
        *(
            (workload, partial(embedding, batch, **settings), f"embedding:{batch}", MINILM)
            for batch, workload in EMBEDDING.items()
        ),
        (ONE_STREAM, partial(decoding, **settings), "generation", SMOLLM),
        (SIXTEEN_STREAMS, partial(decoding, **settings), "generation", SMOLLM),
        (GENERATION, partial(generation, **settings), "generation", BART),
        (STEPPING, partial(stepping, getattr(torch, dtype), args.device), "stepping", BART),
    ]
    for workload, load, job, model in races:
        with ExitStack() as stack:
            ours = load()
            peer = f"transformers-{job}:{dtype}:{args.device}"
            theirs = worker(stack, sys.executable, peer, model, torch.get_num_threads())
            compare(workload, {"inferry": ours, f"transformers, {dtype}": theirs}, args.rounds)


if __name__ == "__main__":
    main()
