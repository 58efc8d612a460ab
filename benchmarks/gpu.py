"""The torch executor beside transformers, on one GPU and in one precision."""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import transformers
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

DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}


def write_random_models(folder: Path, layers: int | None) -> None:
    """Of the real ones' sizes, in folders with their names, which a load prefers to the hub's."""
    llama = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": layers or 30}
    llama |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
    bert = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": layers or 6}
    bart = {"d_model": 768}
    for side in ("encoder", "decoder"):
        bart |= {f"{side}_layers": layers or 6, f"{side}_attention_heads": 12}
        bart |= {f"{side}_ffn_dim": 3072}
    for name, kind, sizes in (
        (SMOLLM, transformers.LlamaForCausalLM, llama | {"tie_word_embeddings": True}),
        (MINILM, transformers.BertModel, bert),
        (BART, transformers.BartForConditionalGeneration, bart),
    ):
        kind(kind.config_class(**sizes)).save_pretrained(folder / name)


def decoding(**settings: object) -> Contender:
    return in_process(inferry.Generator(SMOLLM, speculate="off", **settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", choices=DTYPES, default="fp16")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--random-weights", action="store_true", help="download no models")
    parser.add_argument("--layers", type=int, help="of the random models, to rehearse on a CPU")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.random_weights:
            write_random_models(Path(folder), args.layers)
            os.chdir(folder)
        race_all(args)


def race_all(args: argparse.Namespace) -> None:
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
