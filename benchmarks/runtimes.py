"""ResNet-50 through `Runtime.infer` against each bare library, and `auto` against the best.

    python runtimes.py FOLDER [BACKEND | auto]...

The models are made in FOLDER once. Each backend is measured in a process of its own.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import numpy as np
from workloads import Call, call_medians

import inferry
from inferry.core.machine import thread_budget

THREADS = thread_budget()
LITE_PYTHON = Path(sys.prefix, "lite/bin/python")


def onnxruntime(file: Path, x: np.ndarray) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(file, options)
    return lambda: session.run(None, {"x": x})[0]


def openvino(file: Path, x: np.ndarray) -> Call:
    import openvino

    properties = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
    properties["ENABLE_HYPER_THREADING"] = True
    model = openvino.Core().compile_model(file, "CPU", properties)
    return lambda: model(x)[0]


def torch(file: Path, x: np.ndarray) -> Call:
    import torch

    torch.set_num_threads(THREADS)
    module = torch.jit.load(file).eval()
    return torch.inference_mode()(lambda: module(torch.from_numpy(x)).numpy())


def tensorflow(file: Path, x: np.ndarray) -> Call:
    import tensorflow as tf

    model = tf.saved_model.load(str(file))
    return lambda: model.signatures["serving_default"](x=tf.constant(x))["output_0"].numpy()


def paddle(file: Path, x: np.ndarray) -> Call:
    from paddle import inference

    config = inference.Config(str(file), str(file.with_suffix(".pdiparams")))
    config.disable_glog_info()
    config.enable_mkldnn()
    config.set_cpu_math_library_num_threads(THREADS)
    predictor = inference.create_predictor(config)
    (output,) = predictor.get_output_names()

    def call() -> object:
        predictor.get_input_handle("x").copy_from_cpu(x)
        predictor.run()
        return predictor.get_output_handle(output).copy_to_cpu()

    return call


def paddle_lite(file: Path, x: np.ndarray) -> Call:
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(THREADS)
    from paddlelite import lite

    sources = str(file), str(file.with_suffix(".pdiparams"))
    lite.Opt().run_optimize("", *sources, "naive_buffer", "x86", str(file.with_suffix("")))
    config = lite.MobileConfig()
    config.set_model_from_file(str(file.with_suffix(".nb")))
    predictor = lite.create_paddle_predictor(config)

    def call() -> object:
        predictor.get_input(0).from_numpy(x)
        predictor.run()
        return predictor.get_output(0).numpy()

    return call


# The bare call, the file, and the framework that makes it.
BACKENDS = {
    "onnxruntime": (onnxruntime, "model.onnx", "torch"),
    "openvino": (openvino, "model.onnx", "torch"),
    "torch": (torch, "model.pt", "torch"),
    "tensorflow": (tensorflow, "model.savedmodel", "tensorflow"),
    "paddle": (paddle, "model.pdmodel", "paddle"),
    "paddle_lite": (paddle_lite, "model.pdmodel", "paddle"),
    "auto": (None, "model.onnx", "torch"),
}


def measure(folder: Path, backend: str) -> str:
    bare, name, _ = BACKENDS[backend]
    shape = (1, 224, 224, 3) if backend == "tensorflow" else (1, 3, 224, 224)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    load = partial(inferry.Runtime, folder / name, cache=folder)
    if bare:
        peers = {"bare": bare(folder / name, x)}
    else:
        command = [sys.executable, "-m", "inferry", "tune", folder / name]
        subprocess.run(command, env={**os.environ, "INFERRY_CACHE": str(folder)}, check=True)
        peers = {
            f"{each} on {threads}": partial(load(backend=each, threads=threads).infer, {"x": x})
            for each in ("onnxruntime", "openvino")
            for threads in {1, THREADS}
        }
    ours = partial(load(backend=backend).infer, {"x": x})
    if bare:
        wanted, (actual,) = peers["bare"](), ours().values()
        np.testing.assert_allclose(actual, wanted, atol=1e-3 * np.abs(wanted).max())
    times = call_medians({"ours": ours, **peers})
    best = min(peers, key=times.get)
    return (
        f"{backend:13}{times['ours']:7.1f} ms   {best} {times[best]:7.1f} ms"
        f"   {times['ours'] / times[best]:.3f}x"
    )


def main(folder: Path, backends: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for backend in backends:
        _, name, framework = BACKENDS[backend]
        if not (folder / name).exists():
            maker = Path(__file__).with_name("resnets.py")
            subprocess.run([sys.executable, maker, framework, folder], check=True)
        python = LITE_PYTHON if backend == "paddle_lite" else sys.executable
        source = {"PYTHONPATH": str(Path(inferry.__file__).parents[1])}
        command = [python, __file__, folder, "--one", backend]
        ended = subprocess.run(command, env=os.environ | source, capture_output=True, text=True)
        print(ended.stderr if ended.returncode else ended.stdout.splitlines()[-1], flush=True)


if __name__ == "__main__":
    if sys.argv[2:3] == ["--one"]:
        print(measure(Path(sys.argv[1]), sys.argv[3]))
    else:
        main(Path(sys.argv[1]), sys.argv[2:] or list(BACKENDS))
