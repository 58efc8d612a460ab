"""Owning requests, so that each is answered once, whichever server dies and whenever it does.

A server's desk is `requests/.inferry-v1/ID/`. It holds a `lock`, and three trays whose files all
bear their request's name: `request/`, `back/` and `error/`. Every step is one rename or removal:

1. The request moves to the desk. Of those who try that at once, one succeeds.
2. Its outcome is written to a tray.
3. The request leaves the desk. From here on, the outcome is known to be whole.
4. The outcome moves out, beside where the request was.

Whoever clears a desk carries out step 4 where step 3 was done, and otherwise undoes step 1. A
file beside the desks counts the servers that have died with each request.
"""

import fcntl
import hashlib
import logging
import os
import re
import secrets
import shutil
import socket
import stat
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Literal

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, TooLargeError
from inferry.protocols.spool.watching import is_local

log = logging.getLogger("inferry")

SILENCE_SECONDS = 10  # after which a server is taken for dead
_DESKS = ".inferry-v1"

Outcome = Literal["back", "error"]


def _sibling(name: str, kind: str) -> str:
    stem, _, ending = name.rpartition(".request")
    return f"{stem}.{kind}{'' if kind == 'error' else ending}"


class Desk:
    def __init__(self, requests: Path) -> None:
        self._requests, self._is_local = requests, is_local(requests)
        self._host = re.sub(r"[^\w-]", "_", socket.gethostname())[:64]
        self.id = f"{self._host}-{os.getpid()}-{secrets.token_hex(3)}"
        self._folder = requests / _DESKS / self.id
        self._lock: int | None = None
        self._pulses: dict[Path, tuple[int, float]] = {}  # others' last, and when it was first seen
        self.set_up()

    def set_up(self) -> None:
        """Makes the desk anew if it has gone, as when its owner was stopped for a while."""
        if (self._folder / "lock").exists():
            return
        for tray in ("request", "back", "error"):
            (self._folder / tray).mkdir(parents=True, exist_ok=True)
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
        self._lock = os.open(self._folder / "new", os.O_RDWR | os.O_CREAT, 0o666)
        with suppress(OSError):  # where there are no locks, the pulse serves
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        (self._folder / "new").rename(self._folder / "lock")  # so it is never seen unlocked

    def pulse(self) -> None:
        with suppress(FileNotFoundError):
            os.utime(self._folder / "lock")

    def claim(self, name: str) -> bool:
        try:
            (self._requests / name).rename(self._folder / "request" / name)
        except FileNotFoundError:
            return False
        return True

    def read(self, name: str) -> bytes:
        file = self._folder / "request" / name
        try:
            if not stat.S_ISREG(file.lstat().st_mode):  # a link could lead to the server's secrets
                raise InvalidRequestError("A request must be a plain file, not a link or a folder.")
            descriptor = os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            with os.fdopen(descriptor, "rb") as stream:
                content = stream.read(min(file.lstat().st_size, limits.BODY_BYTES) + 1)
        except OSError as error:
            raise InvalidRequestError(f"The request can't be read: {error.strerror}.") from None
        if len(content) > limits.BODY_BYTES:
            raise TooLargeError(f"The request is over the limit of {limits.BODY_BYTES} bytes.")
        return content

    def deaths(self, name: str) -> int:
        """How many servers have died with this claimed request in hand."""
        try:
            return self._deaths_file(self._folder / "request" / name).lstat().st_size
        except OSError:
            return 0

    def finish(self, name: str, outcome: Outcome, content: bytes) -> None:
        """Does nothing if another server has taken the request over."""
        request, draft = self._folder / "request" / name, self._folder / outcome / name
        with suppress(FileNotFoundError):
            if os.path.lexists(request):
                _write(draft, content)
                if self.deaths(name):
                    self._deaths_file(request).unlink()
                if outcome == "error":
                    request.rename(self._requests / _sibling(name, "failed"))
                else:
                    request.unlink()
            self._publish(draft)

    def clear_abandoned(self) -> list[str]:
        """Returns the ids of the servers that it found dead."""
        others = [each for each in self._folder.parent.iterdir() if each != self._folder]
        self._pulses = {each: self._pulses[each] for each in others if each in self._pulses}
        dead = []
        for desk in others:
            if desk.is_dir() and not desk.is_symlink() and self._is_abandoned(desk):
                # Under a new name it is out of reach of an owner who wakes, and of other heirs.
                taken = desk.with_name(f"{desk.name.partition('.')[0]}.{secrets.token_hex(4)}")
                with suppress(FileNotFoundError):
                    self._count_death(desk.rename(taken))
                    self._clear(taken)
                    dead.append(desk.name.partition(".")[0])
        return dead

    def leave(self) -> None:
        self._clear(self._folder)
        with suppress(OSError):  # others are still at work
            self._folder.parent.rmdir()

    def _deaths_file(self, request: Path) -> Path:
        """It gets a byte for each death. Another request of the same name has another file."""
        status = request.lstat()
        identity = os.fsencode(f"{request.name}/{status.st_size}/{status.st_mtime_ns}")
        return self._folder.with_name(f"{hashlib.sha256(identity).hexdigest()[:32]}.deaths")

    def _count_death(self, desk: Path) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
        for request in _files(desk / "request"):
            with suppress(OSError):  # then it only gets one more try
                descriptor = os.open(self._deaths_file(request), flags, 0o666)
                with os.fdopen(descriptor, "ab") as tally:
                    tally.write(b"x")

    def _is_abandoned(self, desk: Path) -> bool:
        pulse = 0
        with suppress(OSError), (desk / "lock").open("rb") as lock:
            pulse = os.fstat(lock.fileno()).st_mtime_ns
            if self._is_local or desk.name.rsplit("-", 2)[0] == self._host:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)  # raises while its owner lives
                return True
        if desk not in self._pulses or self._pulses[desk][0] != pulse:
            self._pulses[desk] = pulse, monotonic()
        return monotonic() - self._pulses[desk][1] > SILENCE_SECONDS

    def _clear(self, desk: Path) -> None:
        for draft in (*_files(desk / "back"), *_files(desk / "error")):
            if os.path.lexists(desk / "request" / draft.name):
                draft.unlink()
            else:
                self._publish(draft)
        for request in _files(desk / "request"):
            if os.path.lexists(self._requests / request.name):
                log.warning("%r was sent again, and only the newer is answered.", request.name)
            else:
                request.rename(self._requests / request.name)
        shutil.rmtree(desk, ignore_errors=True)

    def _publish(self, draft: Path) -> None:
        """An earlier request of this name may have left the opposite outcome, which goes first."""
        name, outcome = draft.name, draft.parent.name
        twin = name.removesuffix(".json") if name.endswith(".json") else f"{name}.json"
        is_twins = outcome == "back" and (self._requests / _sibling(twin, "failed")).exists()
        if draft.exists() and not is_twins:  # the two share one NAME.error
            with suppress(OSError):
                (self._requests / _sibling(name, "error" if outcome == "back" else "back")).unlink()
        draft.rename(self._requests / _sibling(name, outcome))


def _write(draft: Path, content: bytes) -> None:
    """A draft that doesn't fit must not keep the drive full."""
    try:
        with draft.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def _files(tray: Path) -> list[Path]:
    return list(tray.iterdir()) if tray.is_dir() and not tray.is_symlink() else []
