"""Object stores on loopback: SeaweedFS, which is a real S3 server, and a mock of all three clouds.

A cloud's client that lacks credentials asks a metadata address for some. So `variables` always
gives keys, and every address names its endpoint.
"""

import hashlib
import http.client
import json
import os
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

import httpx
from obstore.store import S3Store
from support import wait_until

KEY_ID, SECRET = "tester", "not-a-real-secret"
_FOREIGN = ("AWS_", "AZURE_", "GOOGLE_", "TRITON_")


def variables(home, **own):
    """An environment in which nothing of this machine's clouds or proxies is left."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(_FOREIGN) or name.lower().endswith("_proxy"))
    }
    keys = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
    return kept | keys | {"HOME": str(home)} | {name: str(value) for name, value in own.items()}


def _free_ports(count):
    with ExitStack() as stack:
        made = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in made]


def seaweedfs_command(folder, s3_port, other_ports):
    identity = {"name": KEY_ID, "actions": ["Admin", "Read", "List", "Write"]}
    identity["credentials"] = [{"accessKey": KEY_ID, "secretKey": SECRET}]
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = [f"{part}.port{x}" for part in ("master", "volume", "filer") for x in ("", ".grpc")]
    return [
        *("weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=64"),
        *("-volume.max=100", "-volume.minFreeSpace=0", f"-filer.localSocket={folder}/filer"),
        *("-s3", f"-s3.port={s3_port}", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"),
        f"-s3.localSocket={folder}/s3",
        *(f"-{x}={port}" for x, port in zip([*ports, "s3.port.grpc"], other_ports, strict=True)),
    ]


class Bucket:
    """The uploader's side of SeaweedFS, which makes a bucket with its first object."""

    def __init__(self, port):
        self.port = port
        self.store = S3Store(
            "bucket",
            endpoint=f"http://127.0.0.1:{port}",
            access_key_id=KEY_ID,
            secret_access_key=SECRET,
            client_options={"allow_http": True, "proxy_excludes": "127.0.0.1"},
        )

    def upload(self, path, key):
        for file in [path] if path.is_file() else filter(os.path.isfile, path.rglob("*")):
            self.store.put("/".join([key, *file.relative_to(path).parts]), file.read_bytes())

    def remove(self, prefix):
        for each in self.store.list(prefix).collect():
            self.store.delete(each["path"])


@contextmanager
def seaweedfs(folder):
    def is_up():
        assert server.poll() is None, (folder / "log").read_text()[-2000:]
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/healthz", trust_env=False).is_success

    port, *others = _free_ports(8)
    command = seaweedfs_command(folder, port, others)
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=variables(folder), stderr=log) as server,
    ):
        try:
            wait_until(is_up, 180)
            yield Bucket(port)
        finally:
            server.kill()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.owner.requests.append((self.command, unquote(self.path), self.headers))
        status, headers, body = self.server.owner.answer(self.command, self.path, self.headers)
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_GET


class _Server:
    def __enter__(self):
        self.requests = []
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner, self.host = self, f"127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def downloads(self):
        """The paths of the objects that have been read since this was last called."""
        paths = {path for verb, path, _ in self.requests if verb == "GET" and "?" not in path}
        self.requests.clear()
        return sorted(path.split("/", 2)[2] for path in paths)


class Relay(_Server):
    """Stands before a server. `intercept` sees each path first, and may return a status for it."""

    def __init__(self, port):
        self._port, self.intercept = port, lambda path: None

    def answer(self, verb, path, headers):
        if status := self.intercept(path):
            return status, {}, b""
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)
        try:
            connection.request(verb, path, headers=dict(headers))
            reply = connection.getresponse()
            own = {k.lower(): v for k, v in reply.getheaders() if k.lower() != "transfer-encoding"}
            return reply.status, own, reply.read()
        finally:
            connection.close()


class Mock(_Server):
    """Lists and reads as S3, GCS's XML API and Azure do. Unlike them, it holds any name or size."""

    def __init__(self, objects, sizes=None):
        self._objects, self._sizes = objects, sizes or {}

    def answer(self, verb, path, headers):
        url = urlsplit(path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if "list-type" in query or "comp" in query:
            return 200, {}, self._listing(query).encode()
        if (key := unquote(url.path).split("/", 2)[2]) not in self._objects:
            return 404, {}, b""
        content = self._objects[key]
        facts = {"etag": self._etag(key), "last-modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        if "range" not in headers:
            return 200, facts, content
        first, last = map(int, headers["range"].removeprefix("bytes=").split("-"))
        facts["content-range"] = f"bytes {first}-{last}/{len(content)}"
        return 206, facts, content[first : last + 1]

    def _etag(self, key):
        return f'"{hashlib.sha1(self._objects[key]).hexdigest()}"'

    def _listing(self, query):
        prefix, is_azure = query.get("prefix", ""), "comp" in query
        entries = {}
        for key in (key for key in sorted(self._objects) if key.startswith(prefix)):
            first, slash, _ = key.removeprefix(prefix).partition("/")
            size, etag = self._sizes.get(key, len(self._objects[key])), self._etag(key)
            if slash and "delimiter" in query:
                outer, inner = ("BlobPrefix", "Name") if is_azure else ("CommonPrefixes", "Prefix")
                entries[first] = _tag(outer, _tag(inner, escape(f"{prefix}{first}/")))
            elif is_azure:
                facts = _tag("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT") + _tag("Etag", etag)
                facts += _tag("Content-Length", size) + _tag("Content-Type", "text/plain")
                entries[key] = _tag("Blob", _tag("Name", escape(key)) + _tag("Properties", facts))
            else:
                facts = _tag("LastModified", "2026-01-01T00:00:00Z") + _tag("ETag", etag)
                entries[key] = _tag(
                    "Contents", _tag("Key", escape(key)) + facts + _tag("Size", size)
                )
        listed = "".join(entries.values())
        if is_azure:
            return _tag("EnumerationResults", _tag("Prefix", prefix) + _tag("Blobs", listed))
        return _tag("ListBucketResult", listed)


def _tag(name, content):
    return f"<{name}>{content}</{name}>"
