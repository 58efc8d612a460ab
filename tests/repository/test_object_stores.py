"""Models in object stores. S3 is a real server here, and the other two are mocks."""

import asyncio
import base64
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import pytest
import zoo
from clients import floats, inferry_serving
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from hypothesis import given
from hypothesis import strategies as st
from object_stores import KEY_ID, SECRET, Mock, Relay, seaweedfs, variables
from obstore.store import GCSStore
from skips import need
from support import INFERRY, serving, wait_until

from inferry.cli.locations import LOCATION
from inferry.core import limits
from inferry.core.errors import LoadError, UnavailableError
from inferry.core.inference import Request, TensorModel
from inferry.core.manager import ModelManager
from inferry.core.slots import LoadPolicy
from inferry.repository import layout
from inferry.repository.building import BuildOptions
from inferry.repository.repository import Repository
from inferry.repository.stores import client, copies
from inferry.repository.stores.address import Address, read_address
from inferry.repository.stores.lone import StoredModel
from inferry.server.sources import name_of

X = floats(1, 1, 1, 1)
# It reads its factor anew for each request, as a model does that loads its files lazily.
READER = b"""
import os, numpy as np, triton_python_backend_utils as pb
def factor(): return float(open(pb.get_model_dir() + "/factor").read())
class TritonPythonModel:
    def execute(self, requests):
        y = np.full(4, factor() if os.path.exists(pb.get_model_dir() + "/factor") else 0, "f")
        return [pb.InferenceResponse([pb.Tensor("y", y[None])]) for _ in requests]
"""
READER_CONFIG = f'backend: "python" max_batch_size: 1 {zoo.XY}'.encode()


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    (tmp_path / "copies").mkdir()
    own = variables(tmp_path, TRITON_AWS_MOUNT_DIRECTORY=tmp_path / "copies")
    monkeypatch.setitem(client._RETRIES, "max_retries", 0)
    with patch.dict(os.environ, own, clear=True):
        yield


@pytest.fixture(scope="module")
def bucket():
    need("weed")
    # Not under pytest's folder, whose name is too long for a socket.
    with tempfile.TemporaryDirectory() as folder, seaweedfs(Path(folder)) as made:
        yield made


@pytest.fixture
def relay(bucket):
    with Relay(bucket.port) as made:
        yield made


@pytest.fixture
def times(tmp_path):
    return lambda factor: zoo.graph(tmp_path / "graph.onnx", zoo.times(factor)).read_bytes()


class Served:
    """A repository whose polls the test makes."""

    def __init__(self, roots, mode, on_demand):
        self.run = (loop := asyncio.new_event_loop()).run_until_complete
        self._loop, self.models = loop, ModelManager(policy=LoadPolicy(on_demand))
        roots = [read_address(root) if isinstance(root, str) else root for root in roots]
        self.repository = Repository(roots, self.models, BuildOptions(), mode)
        self.failed = self.run(self.repository.start())

    def poll(self, count=2):
        for _ in range(count):
            self.run(self.repository.poll())

    def factor(self, name="m"):
        async def ask():
            return await self.models.find(name).require(TensorModel).submit(Request({"x": X}))

        return self.run(ask()).outputs["y"][0, 0]

    def failure(self, name="m"):
        return str(self.repository.entries[name].failure)

    def wait_until(self, condition):
        wait_until(lambda: self.run(asyncio.sleep(0.01)) or condition())

    def close(self):
        self.run(self.models.stop())
        self.run(asyncio.sleep(0.01))
        self._loop.close()


@pytest.fixture
def serve(request):
    def start(*roots, mode="poll", on_demand=False):
        request.addfinalizer((served := Served(roots, mode, on_demand)).close)
        return served

    return start


def copied(tmp_path):
    """The files on the disk, from each model's folder down."""
    files = (Path(top, name) for top, _, names in os.walk(tmp_path / "copies") for name in names)
    paths = (file.relative_to(tmp_path / "copies").parts[2:] for file in files)
    return sorted("/".join(parts) for parts in paths if parts)


def check(address, **own):
    command = [*INFERRY, "check", address]
    ended = subprocess.run(command, env=os.environ | own, capture_output=True, text=True)
    return ended.returncode, ended.stdout + ended.stderr


def test_a_server_polls_a_bucket_and_serves_lone_models(bucket, tmp_path, llama, times):
    root, url = tmp_path / "models", f"s3://127.0.0.1:{bucket.port}/bucket/all"
    zoo.onnx_model(root, "m", zoo.times(2))
    config = "max_batch_size: 4" + zoo.tensor("input", "x", dims=[4]) + zoo.tensor("output", "y")
    both = zoo.ensemble(root, "both", config, zoo.step("m", {"x": "x"}, {"y": "y"}))
    (both / "1/.keep").touch()
    bucket.upload(root, "all/models")
    bucket.upload(llama, "all/chat")
    graph = onnx.load_from_string(times(5))
    graph.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32(5), "k"))
    (tmp_path / "lone").mkdir()
    external = {"save_as_external_data": True, "location": "five.onnx.data", "size_threshold": 0}
    onnx.save(graph, tmp_path / "lone/five.onnx", **external)
    bucket.upload(tmp_path / "lone", "all/run=7")

    flags = ["--model-control-mode=poll", "--repository-poll-secs=0.1"]
    with inferry_serving(
        f"{url}/models/", *flags, f"{url}/run=7/five.onnx", f"{url}/chat"
    ) as server:
        assert [server.y(name, X)[0][0] for name in ("m", "both", "five")] == [2, 2, 5]
        asked = {"model": "chat", "prompt": "A ferry", "max_tokens": 2}
        assert server.raw.post("/v1/completions", json=asked).json()["usage"]["completion_tokens"]
        bucket.store.put("all/models/m/2/model.onnx", times(3))
        wait_until(lambda: server.y("both", X)[0][0] == 3, 120)
        server.served.process.terminate()
        assert server.served.process.wait(60) == 0
    assert not list((tmp_path / "copies").iterdir())

    (tmp_path / "inferry.toml").write_text(f'model-repository = "{url}/models"')
    with serving("--config", tmp_path / "inferry.toml") as served:
        assert served.http.get("/v2/models/m/versions/2/ready").is_success
        served.process.kill()
    assert "m/2/model.onnx" in copied(tmp_path)
    assert check(f"{url}/models/m")[1].startswith("m, version 2")
    assert not list((tmp_path / "copies").iterdir())


def test_check_names_the_stores_files(bucket, relay, tmp_path, llama, times):
    url = f"s3://{relay.host}/bucket/checked"
    bucket.store.put("checked/models/m/1/model.onnx", times(2))
    bucket.store.put("checked/models/m/config.pbtxt", b"\nmax_batch_sise: 3")
    bucket.store.put("checked/models/stray.onnx", b"<html>")
    bucket.upload(llama, "checked/chat")
    status, printed = check(f"{url}/models")
    assert (status, f"error: {url}/models/m/config.pbtxt:2: " in printed) == (1, True)
    assert f"{url}/models/stray.onnx is not served" in printed
    assert f"{url}/models/stray.onnx is a web page" in check(f"{url}/models/stray.onnx")[1]
    relay.downloads()
    assert "It runs on the engine" in check(f"{url}/chat")[1]
    assert "checked/chat/model.safetensors" not in relay.downloads()


def test_only_what_is_served_is_downloaded_and_kept(bucket, relay, serve, times, tmp_path):
    for version in (1, 2):
        bucket.store.put(f"few/m/{version}/model.onnx", times(version))
    bucket.store.put("few/m/labels of #1 + 100%.txt", b"a")
    served = serve(f"s3://{relay.host}/bucket/few")
    served.poll()
    assert relay.downloads() == ["few/m/2/model.onnx", "few/m/labels of #1 + 100%.txt"]

    bucket.store.put("few/m/3/model.onnx", times(3))
    served.poll()
    assert (served.factor(), relay.downloads()) == (3, ["few/m/3/model.onnx"])
    served.wait_until(lambda: copied(tmp_path) == ["m/3/model.onnx", "m/labels of #1 + 100%.txt"])

    bucket.store.put("few/m/config.pbtxt", b"max_batch_size: 2")
    served.poll()
    assert relay.downloads() == ["few/m/config.pbtxt"]

    bucket.remove("few")
    served.poll(1)
    assert served.factor() == 3
    served.poll(1)
    assert "m" not in served.models
    served.wait_until(lambda: not copied(tmp_path))
    bucket.store.put("few/m/1/model.onnx", times(4))
    served.poll()
    assert served.factor() == 4


def test_a_rollout_changes_without_a_reload(serve, times):
    objects = {f"m/{version}/model.onnx": times(version) for version in (1, 2)}
    objects["m/rollout.toml"] = b"[weights]\n1 = 100\n2 = 0"
    with Mock(objects) as store:
        served = serve(f"s3://{store.host}/bucket")
        loaded = served.repository.entries["m"].serving
        assert served.factor() == 1
        objects["m/rollout.toml"] = b"[weights]\n1 = 0\n2 = 100"
        served.poll()
    assert (served.factor(), served.repository.entries["m"].serving) == (2, loaded)


def test_tf_servings_versions_may_have_leading_zeros(serve):
    with Mock({"m/007/saved_model.pb": b"x", "m/008/model.onnx": b"x"}) as store:
        served = serve(f"s3://{store.host}/bucket", mode="explicit")
        files = served.repository.roots.folder_of("m").files(as_polled=False)
        files.fetch([7])
    assert list(files.snapshot.versions) == [7] == layout.version_numbers(files.folder)


def test_a_folder_that_one_listing_misses_stays(serve, times):
    objects = {"m/1/model.onnx": times(2)}
    with Mock(objects) as store:
        served = serve(f"s3://{store.host}/bucket")
        for is_listed in (False, True, False, False):
            assert served.factor() == 2
            objects.clear()
            objects |= {"m/1/model.onnx": times(2)} if is_listed else {}
            served.poll(1)
    assert "m" not in served.models


def test_an_upload_in_progress_disturbs_nothing(bucket, serve, times):
    put, url = bucket.store.put, f"s3://127.0.0.1:{bucket.port}/bucket/half"
    put("half/m/config.pbtxt", READER_CONFIG)
    put("half/m/1/model.py", READER)
    put("half/m/1/factor", b"1")
    served = serve(url)

    put("half/m/2/model.py", READER)  # which would load, and answer 0
    served.poll(1)
    assert served.factor() == 1
    put("half/m/2/factor", b"2")
    served.poll(1)
    assert served.factor() == 1
    served.poll(1)
    assert served.factor() == 2

    put("half/m/2/model.py", READER[:30] + b"(")  # over the one that is served, and then a pause
    put("half/m/2/factor", b"7")
    served.poll()
    assert served.factor() == 2
    assert served.failure().startswith(f"{url}/m/2/model.py:2: SyntaxError")
    put("half/m/2/model.py", READER)
    served.poll()
    assert served.factor() == 7


def test_no_copy_mixes_two_uploads(bucket, relay, monkeypatch):
    old, new = (random.Random(seed).randbytes(1000) for seed in (1, 2))
    monkeypatch.setattr(copies, "_PIECE_BYTES", 96)
    bucket.store.put("mixed.onnx", old)
    address = read_address(f"s3://{relay.host}/bucket/mixed.onnx")
    assert (kept := StoredModel(address)).fetch().read_bytes() == old
    stale = StoredModel(address)
    assert stale.copy.objects == kept.copy.objects
    bucket.store.put("mixed.onnx", new)
    with pytest.raises(client.StoreError, match="was replaced while"):
        stale.fetch()


def test_an_outage_disturbs_nothing_and_is_logged_once(
    bucket, relay, serve, times, tmp_path, caplog
):
    bucket.store.put("outage/m/1/model.onnx", times(1))
    (tmp_path / "local").mkdir()
    served = serve(f"s3://{relay.host}/bucket/outage", tmp_path / "local")

    relay.intercept = lambda path: 503
    bucket.store.put("outage/m/2/model.onnx", times(2))
    zoo.onnx_model(tmp_path / "local", "near", zoo.times(9))
    served.poll(3)
    assert (served.factor(), served.factor("near")) == (1, 9)
    assert [line.state for line in served.run(served.repository.index())] == ["READY"] * 2
    assert caplog.text.count("Can't read") == 1

    relay.intercept = lambda path: "?" not in path and 500  # it lists, and gives no object
    served.poll(4)
    assert (served.factor(), caplog.text.count("Can't read")) == (1, 2)
    relay.intercept = lambda path: None
    served.poll(1)
    assert served.factor() == 2


def test_a_model_on_demand_is_downloaded_when_it_is_asked_for(bucket, relay, serve, times):
    async def lease():
        async with served.models.lease("m") as model:
            return model.version

    bucket.store.put("demand/m/1/model.onnx", times(1))
    served = serve(f"s3://{relay.host}/bucket/demand", on_demand=True)
    served.poll()
    bucket.store.put("demand/m/2/model.onnx", times(2))
    assert not relay.downloads()
    assert (served.run(lease()), relay.downloads()) == ("2", ["demand/m/2/model.onnx"])


def test_a_lone_file_brings_its_other_parts_and_needs_no_leave_to_list(bucket, relay):
    parts = [f"parts/big-0000{i}-of-00002.gguf" for i in (1, 2)]
    for key in (*parts, "parts/a.xml", "parts/a.bin", "parts/a.onnx", "parts/a.pt"):
        bucket.store.put(key, b"x")
    relay.intercept = lambda path: ("?" in path or path.endswith("data")) and 403
    for keys in (parts, ["parts/a.bin", "parts/a.xml"], ["parts/a.onnx"]):
        StoredModel(read_address(f"s3://{relay.host}/bucket/{keys[-1]}")).fetch()
        assert relay.downloads() == keys


def test_explicit_mode_downloads_on_request(bucket, relay, serve, times, tmp_path):
    served = serve(f"s3://{relay.host}/bucket/asked", mode="explicit")
    load, index = served.repository.load, served.repository.index
    for name in ("m", "other"):
        bucket.store.put(f"asked/{name}/1/model.onnx", times(2))
    assert [line.name for line in served.run(index())] == ["m", "other"]
    served.run(load("m"))
    assert (served.factor(), relay.downloads()) == (2, ["asked/m/1/model.onnx"])

    bucket.store.put("asked/m/1/model.onnx", times(3))
    relay.intercept = lambda path: 503
    for name in ("m", "unseen"):
        with pytest.raises(UnavailableError, match="Can't read s3://"):
            served.run(load(name))
    assert served.factor() == 2
    assert {line.name for line in served.run(index())} == {"m", "other"}
    relay.intercept = lambda path: None
    served.run(load("m"))
    assert served.factor() == 3
    served.run(served.repository.unload("m"))
    served.wait_until(lambda: not copied(tmp_path))


def test_each_way_of_giving_s3_credentials(bucket, serve, times, tmp_path):
    bucket.store.put("keys/m/1/model.onnx", times(2))
    url = f"s3://http://127.0.0.1:{bucket.port}/bucket/keys"

    def refusal(address=url):
        with pytest.raises(LoadError) as raised:
            serve(address, mode="none")
        assert SECRET not in str(raised.value)
        return str(raised.value)

    assert "holds no model" in refusal(f"{url}-misspelled")
    os.environ |= {"AWS_SECRET_ACCESS_KEY": "wrong", "AWS_SESSION_TOKEN": "stale"}
    assert "Check the credentials" in refusal()

    wrong, right = ({"key_id": KEY_ID, "secret_key": secret} for secret in ("wrong", SECRET))
    file = tmp_path / "credentials.json"
    os.environ["TRITON_CLOUD_CREDENTIAL_PATH"] = str(file)
    file.write_text(json.dumps({"s3": {url: right, "": wrong, url[:-2]: wrong}}), "utf-16")
    assert serve(url).factor() == 2
    for entries, cause in [
        ({"s3://other": right}, "has no credentials for"),
        ({"": {"key_id": KEY_ID}}, "both a key's id and its secret"),
        ({"": {"secret": SECRET}}, "unknown field `secret`"),
        ({"": {"profile": "team"}}, "profile 'team' is missing"),
    ]:
        file.write_text(json.dumps({"s3": entries}))
        assert cause in refusal()

    (tmp_path / ".aws").mkdir()
    keys = f"aws_access_key_id = {KEY_ID}\r\nAWS_SECRET_ACCESS_KEY={SECRET}\r\n"
    (tmp_path / ".aws/credentials").write_text(f"[default]\n[team]\r\n{keys}")
    assert serve(url).factor() == 2


def test_the_region_comes_from_the_variables_before_the_profile(serve, tmp_path):
    (tmp_path / "config").write_text(
        "[profile team]\nregion = eu-north-1\naws_access_key_id = a\naws_secret_access_key = b"
    )
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    os.environ |= {"AWS_PROFILE": "team", "AWS_CONFIG_FILE": str(tmp_path / "config")}
    with Mock({}) as store:
        serve(f"s3://{store.host}/bucket")
        os.environ["AWS_DEFAULT_REGION"] = "sa-east-1"
        serve(f"s3://{store.host}/bucket")
    regions = [headers["authorization"].split("/")[2] for *_, headers in store.requests]
    assert regions == ["eu-north-1", "sa-east-1"]


def test_google_and_azure_are_asked_with_tritons_credentials(tmp_path, times):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "a@b.invalid", "private_key_id": "1"}
    (tmp_path / "key.json").write_text(json.dumps(account | {"private_key": key.decode()}))
    (tmp_path / "all.json").write_text(json.dumps({"gs": {"": str(tmp_path / "key.json")}}))
    with Mock({"models/m/1/model.onnx": times(2)}) as store:
        google = {"GOOGLE_BASE_URL": f"http://{store.host}"}
        GCSStore("b", base_url=google["GOOGLE_BASE_URL"], skip_signature=True)  # or it is too old
        azure = {"AZURE_STORAGE_ENDPOINT": f"http://{store.host}", "AZURE_STORAGE_ACCOUNT": "team"}
        azure["AZURE_STORAGE_KEY"] = base64.b64encode(b"key").decode()
        for address, own, signature in [
            ("gs://b", google | {"GOOGLE_APPLICATION_CREDENTIALS": "key.json"}, "Bearer ey"),
            ("gs://b", google | {"TRITON_CLOUD_CREDENTIAL_PATH": "all.json"}, "Bearer ey"),
            ("as://team/container", azure, "SharedKey team:"),
        ]:
            own = {k: str(tmp_path / x) if x.endswith(".json") else x for k, x in own.items()}
            status, printed = check(f"{address}/models", **own)
            assert (status, printed[:12]) == (0, "m, version 1"), printed
            assert all(x["authorization"].startswith(signature) for *_, x in store.requests)
            assert store.downloads() == ["models/m/1/model.onnx"]
        assert "key is for the account 'team'" in check("as://other/container", **azure)[1]


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("1/../../../../../escaped", "illegal character"),
        ("1//tmp/escaped", "empty path segment"),
        ("1/\x7f", "illegal character"),
        ("1/" + "long/" * 210 + "x", "can't be a file"),
        ("1/" + "n" * 300, "File name too long"),
        ("1/model.onnx/inner", "both a file and a folder"),
    ],
    ids=range(6),
)
def test_a_name_that_is_no_plain_path_fails_only_its_model(key, cause, serve, times, tmp_path):
    objects = {f"{name}/1/model.onnx": times(2) for name in ("m", "good")}
    with Mock(objects | {f"m/{key}": b"x"}) as store:
        served = serve(f"s3://{store.host}/bucket")
    assert (served.failed, served.factor("good")) == (["m"], 2)
    assert cause in served.failure()
    assert store.downloads() == ["good/1/model.onnx"]
    assert not list(tmp_path.parent.rglob("escaped"))


@given(st.lists(st.sampled_from(["a", "m", "..", ".", "/", "\0", "\\", "~", "%2e"]), max_size=8))
def test_no_accepted_name_leads_out_of_its_folder(parts):
    try:
        path = client._path_in(Address("s3", "", "bucket", "m"), "m" + "".join(parts))
    except LoadError:
        return
    assert os.path.normpath(Path("/copy", path)) == f"/copy/{path}"


def test_the_markers_of_folders_are_folders(serve, times):
    config = "max_batch_size: 4" + zoo.tensor("input", "x", dims=[4]) + zoo.tensor("output", "y")
    config += 'platform: "ensemble" '
    config += f"ensemble_scheduling {{ {zoo.step('m', {'x': 'x'}, {'y': 'y'})} }}"
    markers = dict.fromkeys(["r/", "r/m/", "r/m/1/", "r/m/configs/", "r/both/1/"], b"")
    files = {"r/m/1/model.onnx": times(2), "r/both/config.pbtxt": config.encode()}
    with Mock(markers | files) as store:
        assert serve(f"s3://{store.host}/bucket/r").factor("both") == 2
    assert store.downloads() == sorted(files)


def test_limits_are_checked_before_anything_is_downloaded(serve, times, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "STORE_OBJECTS", 3)
    free = shutil.disk_usage(tmp_path).free
    monkeypatch.setattr(limits, "STORE_BYTES", 3 * free)
    sizes = {"huge/1/model.onnx": 3 * free + 1, "large/1/model.onnx": 2 * free}
    with Mock(dict.fromkeys([*sizes, *(f"many/1/{i}" for i in range(4))], b"x"), sizes) as store:
        served = serve(f"s3://{store.host}/bucket")
        monkeypatch.setattr(limits, "STORE_MODELS", 2)
        with pytest.raises(LoadError, match="has 3 folders, and the limit is 2"):
            serve(f"s3://{store.host}/bucket")
    assert "and the limit is" in served.failure("huge")
    assert "TRITON_AWS_MOUNT_DIRECTORY to a folder on a larger one" in served.failure("large")
    assert "the limit of 3 objects" in served.failure("many")
    assert not store.downloads()


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("s3://bucket", ("s3", "", "bucket", "")),
        ("S3://my.bucket//a b/c@2/", ("s3", "", "my.bucket", "a b/c@2")),
        ("s3://minio:9000/bucket/a", ("s3", "minio:9000", "bucket", "a")),
        ("s3://https://minio:443/bucket/a:1", ("s3", "https://minio:443", "bucket", "a:1")),
        ("s3://https://r2.invalid/bucket", ("s3", "https://r2.invalid", "bucket", "")),
        ("s3://[::1]:9000/bucket", ("s3", "[::1]:9000", "bucket", "")),
        ("gs://bucket/a/b", ("gs", "", "bucket", "a/b")),
        ("as://account/container/a", ("as", "account", "container", "a")),
    ],
)
def test_tritons_spellings(text, parts):
    assert read_address(text) == Address(*parts) == read_address(str(Address(*parts)))
    assert LOCATION.split_envvar_value("gs://a/b /c") == ["gs://a/b", "/c"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("s3://", "Write s3://BUCKET/PATH"),
        ("s3://minio:9000", "Write s3://BUCKET/PATH"),
        ("s3://bucket/../a", "no address"),
        ("as://account", "Write as://ACCOUNT/CONTAINER/PATH"),
        ("az://container/a", "can't be read from az://"),
        ("s3://id:hun/ter2@minio:9000/bucket", "can't hold credentials"),
        ("as://account/container?sig=hun/ter2", "can't hold credentials"),
    ],
)
def test_a_wrong_address(text, cause):
    with pytest.raises(LoadError, match=cause) as raised:
        read_address(text)
    assert "hun/ter2" not in str(raised.value)


def test_a_lone_model_is_named_as_on_a_disk():
    given = ["gs://b/x=1/a.onnx", "gs://b/a/", "gs://b/a-00001-of-00002.gguf", "a=gs://b/x=1/c"]
    assert set(map(name_of, given)) == {"a"}


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(LoadError, match=r"inferry\[cloud\]"):
        client.StoreClient(read_address("s3://127.0.0.1:1/bucket"))
