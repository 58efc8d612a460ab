"""Peak memory and speed on a random-weight checkpoint of GPT-J-6B's size.

Writes 12 GB to a temporary folder.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import Workload, in_process, race

import inferry
from inferry.tasks.loading import capability_of

HIDDEN, LAYERS, VOCABULARY = 4096, 28, 50400


def write_checkpoint(folder: Path) -> None:
    from safetensors.numpy import save_file

    noise = np.random.default_rng(0).normal(0, 0.01, 2**24 + 1).astype(np.float16)

    def module(name: str, *shape: int, bias: bool = True) -> dict[str, np.ndarray]:
        weight = np.resize(noise, shape) if len(shape) == 2 else np.ones(shape, np.float16)
        biases = {f"{name}.bias": np.resize(noise, shape[0])} if bias else {}
        return {f"{name}.weight": weight, **biases}

    def layer(name: str) -> dict[str, np.ndarray]:
        tensors = module(f"{name}.ln_1", HIDDEN)
        for part in ("q", "k", "v", "out"):
            tensors |= module(f"{name}.attn.{part}_proj", HIDDEN, HIDDEN, bias=False)
        tensors |= module(f"{name}.mlp.fc_in", 4 * HIDDEN, HIDDEN)
        return tensors | module(f"{name}.mlp.fc_out", HIDDEN, 4 * HIDDEN)

    ends = module("transformer.wte", VOCABULARY, HIDDEN, bias=False)
    ends |= module("transformer.ln_f", HIDDEN) | module("lm_head", VOCABULARY, HIDDEN)
    weight_map = {}
    for i in range(LAYERS + 1):
        tensors = layer(f"transformer.h.{i}") if i < LAYERS else ends
        save_file(tensors, folder / f"{i}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"{i}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    config = {"model_type": "gptj", "n_embd": HIDDEN, "n_layer": LAYERS, "vocab_size": VOCABULARY}
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        # In another process, so that this one's peak is the load's.
        writer = multiprocessing.Process(target=write_checkpoint, args=(Path(folder),))
        writer.start()
        writer.join()
        start = time.perf_counter()
        generator = inferry.Generator(
            folder, precision=args.precision, threads=args.threads, speculate="off"
        )
        seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    packed = capability_of(generator).describe()["weight_bytes"]
    print(f"Loaded in {seconds:.1f} s. Packed weights: {packed / 1e9:.2f} GB.")
    print(f"Peak memory: {peak / 1e9:.2f} GB, against {(1.25 * packed + 5e8) / 1e9:.2f} allowed.")
    for workload in (
        Workload("one stream, 8 in and 32 out", 1, 8, 32),
        Workload("16 streams, 8 in and 32 out", 16, 8, 32),
        Workload("prefill, 512 in", 1, 512, 1),
    ):
        rate = race({"inferry": in_process(generator)}, workload, rounds=3)["inferry"]
        print(f"{workload.name}: {rate:.1f} tokens/s")


if __name__ == "__main__":
    main()
