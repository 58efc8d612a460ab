"""SmolVLM's time to its first token, from a JPEG file and a question, beside transformers."""

import argparse
import io
import statistics
import time
from functools import partial

import numpy as np
import torch
import transformers
import workloads  # noqa: F401  (which turns telemetry off)
from PIL import Image

import inferry

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def fresh_photo(seed: int) -> bytes:
    """Never the same twice, so that no cache helps."""
    spots = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(spots).resize((1024, 768)).save(stream := io.BytesIO(), "JPEG")
    return stream.getvalue()


def asking(image: object) -> list[dict[str, object]]:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "What is this?"}]
    return [{"role": "user", "content": parts}]


def ours(generator: inferry.Generator, photo: bytes) -> int:
    return generator.chat(asking(photo), max_tokens=1).prompt_tokens


def theirs(model, processor, photo: bytes) -> int:
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    chat = asking(Image.open(io.BytesIO(photo)))
    inputs = processor.apply_chat_template(chat, **options, return_tensors="pt").to(model.dtype)
    return model.generate(**inputs, max_new_tokens=1).shape[1] - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(2)
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    contenders = {
        "Inferry, int8": partial(ours, inferry.Generator(MODEL, precision="int8", threads=2))
    }
    for dtype in ("bfloat16", "float32"):
        model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
        contenders[f"transformers, {dtype}"] = partial(theirs, model, processor)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    lengths = set()
    for photo in map(fresh_photo, range(args.rounds)):
        for name, run in contenders.items():
            time.sleep(0.25)  # for the last one's threads to stop spinning
            start = time.perf_counter()
            lengths.add(run(photo))
            seconds[name].append(time.perf_counter() - start)
    [length] = lengths
    medians = {name: statistics.median(own) for name, own in seconds.items()}
    for name, median in medians.items():
        print(
            f"{length} tokens  {name:24} {median:5.2f} s  {median / medians['Inferry, int8']:.2f}x"
        )


if __name__ == "__main__":
    main()
