"""Follows a page as its reader would, in a folder of its own, on free ports of loopback."""

import os
import re
import shlex
import signal
import subprocess
import sys
import sysconfig
from contextlib import ExitStack, suppress

from manual.pages import PYTHONS
from real_triton import free_ports

USUAL_PORTS = ("8000", "8001", "8002", "8080", "8501", "6379", "11434")
# Anything else may install something or reach beyond this machine, so a page must excuse it.
PROGRAMS = {"inferry", "python", "pip", "curl", "openssl", "export", "printf", "cat", "until"}
# The programs that go on running, and what each says once it is ready.
SERVERS = {"inferry serve": "Ready", "inferry worker": "Taking", "redis-server": "Ready to accept"}


class Reader(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.servers = folder, {}
        self.ports = dict(zip(USUAL_PORTS, map(str, free_ports(len(USUAL_PORTS))), strict=True))
        (folder / ".curlrc").write_text("fail-with-body\nno-progress-meter\nnoproxy = *\n")
        self.environment = os.environ | {
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join(str(folder / name) for name in ("src", "site")),
            "CURL_HOME": str(folder),
            "INFERRY_CACHE": str(folder / "cache"),
            "INFERRY_HTTP_PORT": self.ports["8000"],
            "INFERRY_GRPC_PORT": self.ports["8001"],
            "INFERRY_METRICS_PORT": self.ports["8002"],
            "INFERRY_SEED": "1",
            "PIP_TARGET": str(folder / "site"),
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",  # which, in pip's variables, turns it off
        }
        self.callback(lambda: [*map(self._stop, [*self.servers])])

    def follow(self, block):
        assert not re.search(r"\bray\b", block.text, re.I), "Ray needs a network of its own."
        text = re.sub(r"\b\d{4,5}\b", lambda found: self.ports.get(found[0], found[0]), block.text)
        block = block._replace(text=text.replace("0.0.0.0", "127.0.0.1"))
        if block.file:
            printed = self._save(block)
        elif block.language in PYTHONS:
            (self.folder / "example.py").write_text(block.text)
            printed = self._run(f"{shlex.quote(sys.executable)} example.py")
        else:
            printed = "".join(map(self._type, block.commands))
        for promise in block.promises:
            assert promise in printed, f"{promise!r} is not in:\n{printed}"

    def _save(self, block):
        file, lines = self.folder / block.file, block.text.splitlines(keepends=True)[1:]
        file.parent.mkdir(parents=True, exist_ok=True)
        if block.language != "diff":
            file.write_text("".join(lines))
            return ""
        old, new = ("".join(x[1:] for x in lines if x[0] != other) for other in "+-")
        assert file.read_text().count(old) == 1
        file.write_text(file.read_text().replace(old, new))
        return ""

    def _type(self, command):
        if server := next(filter(command.startswith, SERVERS), None):
            return self._start(server, command)
        assert command.split()[0] in PROGRAMS, f"{command!r} needs an excuse."
        if exported := re.match(r"export (\w+)=", command):
            self.environment[exported[1]] = self._run(f'{command}\nprintf %s "${exported[1]}"')
            return ""
        return self._run(command)

    def _spawn(self, command):
        return subprocess.Popen(
            ["bash", "-eo", "pipefail", "-c", command],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def _run(self, command):
        process = self._spawn(command)
        try:
            printed = process.stdout.read()
            assert process.wait() == 0, f"{command}\n{printed}"
        finally:
            _end(process)
        return printed

    def _start(self, server, command):
        """In another terminal, and in place of the last of its kind."""
        self._stop(server)
        self.servers[server], printed = self._spawn(command), ""
        while SERVERS[server] not in printed:
            line = self.servers[server].stdout.readline()
            assert line, f"{command}\n{printed}"
            printed += line
        return printed

    def _stop(self, server):
        if process := self.servers.pop(server, None):
            _end(process)


def _end(process):
    with process, suppress(ProcessLookupError):
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
