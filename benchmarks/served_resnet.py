"""ResNet-50 through tritonclient and the server, against the same call to bare ONNX Runtime."""

import os
import runpy
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from clients import inferry_serving
from workloads import call_medians

from inferry.core.machine import thread_budget

EXAMPLE = Path(__file__).parents[1] / "examples" / "resnet"


def main() -> None:
    pixels = {"pixels": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    with tempfile.TemporaryDirectory() as folder:
        runpy.run_path(str(EXAMPLE / "export.py"))["export"](Path(folder))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_budget()
        bare = onnxruntime.InferenceSession(Path(folder, "resnet50/1/model.onnx"), options)
        flags = ["--model-control-mode=explicit", "--load-model=resnet50"]
        with inferry_serving(folder, *flags) as server:
            ways = {
                "ONNX Runtime": lambda: bare.run(None, pixels),
                "HTTP": lambda: server.infer("resnet50", pixels, "http").as_numpy("logits"),
                "gRPC": lambda: server.infer("resnet50", pixels, "grpc").as_numpy("logits"),
            }
            medians = call_medians(ways, rounds=40, calls=5)
    for name, milliseconds in medians.items():
        print(f"{name:14}{milliseconds:7.1f} ms{milliseconds / medians['ONNX Runtime']:7.2f}x")


if __name__ == "__main__":
    main()
