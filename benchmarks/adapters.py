"""Sixteen streams that use eight LoRA adapters, beside the same base with none."""

import argparse
import json
import tempfile
import time
from contextlib import closing
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from workloads import PREFILL, SIXTEEN_STREAMS, race

from inferry.engine.checkpoint import Checkpoint
from inferry.engine.hub import find_checkpoint
from inferry.engine.loading import Settings
from inferry.tasks.generation import TextGeneration

ADAPTERS = 8
KINDS = {
    "rank 8 on queries and values": (8, ("q_proj", "v_proj")),  # PEFT's default
    "rank 16 on every layer": (16, ("_proj",)),
}


def save_adapter(base: Checkpoint, folder: Path, rank: int, targets: tuple[str, ...]) -> str:
    random, tensors = np.random.default_rng(), {}
    for name, weight in base.tensors().items():
        if (module := name.removesuffix(".weight")).endswith(targets):
            outputs, inputs = weight.shape
            for part, shape in {"A": (rank, inputs), "B": (outputs, rank)}.items():
                values = 0.01 * random.standard_normal(shape, np.float32)
                tensors[f"base_model.model.{module}.lora_{part}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank}))
    return str(folder)


def generate(models: list[TextGeneration], prompts: list[list[int]], new_tokens: int) -> float:
    sampling = models[0].sampling({"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True})
    start = time.perf_counter()
    pairs = zip(cycle(models), prompts, strict=False)
    for job in [model.start([model.encode(x, sampling)], sampling) for model, x in pairs]:
        job.result()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    # Random adapters make a model repeat itself, which guessing would turn into speed.
    settings = partial(Settings, args.precision, threads=2, speculate="off")
    for name in args.models:
        base = find_checkpoint(name)
        with tempfile.TemporaryDirectory() as root:
            lora = {
                f"{kind} {i}": save_adapter(base, Path(root, f"{kind} {i}"), *KINDS[kind])
                for kind in KINDS
                for i in range(ADAPTERS)
            }
            shared = TextGeneration(base, settings(lora=lora))
        with closing(shared), closing(TextGeneration(base, settings())) as plain:
            views = shared.adapted()
            contenders = {"no adapters": partial(generate, [plain])}
            for kind in KINDS:
                contenders[kind] = partial(generate, [views[x] for x in lora if kind in x])
            for workload in (SIXTEEN_STREAMS, PREFILL):
                rates = race(contenders, workload, args.rounds)
                for kind, rate in rates.items():
                    share = rate / rates["no adapters"]
                    print(f"{name}, {workload.name}, {kind}: {rate:.0f} tokens/s, {share:.0%}")


if __name__ == "__main__":
    main()
