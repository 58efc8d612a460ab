"""Python models in environments of their own, which have numpy and none of Inferry's packages."""

import json
import os
import shutil
import tarfile
import venv
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import zoo
from clients import floats, inferry_serving
from support import wait_until

from inferry.core import limits
from inferry.core.errors import InvalidRequestError
from inferry.repository.building import BuildOptions
from inferry.repository.python import environments
from inferry.repository.reading import read_folder
from inferry.tools.check import check

TELLER = """
import importlib.util, json, multiprocessing, os, shutil, sys
import numpy as np
import triton_python_backend_utils as pb
import only_here

class Name(str): pass

class TritonPythonModel:
    def initialize(self, args):
        child = multiprocessing.get_context("spawn").Process(target=pb.get_model_dir)
        child.start()
        child.join()
        self.facts = {
            "prefix": sys.prefix, "python": shutil.which("python"), "child": child.exitcode,
            "activated": os.environ.get("ACTIVATED"), "pid": os.getpid(),
            "leaked": [x for x in ("msgspec", "ml_dtypes", "leak") if importlib.util.find_spec(x)],
        }
    def execute(self, requests):
        facts = pb.Tensor(Name("facts"), np.array([json.dumps(self.facts)], object))
        return [pb.InferenceResponse([facts], parameters={np.str_("a"): 1}) for _ in requests]
"""
TELLS = 'backend: "python"' + zoo.tensor("input", "x") + zoo.tensor("output", "facts", "BYTES")
HERE = "$$TRITON_MODEL_DIRECTORY"


def make_venv(folder, has_numpy=True):
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "only_here.py").touch()
    for part in Path(np.__file__).parents[1].glob("numpy*") if has_numpy else ():
        (packages / part.name).symlink_to(part)
    with (folder / "bin/activate").open("a") as script:
        script.write("\necho noise\nexport ACTIVATED='a b'\n")
    return folder


def pack(folder, file, name="."):
    with tarfile.open(file, "w:gz") as archive:
        archive.add(folder, name)
    return file


def teller(root, name, path):
    folder = zoo.folder(root, name, TELLS + zoo.parameters(EXECUTION_ENV_PATH=path))
    (folder / "1/model.py").write_text(TELLER)
    return folder


def facts(server, name):
    return json.loads(server.infer(name, {"x": floats(1)[0]}).as_numpy("facts")[0])


def error_of(folder):
    [verdict] = check(folder, BuildOptions())
    [error] = (each for each in verdict.findings if each.is_error)
    return str(error)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("it's a $HOME")


@pytest.fixture(scope="module")
def server(home):
    root, env = home / "models", make_venv(home / "env")
    teller(root, "in_folder", env)
    pack(env, teller(root, "packed", f"{HERE}/env.tar.gz") / "env.tar.gz")
    for name in ("shares", "shares_too"):
        teller(root, name, home / "shared.tgz")
    pack(env, home / "shared.tgz", "env")
    tensors = "".join(
        zoo.tensor("input", each, each, [2, 3]) + zoo.tensor("output", f"{each}_out", each, [2, 3])
        for each in zoo.DATATYPES
    )
    zoo.python(root, "echo", "echo", tensors, EXECUTION_ENV_PATH=env)
    zoo.python(root, "inner", "scale", zoo.XY, factor=3)
    calls = zoo.XY + zoo.tensor("input", "model", "BYTES", [1])
    zoo.python(root, "caller", "call", calls, EXECUTION_ENV_PATH=env)
    (home / "leak.py").touch()
    (home / "tmp").mkdir()
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(home)]))
    variables = os.environ | {"PYTHONPATH": paths, "TMPDIR": str(home / "tmp")}
    flags = ["--model-control-mode=explicit", "--load-model=*"]
    with inferry_serving(root, *flags, env=variables) as clients:
        yield clients


@pytest.mark.parametrize("name", ["in_folder", "packed", "shares"])
def test_a_model_sees_its_environment_and_not_the_servers(server, home, name):
    told = facts(server, name)
    assert Path(told["prefix"]).is_relative_to(home / ("env" if name == "in_folder" else "tmp"))
    assert told["python"] == f"{told['prefix']}/bin/python"
    assert (told["activated"], told["leaked"], told["child"]) == ("a b", [], 0)


def test_every_type_passes_and_other_models_can_be_called(server):
    arrays = {each: zoo.sample(each) for each in zoo.DATATYPES}
    result = server.infer("echo", arrays)
    for name, array in arrays.items():
        returned = result.as_numpy(f"{name}_out")
        assert returned.astype(array.dtype).tolist() == array.tolist(), name
    assert arrays["BF16"].dtype == ml_dtypes.bfloat16
    inputs = {"x": floats(2)[0], "model": np.array([b"inner"], object)}
    assert server.infer("caller", inputs).as_numpy("y").tolist() == [6]


def test_a_new_worker_has_the_environment_that_was_loaded(server, home):
    before = facts(server, "packed")
    (home / "models/packed/env.tar.gz").write_text("no longer an archive")
    os.kill(before["pid"], 9)
    wait_until(lambda: server.grpc.is_model_ready("packed") and facts(server, "packed") != before)
    assert facts(server, "packed")["prefix"] == before["prefix"]


def test_an_archive_is_unpacked_once_and_goes_with_its_last_model(server):
    prefix = Path(facts(server, "shares")["prefix"])
    assert facts(server, "shares_too")["prefix"] == str(prefix)
    server.grpc.unload_model("shares")
    server.grpc.load_model("shares")
    assert facts(server, "shares")["prefix"] == str(prefix)
    for name in ("shares", "shares_too"):
        server.grpc.unload_model(name)
    wait_until(lambda: not prefix.exists(), 60)


def test_what_is_wrong_with_an_environment_is_named(tmp_path, monkeypatch):
    folder = teller(tmp_path / "models", "m", f"{HERE}/env")
    env = folder / "env"
    assert error_of(folder).startswith(f"{folder}/config.pbtxt:3: Can't use {env} as EXECUTION")
    env.mkdir()
    assert "has no bin/python" in error_of(folder)
    make_venv(env, has_numpy=False)
    assert "must start, and have numpy: ModuleNotFoundError" in error_of(folder)
    (env / "bin/python").unlink()
    (env / "bin/python").symlink_to("/nowhere/python3.12")
    assert "link to /nowhere/python3.12, which this machine lacks" in error_of(folder)

    shutil.rmtree(env)
    pack(make_venv(tmp_path / "venv"), env)
    monkeypatch.setitem(environments._OLDEST, "Python", (3, 99))
    assert "Build it again with 3.99 or later" in error_of(folder)
    monkeypatch.setattr(limits, "ENVIRONMENT_FILES", 5)
    pack(tmp_path / "venv", env)
    assert "over the limit of 5 files" in error_of(folder)
    monkeypatch.undo()
    env.write_bytes(env.read_bytes()[:-900])
    assert "isn't a whole tar archive" in error_of(folder)
    pack(folder / "config.pbtxt", env, "../escaped")
    assert "outside the destination" in error_of(folder)


def test_a_client_cannot_name_an_environment(tmp_path):
    folder = zoo.python(tmp_path, "m", "scale", zoo.XY)
    sent = {"parameters": {"EXECUTION_ENV_PATH": {"string_value": "env"}}}
    with pytest.raises(InvalidRequestError, match="can't name a file or a path"):
        read_folder(folder, "", json.dumps(sent))
