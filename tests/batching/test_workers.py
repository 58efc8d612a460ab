import contextlib
import importlib
import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import wait_until
from worker_models import Decorated, Obedient, crash, hang, pid

import inferry


def started(**options):
    model = inferry.batched(Obedient, **{"workers": 1, **options})
    model.start()
    return closing(model)


def is_gone(process_id):
    try:
        return psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def together(model, items):
    """Futures of items that form one batch."""
    model.submit(lambda _: time.sleep(0.3))
    wait_until(lambda: model.stats().running)
    return [model.submit(item) for item in items]


def test_each_worker_has_its_own_copy_and_device_and_ends_on_close():
    def where(model):
        time.sleep(0.3)
        return os.getpid(), model.device

    with started(workers=3, devices=["cuda:0", "cuda:1"], max_batch_size=1) as model:
        devices = dict(model.map([where] * 3))
    assert sorted(devices.values()) == ["cuda:0", "cuda:0", "cuda:1"]
    assert not any(map(psutil.pid_exists, devices))


def test_a_decorated_class_is_imported_by_name_and_a_dropped_function_ends_its_worker():
    with closing(Decorated):
        item, worker = Decorated("a")
    assert (item, worker != os.getpid()) == ("a", True)
    worker = inferry.batched(Obedient, workers=1)(pid)
    wait_until(lambda: is_gone(worker))


def test_arrays_cross_in_shared_memory_and_stay_their_callers_own():
    large = np.random.default_rng(0).random((3000, 3000))
    arrays = [large, large.T, large[::7, ::3], np.empty((0, 2)), np.array(["a", None])]
    with started() as model:
        results = [model(array) for array in arrays]
        if sys.platform == "linux":
            assert "memfd:inferry" in model(lambda _: str(Path("/proc/self/fd/4").readlink()))
    for result, array in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(result, array)
    assert results[0].flags.writeable


def test_tensors_cross_without_the_rest_of_their_storage():
    whole = torch.rand(1000, 1000)
    tensors = [
        whole[3],
        whole[:1, 5],
        whole[0, 0],
        whole[:0],
        whole[:2].T.bfloat16(),
        whole[0] > 0.5,
    ]
    with started() as model:
        for result, tensor in zip(model.map(tensors), tensors, strict=True):
            torch.testing.assert_close(result, tensor, rtol=0, atol=0)
            assert result.untyped_storage().nbytes() <= 4000


def test_a_class_that_travels_whole_does_not_come_back_over_its_original():
    class Note:
        count = 0

    with started() as model:
        assert type(model(Note())) is Note
        Note.count = 2
        assert type(model(lambda _: setattr(Note, "count", -1) or Note())) is Note
    assert Note.count == 2


def test_a_models_own_children_can_be_terminated():
    def use_a_pool(_):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(int)
            pool.apply_async(time.sleep, [600])
            time.sleep(0.1)
        return "done"

    with started() as model:
        assert model(use_a_pool, timeout=30) == "done"


def test_errors_cross_with_their_tracebacks():
    class Awkward(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def divide(_):
        return 1 / 0

    def be_awkward(_):
        raise Awkward(1, 2)

    with started() as model:
        items = [1, divide, be_awkward, threading.Lock(), lambda _: threading.Lock(), 6]
        futures = together(model, items)
        errors = [future.exception(30) for future in futures]
        assert (futures[0].result(), futures[5].result(), model.stats().restarts) == (1, 6, 0)
    assert isinstance(errors[1], ZeroDivisionError)
    assert "in divide" in "".join(traceback.format_exception(errors[1]))
    assert str(errors[2]) == "Awkward: 1 and 2"
    assert all("pickle" in str(error) for error in errors[3:5])


@pytest.mark.parametrize(
    ("culprit", "message"),
    [(crash, "killed by SIGKILL"), (hang, "worker_timeout"), (lambda _: sys.exit(3), "status 3")],
)
def test_a_lost_worker_is_replaced_and_its_items_are_tried_singly(culprit, message):
    with started(worker_timeout=1) as model:
        first = model(pid)
        before, guilty, after = together(model, [1, culprit, 3])
        assert (before.result(30), after.result(30)) == (1, 3)
        with pytest.raises(inferry.WorkerError, match=message):
            guilty.result(30)
        assert model.stats().restarts == 2
        assert is_gone(first)


def test_without_retries_a_crash_fails_its_batch():
    with started(retry=False) as model:
        assert all(future.exception(30) for future in together(model, [1, crash]))
        assert model(2) == 2


def test_an_idle_worker_that_dies_is_replaced_unasked():
    with started() as model:
        os.kill(first := model(pid), signal.SIGKILL)
        wait_until(lambda: model.stats().restarts == 1)
        assert model(pid) != first


@pytest.mark.parametrize("workers", [0, 1])
def test_a_failed_load_reaches_the_caller_and_is_retried_ever_more_slowly(workers, tmp_path):
    weights = tmp_path / "weights"
    with closing(inferry.batched(Obedient, workers=workers, init_args=[weights])) as model:
        for attempt in (lambda: model(1), lambda: model.map([1]), model.start):
            with pytest.raises(inferry.LoadError, match=r"FileNotFoundError.*weights"):
                attempt()
        attempts = tmp_path / "weights.attempts"
        wait_until(lambda: len(attempts.read_text().split()) >= 4)
        times = list(map(float, attempts.read_text().split()))[:4]
        assert all(b - a >= 0.25 * 2**i for i, (a, b) in enumerate(pairwise(times)))
        weights.touch()

        def answers():
            try:
                return model(1)
            except inferry.LoadError:
                return None

        assert wait_until(answers) == 1


def test_a_load_that_hangs_or_cannot_be_sent(tmp_path):
    os.mkfifo(tmp_path / "never")
    for options, message in (
        ({"init_args": [tmp_path / "never"], "load_timeout": 0.5}, "load_timeout"),
        ({"init_args": [threading.Lock()]}, "can't be sent to a worker"),
    ):
        with pytest.raises(inferry.LoadError, match=message), started(**options):
            pass


SCRIPT = """
import os, re, subprocess, inferry

@inferry.batched(workers=2)
class Model:
    def predict(self, items):
        print(os.getpid(), subprocess.Popen(["sleep", "60"]).pid, flush=True)
        if items == ["spin"]:
            re.match("(a+)+b", "a" * 99)  # for ever, holding the GIL
        return items

Model.start()
Model.submit("spin")
input()
assert Model("ok") == "ok"
input()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_no_worker_or_child_of_one_outlives_a_script_that_has_no_main_guard(killed, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], **pipes) as parent:
        busy = parent.stdout.readline()
        print(file=parent.stdin, flush=True)
        workers = set(map(int, (busy + parent.stdout.readline()).split()))
        assert len(workers) == 4
        if killed:
            parent.kill()
        else:
            print(file=parent.stdin, flush=True)
            assert parent.wait(30) == 0
    wait_until(lambda: all(map(is_gone, workers)))


def test_a_module_that_calls_its_workers_as_it_is_imported_is_told_so(tmp_path):
    code = "import inferry\n@inferry.batched(workers=1)\ndef f(items): return items\nf(1)"
    (tmp_path / "eager.py").write_text(code)
    command = [sys.executable, "-c", "import eager"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert "called as its module is imported" in result.stderr.splitlines()[-1]


def test_a_worker_imports_nothing_from_the_working_folder(tmp_path, monkeypatch):
    if sys.version_info < (3, 11):
        pytest.skip("run on Python 3.10, which has no -P")
    (tmp_path / "selectors.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    with started() as model:
        assert model(pid) != os.getpid()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_workers_of_its_own():
    with started() as model:
        parents = model(pid)
        if not (child := os.fork()):
            try:
                own = model(pid, timeout=30)
                model.close()
                os._exit(own == parents)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert model(pid) == parents


def test_a_module_whose_package_has_an_installed_namesake(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("def double(items): return [2 * each for each in items]")
    spec = importlib.util.spec_from_file_location("json.mine", tmp_path / "mine.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    with contextlib.closing(inferry.batched(module.double, workers=1)) as double:
        assert double(2) == 4


def test_a_replacement_runs_the_code_that_was_loaded_or_none(tmp_path, monkeypatch):
    code = "import os\ndef tell(items): return [({}, os.getpid())] * len(items)\n"
    (file := tmp_path / "edited_later.py").write_text(code.format(2))
    monkeypatch.syspath_prepend(tmp_path)
    function = inferry.batched(importlib.import_module("edited_later").tell, workers=1)
    _, first = function(0)
    file.write_text(code.format(33))
    os.kill(first, signal.SIGKILL)
    with pytest.raises(inferry.LoadError, match=r"edited_later\.py has changed since"):
        function(0)
    function.close()
