"""Inferry beside the peers in 4 and 8 bits, which `peers/install.sh` sets up."""

import argparse
import math
import subprocess
import timeit
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from workloads import (
    LONG_CONTEXT,
    ONE_STREAM,
    PREFILL,
    SIXTEEN_STREAMS,
    Contender,
    Workload,
    in_process,
    race,
    worker,
)

import inferry
from inferry.engine.executors.formats import Formats
from inferry.engine.executors.instruction_sets import instruction_set
from inferry.engine.hub import find_checkpoint
from inferry.engine.recording import record
from inferry.tasks.loading import capability_of

PRECISIONS, FILE_TYPES = ("int4", "int8", "bf16"), ("Q4_0", "Q4_K_M", "Q8_0")
WORKLOADS = (ONE_STREAM, SIXTEEN_STREAMS, PREFILL, LONG_CONTEXT)
# For a model of over a billion weights, with which the slowest peers would take hours.
SHORT_WORKLOADS = (Workload("one stream", 1, 16, 32), Workload("16 streams", 16, 16, 16), PREFILL)


def llama_cpp(home: Path, file: Path, threads: int, flash_attention: str) -> Contender:
    """Its own benchmark, which makes its own random prompts and does no sampling."""

    def run(prompts: list[list[int]], new_tokens: int) -> float:
        streams, length = len(prompts), len(prompts[0])
        flags = {
            "-m": file,
            "-t": threads,
            "-fa": flash_attention,
            "-c": streams * 256 * math.ceil((length + new_tokens) / 256),
            # It runs each combination. The first, which is smaller, warms the process up.
            "-npp": f"32,{length}" if streams == 1 else length,
            "-npl": 1 if streams == 1 else f"1,{streams}",
            "-ntg": new_tokens - 1,  # the prompt's pass gives the first token
            "--output-format": "jsonl",
        }
        command = [home / "llama.cpp/build/bin/llama-batched-bench"]
        command += [str(word) for flag in flags.items() for word in flag]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return float(output.rpartition('"t": ')[2].partition(",")[0])

    return run


def peers(stack: ExitStack, home: Path, folder: Path, threads: int) -> dict[str, Contender]:
    """Each in each of its formats and modes."""
    names = [f"openvino:{bits}:{mode}" for bits in ("int4", "int8") for mode in ("SDPA", "PA")]
    if (folder / "ctranslate2").exists():  # it lacks some families
        names.append("ctranslate2")
    python = home / "env/bin/python"
    return {name: worker(stack, python, name, folder, threads) for name in names} | {
        f"llama.cpp:{kind}:flash-{mode}": llama_cpp(home, folder / f"{kind}.gguf", threads, mode)
        for kind in FILE_TYPES
        for mode in ("on", "off")
    }


def memory_rate() -> float:
    """In bytes/s. BLAS's product of a matrix and a vector does little but read the matrix."""
    matrix = np.ones((2**12, 2**16), np.float32)
    return matrix.nbytes / min(timeit.repeat(lambda: matrix @ matrix[0], number=1, repeat=9))


def report(workload: Workload, rates: dict[str, float], weight_bytes: dict[str, int]) -> None:
    """`weight_bytes` has Inferry's contenders. GB/s counts the weights once for each new token."""

    def fastest(prefix: str) -> float:
        theirs = (name for name in rates if name not in weight_bytes and name.startswith(prefix))
        return max(map(rates.__getitem__, theirs))

    print(f"  {'':28}{'tokens/s':>9}{'GB/s':>7}  Over the fastest peer, and llama.cpp on that file")
    for name, rate in rates.items():
        line = f"  {name:28}{rate:9.1f}"
        if name in weight_bytes:
            passes_per_second = rate / workload.counted_tokens * workload.new_tokens
            line += f"{weight_bytes[name] * passes_per_second / 1e9:7.1f}"
            line += f"  {rate / fastest(''):.2f}x"
            if (kind := name.removeprefix("inferry:")) in FILE_TYPES:
                line += f"  {rate / fastest(f'llama.cpp:{kind}'):.2f}x"
        print(line, flush=True)


def compare(stack: ExitStack, model: str, args: argparse.Namespace) -> None:
    folder, graph = args.peers / "models" / model, record(find_checkpoint(model))
    sources = {precision: (model, precision) for precision in PRECISIONS}
    sources |= {kind: (folder / f"{kind}.gguf", "bf16") for kind in FILE_TYPES}
    contenders, weight_bytes = {}, {}
    for kind, (source, precision) in sources.items():
        generator = inferry.Generator(
            source, precision=precision, threads=args.threads, speculate="off"
        )
        contenders[f"inferry:{kind}"] = in_process(stack.enter_context(generator))
        weight_bytes[f"inferry:{kind}"] = capability_of(generator).describe()["weight_bytes"]
    contenders |= peers(stack, args.peers, folder, args.threads)
    for workload in SHORT_WORKLOADS if Formats(graph, "int8").count_bytes() > 1e9 else WORKLOADS:
        fits = workload.prompt_tokens + workload.new_tokens <= graph.context
        if fits and args.only in (None, workload.name):
            print(f"\n{model}, {workload.name}")
            warm_up = replace(workload, new_tokens=min(workload.new_tokens, 8))
            report(workload, race(contenders, workload, args.rounds, warm_up), weight_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder that the peers were installed in")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--only", choices=[each.name for each in WORKLOADS])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"Kernels: {instruction_set()}. Memory reads at {memory_rate() / 1e9:.1f} GB/s.")
    for model in args.models:
        with ExitStack() as stack:
            compare(stack, model, args)


if __name__ == "__main__":
    main()
