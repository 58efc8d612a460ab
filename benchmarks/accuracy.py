"""What each precision, and each of llama.cpp's files, costs in accuracy and in memory."""

import argparse
import time
from pathlib import Path

import torch
import transformers
from generation import FILE_TYPES, PRECISIONS

import inferry
from inferry.tasks.loading import capability_of

ROOT = Path(__file__).parents[1]
# Prose, a manual and code. None is the text that int4 is calibrated on.
TEXTS = ("tests/data/prose.txt", "docs/spool.md", "src/inferry/engine/cache.py")
TOKENS = 384  # of each


def log_probabilities(generator: inferry.Generator, texts: list[list[int]]) -> torch.Tensor:
    return torch.cat([torch.from_numpy(generator.logits(ids)) for ids in texts]).log_softmax(-1)


def mean_kl(expected: torch.Tensor, actual: torch.Tensor) -> float:
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


@torch.inference_mode()
def compare(model: str, folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    texts = [tokenizer((ROOT / file).read_text()).input_ids[:TOKENS] for file in TEXTS]
    exact = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    expected = torch.cat([exact(torch.tensor([ids])).logits[0] for ids in texts]).log_softmax(-1)
    del exact
    print(f"\n{model}\n  {'':8}{'KL':>9}{'MB':>6}{'Load, s':>9}{'File, MB':>10}  KL from the file")
    for kind in (*PRECISIONS, *FILE_TYPES):
        file, began = folder / f"{kind}.gguf", time.perf_counter()
        is_file = kind in FILE_TYPES
        with (
            inferry.Generator(file) if is_file else inferry.Generator(model, precision=kind) as ours
        ):
            seconds = time.perf_counter() - began
            size = capability_of(ours).describe()["weight_bytes"]
            actual = log_probabilities(ours, texts)
        line = f"  {kind:8}{mean_kl(expected, actual):9.5f}{size / 1e6:6.0f}{seconds:9.1f}"
        if is_file:
            with inferry.Generator(file, precision="fp32") as widened:
                from_file = mean_kl(log_probabilities(widened, texts), actual)
            line += f"{file.stat().st_size / 1e6:10.0f}  {from_file:.5f}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder that the peers were installed in")
    parser.add_argument("models", nargs="+")
    args = parser.parse_args()
    for model in args.models:
        compare(model, args.peers / "models" / model)


if __name__ == "__main__":
    main()
