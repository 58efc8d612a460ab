"""The processes that a Python model starts itself."""

import numpy as np
import psutil
import pytest
import zoo
from clients import inferry_serving
from support import wait_until

MODEL = """
import multiprocessing, os, re, subprocess, time
import numpy as np
import triton_python_backend_utils as pb

def report(method):
    pb.Logger.log_info(f"from a {method}")
    try:
        pb.is_model_ready("m")
    except pb.TritonModelException as error:
        return pb.Tensor("y", np.array([pb.get_model_dir(), str(error)], object)).as_numpy()

class TritonPythonModel:
    def execute(self, requests):
        order = pb.get_input_tensor_by_name(requests[0], "x").as_numpy()[0].decode()
        if order == "spin":
            multiprocessing.get_context("fork").Process(target=time.sleep, args=[600]).start()
            subprocess.Popen(["sh", "-c", "sleep 600; true"])
            re.match("(a+)+b", "a" * 99)  # for ever, holding the GIL
        with multiprocessing.get_context(order).Pool(1) as pool:
            y = pool.apply_async(report, [order]).get(30)
        return [pb.InferenceResponse([pb.Tensor("y", y)])]
"""


@pytest.fixture
def root(tmp_path):
    config = zoo.XY.replace("FP32", "STRING") + zoo.parameters(inferry__retry="false")
    (zoo.folder(tmp_path / "models", "m", config) / "1" / "model.py").write_text(MODEL)
    return tmp_path / "models"


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_they_import_the_utilities_and_log_but_cannot_call_the_server(root, tmp_path):
    methods = ["fork", "spawn", "forkserver"]
    with (tmp_path / "log").open("w") as log, inferry_serving(root, stderr=log) as server:
        for method in methods:
            folder, error = server.y("m", np.array([method.encode()], object))
            assert (folder.decode(), b"can't reach the server" in error) == (
                str(root / "m/1"),
                True,
            )
    assert all(f"from a {method}\n" in (tmp_path / "log").read_text() for method in methods)
    assert not list(root.rglob("__pycache__"))


@pytest.mark.parametrize("victim", ["worker", "server"])
def test_they_end_with_a_killed_worker_or_server(root, victim):
    with inferry_serving(root) as server:
        process = psutil.Process(server.served.process.pid)
        (worker,) = process.children()
        server.send("m", {"x": np.array([b"spin"], object)})
        wait_until(lambda: len(worker.children(recursive=True)) == 3)
        family = [worker, *worker.children(recursive=True)]
        try:
            (worker if victim == "worker" else process).kill()
            wait_until(lambda: all(map(has_ended, family)), 10)
        finally:
            for each in family:
                if not has_ended(each):
                    each.kill()
