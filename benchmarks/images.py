"""ViT-base in int8, beside the exports that `peers/install_encoders.sh` makes.

Inferry is given pictures, and gives sorted labels. The peers are given floats, and give logits.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from workloads import call_medians

import inferry
from inferry.core import limits

VIT = "google/vit-base-patch16-224"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    folder = args.peers / "models" / VIT
    limits.IMAGE_RESULT_BYTES = 0  # or it would remember the answers
    ours = inferry.Classifier(VIT, precision="int8", threads=2)
    peers = {
        "ONNX Runtime": inferry.Runtime(folder / "int8.onnx", backend="onnxruntime", threads=2),
        # Left to itself, OpenVINO runs what isn't quantized in bf16, where the CPU has it.
        "OpenVINO": inferry.Runtime(folder / "int8.xml", threads=2, precision="bf16"),
        "OpenVINO, rest in fp32": inferry.Runtime(folder / "int8.xml", threads=2),
    }
    for count, calls in ((1, 8), (16, 1)):
        pixels = np.random.default_rng(0).integers(0, 256, (count, 224, 224, 3), np.uint8)
        floats = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2) / np.float32(127.5) - 1)
        ways = {name: partial(x.infer, {x.inputs[0].name: floats}) for name, x in peers.items()}
        ways["Inferry"] = partial(ours.classify, [*map(Image.fromarray, pixels)])
        medians = call_medians(ways, args.rounds, calls)
        for name, milliseconds in medians.items():
            ratio = milliseconds / medians["Inferry"]
            print(f"{count:2} a call  {name:22} {count * 1e3 / milliseconds:5.1f}/s  {ratio:.2f}x")


if __name__ == "__main__":
    main()
