"""What the first release stored still opens. data/stored-0.1.0/README.md describes the samples."""

import json
import shutil
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import formats
import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest
import redis
from click.testing import CliRunner
from skips import need
from support import INFERRY, serving, wait_until

import inferry
from inferry.backends import store
from inferry.backends.base import Options
from inferry.backends.identification import identify
from inferry.cli import app

STORED = Path(__file__).parent / "data/stored-0.1.0"
IN_REDIS = json.loads((STORED / "redis.json").read_text())
DOUBLE = """
import inferry

@inferry.batched(broker={url!r})
def double(items):
    if "bad" in map(str, items):
        raise ValueError("bad")
    return [2 * each for each in items]
"""


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_the_runtime_cache_is_found_and_read(tmp_path, monkeypatch):
    cache = shutil.copytree(STORED / "cache", tmp_path / "cache")
    monkeypatch.setattr(store, "processor", lambda: {"name": "A CPU"})
    monkeypatch.setenv("INFERRY_THREAD_BUDGET", "1")
    models = [formats.FOLDER / name for name in ("model.onnx", "old.pdmodel", "model.savedmodel")]
    for model in (*models, cache / "apart.onnx"):
        tuning = store.recall(identify(model), Options(cache=cache))
        assert (tuning.backend, tuning.threads, tuning.batch_size) == ("openvino", 1, 4)
    assert inferry.Runtime(cache / "apart.onnx", backend="auto", cache=cache).backend == "openvino"


@pytest.mark.parametrize(("kind", "column"), [("csv", ["--column", "review"]), ("jsonl", [])])
def test_an_unfinished_file_job_resumes(kind, column, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "jobs", tmp_path / "jobs"))
    Path("tiny").symlink_to(llama)
    *answered, _ = Path(f"out.{kind}").read_bytes().splitlines()
    job = [
        "run",
        "tiny",
        "--input",
        f"in.{kind}",
        *column,
        "--max-tokens=3",
        "--seed=1",
        "--top-k=1",
    ]
    run(*job, "--output", f"out.{kind}")
    run(*job, "--output", f"unbroken.{kind}")
    last = Path(f"unbroken.{kind}").read_bytes().splitlines()[-1]
    assert Path(f"out.{kind}").read_bytes().splitlines() == [*answered, last]
    assert not Path(f"out.{kind}.resume").exists()


def test_an_unfinished_file_job_that_was_named_parquet_ends_as_parquet(
    llama, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(STORED / "jobs", tmp_path / "jobs"))
    Path("tiny").symlink_to(llama)
    first = json.loads(Path("out.jsonl").read_bytes().splitlines()[0])
    Path("out.jsonl").rename("out.parquet")
    Path("out.jsonl.resume").rename("out.parquet.resume")
    options = ["--max-tokens=3", "--seed=1", "--top-k=1"]
    run("run", "tiny", "--input", "in.jsonl", *options, "--output", "out.parquet")
    written = pq.read_table("out.parquet").to_pydict()
    assert (written["id"], written["output"][0]) == ([1, 2, 3], first["output"])


def test_a_dead_servers_claims_are_taken_over(tmp_path):
    spool = shutil.copytree(STORED / "spool", tmp_path / "spool")
    expected = {
        "claimed.back": "debug-echo: claimed",
        "drafted.back": "debug-echo: drafted",
        "answered.back": "the first answer",
        "refused.error": "the first error",
        "refused.failed": "refused",
    }
    with serving("--echo", "--spool", spool):
        wait_until(lambda: all((spool / "requests" / name).exists() for name in expected))
    assert {file.name: file.read_text() for file in spool.glob("requests/[!.]*")} == expected


@contextmanager
def started(*command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.fixture
def broker(tmp_path_factory):
    need("redis-server")
    folder = tmp_path_factory.mktemp("r")  # a socket's path must be short
    with started("redis-server", "--port", "0", "--unixsocket", folder / "s", "--dir", folder):
        wait_until((folder / "s").exists)
        with redis.Redis.from_url(url := f"unix://{folder}/s") as client:
            yield url, client


def test_a_worker_answers_the_first_releases_callers(broker, tmp_path):
    def gist(lists):
        """All but an error's traceback, however the answers were grouped."""
        answers = (each for content in lists for each in msgspec.msgpack.decode(content))
        return [(number, value, error and error[:2]) for number, value, error in answers]

    url, client = broker
    for entry in IN_REDIS["entries"]:
        client.xadd(IN_REDIS["stream"], {name: bytes.fromhex(x) for name, x in entry.items()})
    (tmp_path / "app.py").write_text(DOUBLE.format(url=f"{url}#double"))
    with started(*INFERRY, "worker", f"{tmp_path}/app.py:double"):
        wait_until(lambda: not client.xlen(IN_REDIS["stream"]))
    answers = client.lrange(IN_REDIS["list"], 0, -1)
    assert gist(answers) == gist(map(bytes.fromhex, IN_REDIS["answers"]))
    assert client.xinfo_groups(IN_REDIS["stream"])[0]["name"].decode() == IN_REDIS["group"]


def test_a_caller_is_answered_by_the_first_releases_workers(broker):
    url, client = broker
    with closing(inferry.batched(lambda _: [], broker=f"{url}#double")) as double:
        text, array, bad = map(double.submit, ("ferry", np.float16([[1, 2]]), "bad"))
        wait_until(lambda: client.xlen(IN_REDIS["stream"]) == 3)
        sent = client.xrange(IN_REDIS["stream"])
        for (_, fields), stored in zip(sent, IN_REDIS["entries"], strict=True):
            caller, number, _, *rest = msgspec.msgpack.decode(fields[b"item"])
            old_caller, old_number, _, *old = msgspec.msgpack.decode(bytes.fromhex(stored["item"]))
            assert (number, rest) == (old_number, old)
        answers = map(bytes.fromhex, IN_REDIS["answers"])
        client.rpush(IN_REDIS["list"].replace(old_caller, caller), *answers)
        assert text.result() == "ferryferry"
        np.testing.assert_array_equal(array.result(), np.float16([[2, 4]]), strict=True)
        assert repr(bad.exception()) == "ValueError('bad')"


def test_a_bench_report_has_every_field_that_it_had(llama, tmp_path):
    def fields(value, path=""):
        if isinstance(value, dict):
            return {each for key in value for each in fields(value[key], f"{path}.{key}")}
        return fields(value[0], path) if isinstance(value, list) else {(path, type(value))}

    with serving(llama) as served:
        sizes = ["--seconds=0.01", "--concurrency=1", "--max-tokens=9", "--prompt-words=4"]
        run("bench", served.url, *sizes, "--json", tmp_path / "bench.json")
    old, new = (json.loads((each / "bench.json").read_text()) for each in (STORED, tmp_path))
    assert fields(old) <= fields(new)
    assert new["version"] == old["version"]
