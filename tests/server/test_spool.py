"""The spool, used as a front end uses it: by files alone."""

import errno
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from datetime import datetime, timezone
from pathlib import Path

import pytest
import tiny
from support import INFERRY, serving, wait_until

from inferry.protocols.spool import backlog, claims
from inferry.protocols.spool.backlog import Backlog
from inferry.protocols.spool.claims import Desk
from inferry.protocols.spool.watching import Change, is_local


class FrontEnd:
    def __init__(self, root):
        self.root, self.requests, self.flags = root, root / "requests", root / "flags"
        self.requests.mkdir(exist_ok=True)

    def send(self, name, content):
        (self.requests / name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )

    def read(self, name):
        wait_until((self.requests / name).exists)
        return (self.requests / name).read_bytes().decode()

    def status(self):
        (self.flags / "status.flag").touch()
        wait_until(lambda: not (self.flags / "status.flag").exists())
        lines = (self.flags / "status.back").read_text().splitlines()
        return dict(line.split(": ") for line in lines)

    def names(self):
        return sorted(file.name for file in self.requests.glob("[!.]*"))


@pytest.fixture
def front(tmp_path):
    return FrontEnd(tmp_path)


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    root = tmp_path_factory.mktemp("echo")
    with serving("--echo", "--spool", root):
        yield FrontEnd(root)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_an_answer_is_plain_utf8(echo, encoding):
    echo.send(f"{encoding}.request", "café 船\r\n".encode(encoding))
    assert echo.read(f"{encoding}.back") == "debug-echo: café 船\r\n"
    assert f"{encoding}.request" not in echo.names()


def test_a_writer_who_pauses_is_waited_for(echo):
    with (echo.requests / "slow.request").open("w") as stream:
        print("first", end=" ", file=stream, flush=True)
        assert (echo.requests / "slow.request").read_text()  # a reader's close is no writer's
        time.sleep(backlog.SETTLE_SECONDS + 0.5)
        echo.send("later.request", "x")
        assert echo.read("later.back")
        stream.write("second")
    assert echo.read("slow.back") == "debug-echo: first second"


def test_a_failure_keeps_its_prompt_and_can_be_sent_again(echo, tmp_path):
    echo.send("bad.request", b"caf\xe9")
    assert "isn't UTF-8" in echo.read("bad.error")
    assert (echo.requests / "bad.failed").read_bytes() == b"caf\xe9"
    echo.send("bad.request", "café")
    assert echo.read("bad.back") == "debug-echo: café"
    assert "bad.error" not in echo.names()

    (tmp_path / "secret").write_text("not for the front end")
    (echo.requests / "link.request").symlink_to(tmp_path / "secret")
    os.mkfifo(echo.requests / "pipe.request")
    echo.send("big.request", b"x" * ((16 << 20) + 1))
    echo.send("list.request.json", "[]")
    for name, cause in (("link", "plain"), ("pipe", "plain"), ("big", "limit"), ("list", "object")):
        assert cause in echo.read(f"{name}.error")


def test_an_answer_that_cannot_be_written_waits_and_holds_up_no_other(echo):
    (echo.requests / "stuck.back").mkdir()
    for name in ("stuck", "free"):
        echo.send(f"{name}.request", name)
    assert echo.read("free.back") == "debug-echo: free"
    (echo.requests / "stuck.back").rmdir()
    assert echo.read("stuck.back") == "debug-echo: stuck"


def test_a_model_answers_prompts_and_tasks_and_quits(front, llama, generator, tmp_path):
    embedder = tiny.save(tiny.model("bert", ""), tmp_path / "embed")
    messages = [{"role": "user", "content": "Hi"}]
    chat = {"model": "tiny", "messages": messages, "max_tokens": 9, "seed": 3}
    short, long = "The ferry", tiny.PROSE[:300]
    front.send("short.request", short)
    front.send("long.request", long)
    front.send("endless.request", tiny.PROSE[:3000])
    front.send("chat.request.json", json.dumps(chat).encode("utf-16"))
    front.send("embed.request.json", json.dumps({"model": "embed", "input": "the ferry"}))
    front.send("typo.request.json", json.dumps({**chat, "temprature": 1}))
    flags = ["--precision", "fp32", "--spool-temperature", 0, "--spool-tokens", 30]
    with serving(embedder, llama, "--spool", front.root, *flags) as served:
        used = generator.generate(short, max_tokens=1).prompt_tokens
        for name, prompt, count in (("short", short, 30 - used), ("long", long, 20)):
            expected = generator.generate(prompt, max_tokens=count, min_tokens=1, temperature=0)
            assert front.read(f"{name}.back") == prompt + expected.text
        reply = json.loads(front.read("chat.back.json"))["choices"][0]["message"]["content"]
        assert reply == generator.chat(messages, max_tokens=9, seed=3).text
        assert len(json.loads(front.read("embed.back.json"))["data"][0]["embedding"]) == 72
        assert "context length is 256" in front.read("endless.error")
        assert "Did you mean temperature?" in front.read("typo.error")

        status = front.status()
        assert list(status) == ["DateTime", "Status", "HandledRequestsCount"]
        assert (status["Status"], status["HandledRequestsCount"]) == ("running", "6")
        assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", status["DateTime"])
        told = datetime.fromisoformat(f"{status['DateTime']}+00:00")
        assert abs(datetime.now(timezone.utc) - told).total_seconds() < 60

        front.send("last.request.json", json.dumps({**chat, "max_tokens": 230, "n": 60}))
        wait_until(lambda: "last.request.json" not in front.names())
        (front.flags / "quit.flag").touch()
        assert served.process.wait(30) == 0
    assert "last.back.json" in front.names()
    assert [file.name for file in front.flags.iterdir()] == ["status.back"]


def test_the_status_is_answered_during_a_load(front, tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(600)")
    front.send("early.request", "Hi")
    with serving(f"{tmp_path}/slow.py:f", "--spool", front.root, ready=False) as served:
        assert front.status()["Status"] == "initilising"
        (front.flags / "quit.flag").touch()
        assert served.process.wait(30) == 0
    assert front.names() == ["early.request"]


def test_begun_work_outlives_a_kill_and_a_cut_short_drain(front, endless):
    front.send("a.request.json", '{"prompt": "Hi", "max_tokens": 190000, "ignore_eos": true}')
    for ending in (signal.SIGKILL, signal.SIGTERM):
        with serving(endless, "--spool", front.root, "--drain-seconds", 0) as served:
            wait_until(lambda: front.status()["Status"] == "generating_text")
            served.process.send_signal(ending)
            served.process.wait(30)
        assert front.names() == ["a.request.json"] * (ending == signal.SIGTERM)
    assert not list(front.flags.glob("*.hb.flag"))


def test_servers_share_a_folder_and_each_request_is_answered_once(front, tmp_path):
    names = {f"{number:04}" for number in range(1500)}
    places = ["--spool-requests", front.requests, "--spool-flags", tmp_path / "apart"]
    answered = []

    def collect():
        for file in front.requests.glob("*.back"):
            assert file.read_text() == f"debug-echo: {file.stem}"
            answered.append(file.stem)
            file.unlink()
        return len(answered) >= len(names)

    with ExitStack() as stack:
        servers = [stack.enter_context(serving("--echo", *places)) for _ in range(3)]
        assert len(list(tmp_path.glob("apart/*.hb.flag"))) == 3
        for number, name in enumerate(names):
            front.send(f"{name}.request", name)
            if number in (500, 1000):
                servers.pop().process.kill()
        wait_until(collect)
        wait_until(lambda: len(list(tmp_path.glob("apart/*.hb.flag"))) == 1)
        collect()
    assert sorted(answered) == sorted(names)


def test_spool_flags_need_a_spool(llama):
    result = subprocess.run([*INFERRY, "serve", llama, "--spool-tokens", "5"], capture_output=True)
    assert b"need --spool DIR" in result.stderr


@pytest.mark.parametrize("outcome", ["back", "error"])
@pytest.mark.parametrize("dies_at", range(5))
def test_a_death_at_any_step_leaves_the_request_or_its_whole_outcome(
    front, monkeypatch, outcome, dies_at
):
    front.send("a.request", "Hi")
    dying, steps = Desk(front.requests), iter(range(9))

    def mortal(act):
        def step(*arguments):
            if next(steps) == dies_at:
                raise SystemExit
            return act(*arguments)

        return step

    with monkeypatch.context() as patch, suppress(SystemExit):
        for owner, name in ((Path, "rename"), (Path, "unlink"), (os, "fsync")):
            patch.setattr(owner, name, mortal(getattr(owner, name)))
        dying.claim("a.request")
        dying.finish("a.request", outcome, b"whole")
    os.close(dying._lock)
    assert Desk(front.requests).clear_abandoned() == [dying.id]
    finished = {"back": ["a.back"], "error": ["a.error", "a.failed"]}[outcome]
    assert front.names() == (["a.request"] if dies_at < 3 else finished)
    assert front.read(front.names()[0]) == ("Hi" if dies_at < 3 else "whole")


def test_a_silent_server_loses_its_work_and_cannot_answer_twice(front, monkeypatch):
    now = [0]
    monkeypatch.setattr(claims, "monotonic", lambda: now[0])
    front.send("a.request", "Hi")
    silent, heir = Desk(front.requests), Desk(front.requests)
    assert silent.claim("a.request")
    assert not heir.claim("a.request")
    for now[0] in (0, 9, 18):
        os.utime(silent._folder / "lock", (now[0], now[0]))  # by a clock that is decades out
        assert heir.clear_abandoned() == []
    now[0] = 29
    assert heir.clear_abandoned() == [silent.id]
    silent.set_up()
    silent.finish("a.request", "back", b"late")
    assert front.names() == ["a.request"]


def take_all(waiting):
    names = list(iter(lambda: waiting.take(lambda _: False), None))
    for name in names:
        (waiting._folder / name).unlink()
    return names


def test_the_oldest_goes_first(front):
    for age, name in enumerate("cadb"):
        front.send(f"{name}.request", "Hi")
        os.utime(front.requests / f"{name}.request", (0, 1000 - age))
    front.send("._a.request", "attributes")
    waiting = Backlog(front.requests, 0)
    waiting.poll()
    assert take_all(waiting) == [f"{name}.request" for name in "bdac"]


def test_a_writer_who_came_before_the_server_is_seen(front):
    if not is_local(front.requests):
        pytest.skip("It needs a local disk under Linux.")
    with (front.requests / "a.request").open("w") as stream:
        print("Hi", file=stream, flush=True)
        waiting = Backlog(front.requests, 0)
        waiting.poll()
        assert take_all(waiting) == []
    waiting.poll()
    assert take_all(waiting) == ["a.request"]


def test_on_a_network_drive_a_request_settles_unless_events_tell_more(front, monkeypatch):
    now = [100.0]
    monkeypatch.setattr(backlog, "is_local", lambda _: False)
    monkeypatch.setattr(backlog, "monotonic", lambda: now[0])
    waiting = Backlog(front.requests, None)
    for name in ("far", "growing", "open", "closed"):
        front.send(f"{name}.request", "Hi")
    front.send("unwritten.request", "")
    waiting.note("unwritten.request", Change.CREATED)
    waiting.note("open.request", Change.WRITTEN)
    waiting.note("closed.request", Change.CLOSED)
    for now[0], expected in ((100, "closed"), (101, None), (102, "far"), (103, "growing")):
        if expected is None:
            front.send("growing.request", "Hi there")
        waiting.poll()
        assert take_all(waiting) == [f"{expected}.request"] * bool(expected)
    waiting.note("open.request", Change.CLOSED)
    assert take_all(waiting) == ["open.request"]


def test_a_request_that_kills_its_servers_fails_alone(front, tmp_path):
    fatal = "import os; from inferry.protocols.spool import answering as a; real = a.decode\n"
    fatal += "a.decode = lambda x, *rest: os._exit(9) if x == b'fatal' else real(x, *rest)\n"
    command = [sys.executable, "-c", f"{fatal}from inferry.cli import main; main()", "serve"]
    command += ["--echo", "--spool", tmp_path, "--allow-http=false"]
    for name in ("fatal", "innocent"):
        front.send(f"{name}.request", name)
    for _ in range(4):
        assert subprocess.run(command, stdout=subprocess.DEVNULL, timeout=60).returncode == 9
    with serving("--echo", "--spool", tmp_path):
        assert front.read("fatal.error").startswith("4 servers died with this request")
        assert front.read("innocent.back") == "debug-echo: innocent"
    assert not [*front.requests.rglob("*.deaths")]


def test_an_answer_that_fills_the_drive_leaves_no_draft(front, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    desk = Desk(front.requests)
    front.send("a.request", "a")
    desk.claim("a.request")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        desk.finish("a.request", "back", b"too much")
    assert [file.parent.name for file in front.requests.rglob("a.*")] == ["request"]
