"""Downloads, by the real hub client, from a stand-in hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf_files
import pictures
import pytest
import tiny

COMMIT = "a" * 40
LOAD = """
import sys, inferry
sys.modules["torch"] = None
print(inferry.Generator(sys.argv[1]).generate("Hi", max_tokens=3, ignore_eos=True).finish_reason)
"""
EMBED = "import sys, inferry; print(len(inferry.Embedder(sys.argv[1]).embed('a')))"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path, folder = self.path.partition("?")[0], self.server.folder
        self.server.asked.append(path)
        content = b""
        commit = COMMIT if COMMIT in path or "/v1.0" in path else self.server.latest
        if path.endswith("config.json") and self.server.next_latest:
            self.server.latest = self.server.next_latest
        if self.server.is_down:
            pass
        elif path.partition("/revision/")[0] == "/api/models/org/tiny":
            files = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*.*")]
            content = json.dumps({"id": "org/tiny", "sha": commit, "siblings": files}).encode()
        elif path.startswith("/org/tiny/resolve/"):
            content = (folder / path.split("/", 5)[5]).read_bytes()
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", len(content))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = tiny.save(tiny.model(), tmp_path / "model", max_shard_size="200KB")
        server.cache, server.asked = tmp_path / "cache", []
        server.latest, server.next_latest, server.is_down = COMMIT, None, False
        env = {**os.environ, "HF_HOME": str(server.cache), "HF_HUB_CACHE": str(server.cache)}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        server.load = lambda name, code=LOAD: subprocess.run(
            [sys.executable, "-c", code, name], env=env, capture_output=True, text=True
        )
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def leave_as_another_library_would(hub, missing):
    for file in [*hub.cache.rglob(missing), *hub.cache.rglob(".inferry/*")]:
        file.unlink()


def test_a_model_is_fetched_once_and_a_gap_is_mended(hub):
    (hub.folder / "pytorch_model.bin").write_text("the same weights again")
    first = hub.load("org/tiny")
    assert first.stdout == "length\n", first.stderr
    assert "Fetching org/tiny/model-00002" in first.stderr
    assert not any(path.endswith(".bin") for path in hub.asked)

    hub.asked.clear()
    assert hub.load("org/tiny").stdout == "length\n"
    assert hub.asked == []

    link = next(hub.cache.rglob("model-00002*.safetensors"))
    link.resolve().rename(f"{link.resolve()}.1a2b3c4d.incomplete")  # as a killed download leaves it
    link.unlink()
    assert hub.load("org/tiny").stdout == "length\n"
    assert not [*hub.cache.rglob("*.incomplete")]


@pytest.mark.parametrize("has_modules", [False, True])
def test_an_embedding_model_is_not_run_without_its_modules(hub, has_modules):
    hub.folder = tiny.save(tiny.model("bert", ""), hub.folder.with_name("bert"))
    if has_modules:
        (hub.folder / "1_Pooling").mkdir()
        tiny.edit_json(hub.folder / "1_Pooling/config.json", pooling_mode=["cls", "max"])
        paths = {"Transformer": "", "Pooling": "1_Pooling"}
        modules = [
            {"type": f"sentence_transformers.models.{k}", "path": v} for k, v in paths.items()
        ]
        (hub.folder / "modules.json").write_text(json.dumps(modules))
    expected = "144\n" if has_modules else "72\n"
    assert hub.load("org/tiny", EMBED).stdout == expected
    hub.asked.clear()
    assert hub.load("org/tiny", EMBED).stdout == expected
    assert hub.asked == []

    leave_as_another_library_would(hub, "modules.json")
    hub.is_down = True
    assert "can't be fetched" in hub.load("org/tiny", EMBED).stderr
    hub.is_down = False
    assert hub.load("org/tiny", EMBED).stdout == expected


def test_a_partial_copy_is_completed_at_its_own_revision(hub):
    hub.load("org/tiny")
    leave_as_another_library_would(hub, "chat_template.jinja")
    hub.is_down = True
    offline = hub.load("org/tiny")
    assert offline.stdout == "length\n"
    assert "is used as it is" in offline.stderr

    hub.is_down, hub.latest = False, "b" * 40
    assert hub.load("org/tiny").stderr == "Fetching org/tiny/chat_template.jinja\n"
    assert [file.parent.name for file in hub.cache.rglob("chat_template.jinja")] == [COMMIT]


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(hub):
    (hub.folder / "config.json").write_text('{"model_type": "mamba"}')
    assert "model_type = 'mamba'" in hub.load("org/tiny").stderr
    assert not any("safetensors" in path for path in hub.asked)


def test_an_unknown_name(hub):
    assert "LoadError: 'org/typo' is not a folder, and can't be" in hub.load("org/typo").stderr


def snapshots(hub):
    return {file.parent.name for file in hub.cache.glob("*/snapshots/*/*.safetensors")}


def test_a_revision_is_named_after_an_at_sign(hub):
    hub.latest = "b" * 40
    assert hub.load("org/tiny@v1.0").stdout == "length\n"
    assert snapshots(hub) == {COMMIT}


def test_a_branch_that_moves_during_a_download_gives_one_revision(hub):
    hub.next_latest = "b" * 40
    assert hub.load("org/tiny").stdout == "length\n"
    [snapshot] = (each for each in hub.cache.glob("*/snapshots/*") if each.name == COMMIT)
    assert {file.name for file in snapshot.iterdir()} == {x.name for x in hub.folder.iterdir()}


def test_a_gguf_file_is_named_by_its_quantization(hub):
    (folder := hub.folder.with_name("gguf")).mkdir()
    hub.folder = folder
    gguf_files.save(tiny.model(), folder / "tiny-Q4_K_M.gguf", split_max_tensors=12)
    for other in ("tiny-Q8_0.gguf", "mmproj-tiny-Q4_K_M.gguf"):
        (folder / other).write_text("not wanted")
    assert "Name one of Q4_K_M, Q8_0, as in org/tiny:Q4_K_M" in hub.load("org/tiny").stderr
    assert "org/tiny has no Q2_K. Name one of" in hub.load("org/tiny:Q2_K").stderr
    assert hub.load("org/tiny:q4_k_m").stdout == "length\n"
    assert len([*hub.cache.glob("*/snapshots/*/*.gguf")]) == 2
    hub.is_down = True
    assert hub.load("org/tiny:Q4_K_M").stdout == "length\n"


def test_an_adapter_is_fetched_without_its_neighbours_and_runs_offline(hub, llama, tmp_path):
    tiny.save_adapter(tiny.model(), llama, folder := tmp_path / "adapter")
    (folder / "tiny-Q8_0.gguf").write_text("the merged model")
    hub.folder = folder
    assert hub.load("org/tiny").stdout == "length\n"
    assert not any("gguf" in path for path in hub.asked)
    leave_as_another_library_would(hub, "nothing")
    hub.is_down = True
    assert hub.load("org/tiny").stdout == "length\n"


def test_a_model_that_was_cached_for_text_alone_gets_its_processor(hub, tmp_path):
    pictures.save_seeing(folder := tmp_path / "gemma", "gemma3")
    hub.folder = folder
    assert hub.load("org/tiny").stdout == "length\n"
    [processor], [inventory] = (
        hub.cache.rglob("processor_config.json"),
        hub.cache.rglob(".inferry/*"),
    )
    processor.unlink()
    inventory.write_text('["model.safetensors"]')
    assert hub.load("org/tiny").stdout == "length\n"
    assert processor.exists()
