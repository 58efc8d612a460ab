"""Downloads, by the real hub client, from a stand-in hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny

COMMIT = "a" * 40
LOAD = """
import sys, inferry
sys.modules["torch"] = None
print(inferry.Generator(sys.argv[1]).generate("Hi", max_tokens=3, ignore_eos=True).finish_reason)
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path, folder = self.path.partition("?")[0], self.server.folder
        self.server.asked.append(path)
        content = b""
        if path == "/api/models/org/tiny":
            files = [{"rfilename": file.name} for file in folder.iterdir()]
            content = json.dumps({"id": "org/tiny", "sha": COMMIT, "siblings": files}).encode()
        elif path.startswith("/org/tiny/resolve/"):
            content = (folder / path.rpartition("/")[2]).read_bytes()
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", COMMIT)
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
        env = {**os.environ, "HF_HOME": str(server.cache), "HF_HUB_CACHE": str(server.cache)}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        server.load = lambda name: subprocess.run(
            [sys.executable, "-c", LOAD, name], env=env, capture_output=True, text=True
        )
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_model_is_fetched_once_and_a_gap_is_mended(hub):
    (hub.folder / "pytorch_model.bin").write_text("the same weights again")
    first = hub.load("org/tiny")
    assert first.stdout == "length\n", first.stderr
    assert "Fetching org/tiny/model-00002" in first.stderr
    assert not any(path.endswith(".bin") for path in hub.asked)

    hub.asked.clear()
    assert hub.load("org/tiny").stdout == "length\n"
    assert hub.asked == []

    next(hub.cache.rglob("model-00002*.safetensors")).unlink()
    assert hub.load("org/tiny").stdout == "length\n"


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(hub):
    (hub.folder / "config.json").write_text('{"model_type": "mamba"}')
    assert "model_type = 'mamba'" in hub.load("org/tiny").stderr
    assert not any("safetensors" in path for path in hub.asked)


def test_an_unknown_name(hub):
    assert "LoadError: 'org/typo' is not a folder, and can't be" in hub.load("org/typo").stderr
