"""Checks the Inferry that is installed for this Python, alone in its environment.

    python scripts/check_install.py [LANGUAGE_MODEL]

It serves an ONNX file, a Python model, a function and any language model named, from an empty
folder and with no compiler on PATH. It needs nothing but the base install.
"""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import urllib.request
from importlib.metadata import distributions
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
SCRIPTS = sysconfig.get_path("scripts")
MAX_MEGABYTES = 250
HAS_ONNX = sys.version_info < (3, 15)
IMPORT = """
import sys, time
before, started = set(sys.modules), time.perf_counter()
import inferry
milliseconds = 1000 * (time.perf_counter() - started)
print(milliseconds, inferry.__file__, *set(sys.modules) - before, sep="\\n")
"""
CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_BF16 dims: 1 }
output { name: "y" data_type: TYPE_BF16 dims: 1 }
"""
PYTHON_MODEL = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        arrays = (pb.get_input_tensor_by_name(each, "x").as_numpy() for each in requests)
        return [pb.InferenceResponse([pb.Tensor("y", x + x)]) for x in arrays]
"""


def check_size() -> None:
    ours = (each for each in distributions() if each.name not in ("pip", "setuptools"))
    files = [Path(file.locate()) for each in ours for file in each.files or ()]
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    print(f"The install takes {megabytes:.1f} MB.")
    # The last ONNX Runtime for Python 3.10 brings sympy along.
    assert megabytes < MAX_MEGABYTES or sys.version_info < (3, 11)


def check_import() -> None:
    printed = subprocess.check_output([sys.executable, "-c", IMPORT], text=True)
    milliseconds, file, *modules = printed.splitlines()
    print(f"`import inferry` takes {float(milliseconds):.0f} ms.")
    assert not Path(file).resolve().is_relative_to(CHECKOUT / "src"), file
    others = [name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names]
    assert others == ["inferry"], others


def check_serving(language_models: list[str]) -> None:
    Path("models/double/1").mkdir(parents=True)
    Path("models/double/1/model.py").write_text(PYTHON_MODEL)
    Path("models/double/config.pbtxt").write_text(CONFIG)
    command = ["inferry", "serve", "--http-port", "0", "--model-repository", "models"]
    command += [f"{CHECKOUT}/examples/scorer.py:score"]
    if HAS_ONNX:
        command.append(f"{CHECKOUT}/tests/data/formats/model.onnx")
    with subprocess.Popen(
        [*command, *language_models], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            ready = next((line for line in server.stdout if line.startswith("Ready")), None)
            assert ready, "the server ended"
            check_answers(re.search(r"http://[\d.]+:\d+", ready)[0], language_models)
        finally:
            server.terminate()
    assert server.returncode == 0
    print("It serves.")


def check_answers(url: str, language_models: list[str]) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path: str, body: object) -> dict:
        with direct.open(url + path, json.dumps(body).encode(), timeout=120) as response:
            return json.load(response)

    with direct.open(f"{url}/", timeout=120) as console:
        assert b"<script" in console.read()
    assert post("/predict/score", "two words")["words"] == 2

    x = {"name": "x", "datatype": "BF16", "shape": [1], "data": [1.5]}
    assert post("/v2/models/double/infer", {"inputs": [x]})["outputs"][0]["data"] == [3]

    if HAS_ONNX:
        rows = [{"x": [1.0] * 64, "shift": [0.0]}] * 3
        assert len(post("/v1/models/model:predict", {"instances": rows})["predictions"]) == 3

    for name in language_models:
        body = {"model": name, "prompt": "A ferry is", "max_tokens": 8, "ignore_eos": True}
        assert post("/v1/completions", body)["usage"]["completion_tokens"] == 8


if __name__ == "__main__":
    os.environ["PATH"] = SCRIPTS
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as empty:
        os.chdir(empty)
        check_size()
        check_import()
        check_serving(sys.argv[1:])
