"""A model of experts at 4 bits, beside the llama.cpp that `peers/install.sh` sets up.

It has random weights in the shape of Qwen3-30B-A3B, with a quarter of its layers. The first run
writes 25 GB among the peers' files, and needs 42 GB free while it does.
"""

import argparse
import json
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from generation import SHORT_WORKLOADS, llama_cpp, memory_rate
from workloads import ONE_STREAM, SMOLLM, in_process, race

import inferry
from inferry.engine.executors.instruction_sets import instruction_set
from inferry.engine.hub import find_checkpoint

HIDDEN, INNER, EXPERTS, LAYERS, VOCABULARY = 2048, 768, 128, 12, 151_936
CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": HIDDEN,
    "intermediate_size": 6144,
    "moe_intermediate_size": INNER,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 40_960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
FILE_TYPES = ("Q4_0", "Q4_K_M")


def write_checkpoint(folder: Path) -> None:
    """The embeddings outweigh what the layers add, so that each token takes a way of its own."""
    from safetensors.numpy import save_file

    rng = np.random.default_rng(0)
    noise = rng.normal(0, 0.01, 2**24 + 1).astype(np.float16)

    def weight(*shape: int) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, np.float16)
        start = rng.integers(2**23)
        return np.resize(noise[start : start + shape[0] * shape[1] + 1], shape)

    shapes = {"input_layernorm": [HIDDEN], "post_attention_layernorm": [HIDDEN]}
    shapes |= {"self_attn.q_norm": [128], "self_attn.k_norm": [128], "mlp.gate": [EXPERTS, HIDDEN]}
    shapes |= {"self_attn.q_proj": [4096, HIDDEN], "self_attn.o_proj": [HIDDEN, 4096]}
    shapes |= {"self_attn.k_proj": [512, HIDDEN], "self_attn.v_proj": [512, HIDDEN]}
    for expert in (f"mlp.experts.{i}" for i in range(EXPERTS)):
        shapes |= {f"{expert}.gate_proj": [INNER, HIDDEN], f"{expert}.up_proj": [INNER, HIDDEN]}
        shapes[f"{expert}.down_proj"] = [HIDDEN, INNER]

    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {}
    for i in range(LAYERS + 1):
        if i < LAYERS:
            tensors = {f"model.layers.{i}.{name}.weight": weight(*x) for name, x in shapes.items()}
        else:
            tensors = {"model.norm.weight": weight(HIDDEN)}
            tensors["lm_head.weight"] = weight(VOCABULARY, HIDDEN)
            tensors["model.embed_tokens.weight"] = weight(VOCABULARY, HIDDEN) * np.float16(100)
        save_file(tensors, folder / (name := f"model-{i}.safetensors"))
        weight_map |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    for name in ("tokenizer.json", "tokenizer_config.json"):  # the converter needs some tokenizer
        shutil.copy(find_checkpoint(SMOLLM).path / name, folder)


def export(home: Path, folder: Path) -> None:
    whole, source = folder / "f16.gguf", home / "llama.cpp"
    convert = [home / "env/bin/python", source / "convert_hf_to_gguf.py", folder / "source"]
    subprocess.run([*convert, "--outtype", "f16", "--outfile", whole], check=True)
    for kind in FILE_TYPES:
        quantize = [source / "build/bin/llama-quantize", whole, folder / f"{kind}.gguf", kind]
        subprocess.run(quantize, check=True)
    whole.unlink()


def compare(stack: ExitStack, folder: Path, kind: str, args: argparse.Namespace) -> None:
    """One file at a time, since the memory doesn't hold them all."""
    file, contenders = folder / f"{kind}.gguf", {}
    for name, source, precision in (("int4", folder / "source", "int4"), (kind, file, "bf16")):
        own = inferry.Generator(source, precision=precision, threads=args.threads, speculate="off")
        contenders[f"inferry:{name}"] = in_process(stack.enter_context(own))
    theirs = {
        f"llama.cpp:{kind}:flash-{x}": llama_cpp(args.peers, file, args.threads, x)
        for x in ("on", "off")
    }
    for workload in (ONE_STREAM, *SHORT_WORKLOADS[1:]):
        if args.only in (None, workload.name):
            warm_up = replace(workload, new_tokens=min(workload.new_tokens, 8))
            rates = race(contenders | theirs, workload, args.rounds, warm_up)
            print(f"\n{workload.name}, in tokens/s and over llama.cpp")
            for name, rate in rates.items():
                print(
                    f"  {name:28}{rate:9.1f}  {rate / max(map(rates.get, theirs)):.2f}x", flush=True
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder that the peers were installed in")
    parser.add_argument("--only", choices=[each.name for each in SHORT_WORKLOADS])
    parser.add_argument("--file", choices=FILE_TYPES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    folder = args.peers / "models/experts"
    if not (folder / "complete").exists():
        write_checkpoint(folder / "source")
        export(args.peers, folder)
        (folder / "complete").touch()
    print(f"Kernels: {instruction_set()}. Memory reads at {memory_rate() / 1e9:.1f} GB/s.")
    for kind in [args.file] if args.file else FILE_TYPES:
        with ExitStack() as stack:
            compare(stack, folder, kind, args)


if __name__ == "__main__":
    main()
