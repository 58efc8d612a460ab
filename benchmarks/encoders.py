"""BART and two encoders on a CPU, beside the peers that `peers/install_encoders.sh` sets up."""

import argparse
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from workloads import Contender, Workload, in_process, race, worker

import inferry
from inferry.compat.eet import EETBartModel
from inferry.engine import _native

BART = "facebook/bart-base"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODERNBERT = "answerdotai/ModernBERT-base"

STEPPING = Workload("BART stepping", 4, 512, 512)  # a first pass, then 511 steps
GENERATION = Workload("BART generation", 4, 512, 64)
# By the size of a call. A round makes several.
EMBEDDING = {
    32: Workload("MiniLM 32 x 128", 4 * 32, 128, 0, vocabulary=30_000),
    1: Workload("MiniLM 1 x 16", 400, 16, 0, vocabulary=30_000),
}
MODERN_EMBEDDING = {
    16: Workload("ModernBERT 16 x 128", 16, 128, 0),
    1: Workload("ModernBERT 1 x 2,048", 1, 2048, 0),
}


def timed(run: Callable[[list[list[int]], int], object]) -> Contender:
    def contender(prompts: list[list[int]], new_tokens: int) -> float:
        start = time.perf_counter()
        run(prompts, new_tokens)
        return time.perf_counter() - start

    return contender


def stepping(data_type: torch.dtype, device: str) -> Contender:
    model = EETBartModel.from_pretrained(BART, 4, 1024, data_type, device=device)

    def run(prompts: list[list[int]], passes: int) -> None:
        ids = torch.tensor(prompts, device=device)
        model(ids, decoder_input_ids=ids, first_pass=True)
        for step in range(passes - 1):
            model(decoder_input_ids=ids[:, step, None], first_pass=False)

    return timed(run)


def generation(**settings: object) -> Contender:
    return in_process(
        inferry.Generator(BART, speculate="off", **settings), num_beams=1, no_repeat_ngram_size=0
    )


def embedding(batch: int, model: str = MINILM, **settings: object) -> Contender:
    embedder = inferry.Embedder(model, **settings)

    def run(prompts: list[list[int]], _: int) -> None:
        for start in range(0, len(prompts), batch):
            embedder.embed(prompts[start : start + batch])

    return timed(run)


def compare(workload: Workload, contenders: Mapping[str, Contender], rounds: int) -> None:
    warm_up = replace(workload, new_tokens=min(workload.new_tokens, 64))
    rates = race(contenders, workload, rounds, warm_up)
    unit, scale = ("tokens/s", 1) if workload.new_tokens else ("texts/s", workload.prompt_tokens)
    print(f"\n{workload.name}\n  {'':28}{unit:>9}{'seconds':>9}  Inferry's ratio")
    for name, rate in rates.items():
        ratio = "" if name == "inferry" else f"{rates['inferry'] / rate:.2f}x"
        seconds = workload.counted_tokens / rate
        print(f"  {name:28}{rate / scale:9.4g}{seconds:9.2f}  {ratio}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder that the peers were installed in")
    parser.add_argument("--only", choices=["stepping", "generation", "embedding", "modernbert"])
    parser.add_argument("--rounds", type=int, default=9, help="stepping gets a third as many")
    args = parser.parse_args()
    threads = torch.get_num_threads()  # every contender gets all the cores

    def peer(stack: ExitStack, name: str, model: object) -> Contender:
        return worker(stack, args.peers / "encoder-env/bin/python", name, model, threads)

    if args.only in (None, "embedding"):
        for batch, workload in EMBEDDING.items():
            with ExitStack() as stack:
                theirs = peer(stack, f"onnxruntime-embedding:{batch}", "Xenova/all-MiniLM-L6-v2")
                ours = embedding(batch, precision="int8", threads=threads)
                compare(workload, {"inferry": ours, "ONNX Runtime, int8": theirs}, args.rounds)
    if args.only in (None, "modernbert"):
        for batch, workload in MODERN_EMBEDDING.items():
            with ExitStack() as stack:
                file = args.peers / "models" / MODERNBERT / "int8.onnx"
                theirs = peer(stack, f"onnxruntime-embedding:{batch}", file)
                ours = embedding(batch, MODERNBERT, precision="int8", threads=threads)
                compare(workload, {"inferry": ours, "ONNX Runtime, int8": theirs}, args.rounds)
    if args.only in (None, "generation"):
        with ExitStack() as stack:
            theirs = peer(stack, "ctranslate2-translator", args.peers / "models" / BART)
            ours = generation(precision="int8", threads=threads)
            compare(GENERATION, {"inferry": ours, "CTranslate2, int8": theirs}, args.rounds)
    if args.only in (None, "stepping"):
        with ExitStack() as stack:
            start = partial(peer, stack, model=BART)
            contenders = {"inferry": stepping(torch.bfloat16, "cpu")}
            emulates_bfloat16 = _native.instruction_sets()[0] == "avx2"  # which takes far longer
            for dtype in ("float32",) if emulates_bfloat16 else ("float32", "bfloat16"):
                contenders[f"transformers, {dtype}"] = start(f"transformers-stepping:{dtype}:cpu")
            compare(STEPPING, contenders, max(1, args.rounds // 3))


if __name__ == "__main__":
    main()
