"""Inferry in int8 beside the 8-bit peers, which `peers/install.sh` sets up."""

import argparse
import math
import os
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from workloads import (
    GPT2,
    LONG_CONTEXT,
    ONE_STREAM,
    PREFILL,
    SIXTEEN_STREAMS,
    SMOLLM,
    SMOLLM_360,
    Contender,
    Workload,
    in_process,
    race,
    worker,
)

import inferry
from inferry.engine import _native
from inferry.engine.graph import Attention, Linear
from inferry.engine.hub import find_checkpoint
from inferry.engine.loading import record


def ours(stack: ExitStack, model: str, threads: int) -> Contender:
    generator = stack.enter_context(inferry.Generator(model, precision="int8", threads=threads))
    print(f"\n{generator}")
    return in_process(generator)


def llama_cpp(home: Path, model: str, threads: int, flash_attention: str) -> Contender:
    """Its own benchmark, which makes its own random prompts and does no sampling."""

    def run(prompts: list[list[int]], new_tokens: int) -> float:
        streams, length = len(prompts), len(prompts[0])
        flags = {
            "-m": home / "models" / model / "q8_0.gguf",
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


def work_done(model: str, workload: Workload) -> tuple[int, int]:
    """The int8 weights read, and the operations done, by one pass for each new token."""
    operations = record(find_checkpoint(model)).operations
    layers = [op for op in operations if isinstance(op, Linear)]
    head = sum(op.num_weights for op in layers if op.is_head)
    body = sum(op.num_weights for op in layers) - head
    attended = sum(op.queries.width for op in operations if isinstance(op, Attention))
    length = workload.prompt_tokens + workload.new_tokens - 1
    products = body * length + head * workload.new_tokens + attended * length * (length + 1)
    return (body + head) * workload.new_tokens, 2 * products * workload.streams


def report(model: str, workload: Workload, rates: dict[str, float]) -> None:
    weights, operations = work_done(model, workload)
    print(f"\n{model}, {workload.name}")
    print(f"  {'':24}{'tokens/s':>9}{'GB/s':>7}{'Gop/s':>7}  Inferry's ratio")
    best = max(rate for name, rate in rates.items() if not name.startswith("inferry"))
    for name, rate in rates.items():
        per_second = rate / workload.counted_tokens / 1e9
        figures = f"{rate:9.0f}{weights * per_second:7.1f}{operations * per_second:7.0f}"
        ratio = "" if name == "inferry" else f"{rates['inferry'] / rate:.2f}x"
        print(f"  {name:24}{figures}  {ratio}{' (fastest peer)' * (rate == best)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder that the peers were installed in")
    parser.add_argument("models", nargs="*", default=[SMOLLM, SMOLLM_360, GPT2])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    for model in args.models:
        with ExitStack() as stack:
            contenders = {"inferry": ours(stack, model, args.threads)}
            if "avx2" in _native.instruction_sets()[1:]:
                with patch.dict(os.environ, INFERRY_ISA="avx2"):
                    contenders["inferry, AVX2"] = ours(stack, model, args.threads)
            for peer in ("openvino-sdpa", "openvino-pa", "ctranslate2"):
                python, folder = args.peers / "env/bin/python", args.peers / "models" / model
                contenders[peer] = worker(stack, python, peer, folder, args.threads)
            for mode in ("on", "off"):
                contenders[f"llama.cpp, flash {mode}"] = llama_cpp(
                    args.peers, model, args.threads, mode
                )
            context = record(find_checkpoint(model)).context
            for workload in (ONE_STREAM, SIXTEEN_STREAMS, PREFILL, LONG_CONTEXT):
                if workload.prompt_tokens + workload.new_tokens <= context:
                    warm_up = replace(workload, new_tokens=min(workload.new_tokens, 8))
                    report(model, workload, race(contenders, workload, args.rounds, warm_up))


if __name__ == "__main__":
    main()
