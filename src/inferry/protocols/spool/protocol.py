"""The spool's two threads. One tends the requests, and one the flags, so that neither a slow drive
nor a long listing holds up the event loop, a status or a heartbeat.
"""

import asyncio
import logging
import secrets
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from time import monotonic

from inferry.core.background import in_thread
from inferry.core.errors import InferryError, LoadError, WorkerError
from inferry.core.manager import ModelManager
from inferry.core.model import Lifecycle
from inferry.core.throttle import Throttle
from inferry.protocols.spool.answering import Answerer
from inferry.protocols.spool.backlog import Backlog
from inferry.protocols.spool.claims import Desk
from inferry.protocols.spool.options import SpoolOptions
from inferry.protocols.spool.watching import Change, Watcher
from inferry.transport.asgi import AsgiApp, as_refusal

log = logging.getLogger("inferry")

_HEARTBEAT_SECONDS = 2
# After so many servers have died with a request, it runs alone, and then it fails.
_SUSPECT, _GUILTY = 2, 4
_IN_FLIGHT = 64  # fills a batch, and leaves the rest to other servers

_complaints = Throttle()


class SpoolProtocol:
    def __init__(
        self, options: SpoolOptions, models: ModelManager, app: AsgiApp, lifecycle: Lifecycle
    ) -> None:
        self._flags, self._lifecycle = options.flags, lifecycle
        self._in_flight: dict[str, Future[bytes]] = {}
        self._undelivered: dict[str, Future[bytes]] = {}
        self._suspect: str | None = None  # a request that is to run with no other
        self._num_handled = 0
        self._next_poll = self._next_beat = 0.0
        self._is_draining = self._is_drained = False
        try:
            for folder in (options.requests, options.flags):
                folder.mkdir(parents=True, exist_ok=True)
            self._desk = Desk(options.requests)
            self._heartbeat = options.flags / f"{self._desk.id}.hb.flag"
            self._beat()
        except OSError as error:
            raise LoadError(f"The spool can't use {error.filename}: {error.strerror}.") from None
        self._answerer = Answerer(options, models, app)
        self._backlog = Backlog(options.requests, options.settle_seconds)
        self._request_news, self._flag_news = Watcher(options.requests), Watcher(options.flags)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._threads = [in_thread(self._tend_requests, "inferry-spool")]
        self._threads.append(in_thread(self._tend_flags, "inferry-spool-flags"))
        for thread in self._threads:  # a server whose spool has failed must not seem well
            thread.add_done_callback(lambda _: self._lifecycle.quit())

    def wake(self) -> None:
        self._request_news.wake()

    def drain(self) -> None:
        self._is_draining = True
        self.wake()

    async def join(self) -> None:
        await asyncio.gather(*self._threads)

    def _tend_requests(self) -> None:
        try:
            while self._in_flight or not self._is_draining:
                self._serve()
            with _surviving():
                self._desk.leave()
        finally:
            self._is_drained = True
            self._flag_news.wake()

    def _serve(self) -> None:
        for name, change in self._request_news.wait(max(0, self._next_poll - monotonic())):
            if change is Change.UNKNOWN:
                self._backlog.forget_changes()
            self._backlog.note(name, change)
        for name in [name for name, answer in self._in_flight.items() if answer.done()]:
            self._deliver(name, self._in_flight.pop(name))
            self._suspect = None if name == self._suspect else self._suspect
        if monotonic() >= self._next_poll:
            self._poll()
            self._next_poll = monotonic() + self._request_news.poll_seconds
        if self._suspect and not (self._in_flight or self._is_draining):
            self._start(self._suspect)
        while self._has_room() and (waiting := self._backlog.take(self._is_busy)):
            with _surviving():
                if self._desk.claim(waiting):
                    self._suspect = waiting if self._desk.deaths(waiting) >= _SUSPECT else None
                    if not (self._suspect and self._in_flight):
                        self._start(waiting)

    def _start(self, name: str) -> None:
        self._in_flight[name] = self._begin(name)
        self._in_flight[name].add_done_callback(lambda _: self.wake())

    def _poll(self) -> None:
        with _surviving():
            self._desk.set_up()
            for dead in self._desk.clear_abandoned():
                log.info("Took over the requests of %s.", dead)
                (self._flags / f"{dead}.hb.flag").unlink(missing_ok=True)
        with _surviving():
            self._backlog.poll()
        for name, answer in list(self._undelivered.items()):
            self._deliver(name, answer)

    def _has_room(self) -> bool:
        is_open = self._lifecycle.has_loaded and not (self._is_draining or self._suspect)
        return is_open and len(self._in_flight) + len(self._undelivered) < _IN_FLIGHT

    def _is_busy(self, name: str) -> bool:
        return name in self._in_flight or name in self._undelivered

    def _begin(self, name: str) -> Future[bytes]:
        try:
            if (deaths := self._desk.deaths(name)) >= _GUILTY:
                raise WorkerError(
                    f"{deaths} servers died with this request in hand. It may take more memory "
                    "than they have."
                )
            content = self._desk.read(name)
        except InferryError as error:
            failure: Future[bytes] = Future()
            failure.set_exception(error)
            return failure
        return asyncio.run_coroutine_threadsafe(self._answerer.answer(name, content), self._loop)

    def _deliver(self, name: str, answer: Future[bytes]) -> None:
        if name not in self._undelivered:
            self._num_handled += 1  # first, so that whoever sees the answer finds it in the status
        self._undelivered[name] = answer
        with _surviving():
            try:
                content = answer.result()
            except Exception as error:
                refusal = as_refusal(error)
                if not (self._is_draining and refusal.status == 503):  # else `leave` puts it back
                    self._desk.finish(name, "error", f"{refusal}\n".encode(errors="replace"))
            else:
                self._desk.finish(name, "back", content)
            del self._undelivered[name]

    def _tend_flags(self) -> None:
        while not self._is_drained:
            for chore in (self._beat, self._answer_status, self._answer_quit):
                with _surviving(), suppress(FileNotFoundError):
                    chore()
            self._flag_news.wait(self._flag_news.poll_seconds)
        with _surviving():
            self._heartbeat.unlink(missing_ok=True)

    def _beat(self) -> None:
        if monotonic() >= self._next_beat:
            self._next_beat = monotonic() + _HEARTBEAT_SECONDS
            self._desk.pulse()
            self._flags.mkdir(parents=True, exist_ok=True)
            self._write_flag(self._heartbeat.name)

    def _answer_status(self) -> None:
        flag = self._flags / "status.flag"
        raised = flag.lstat()
        self._write_flag("status.back")
        if flag.lstat().st_mtime_ns == raised.st_mtime_ns:  # or it has been raised again
            flag.unlink()

    def _answer_quit(self) -> None:
        if not self._is_draining:  # or the flag is meant for another server
            (self._flags / "quit.flag").unlink()
            self.drain()
            self._lifecycle.quit()

    def _write_flag(self, name: str) -> None:
        status = "generating_text" if self._in_flight else "running"
        draft = self._flags / f".{secrets.token_hex(8)}"
        try:
            with draft.open("x") as stream:
                stream.write(
                    f"DateTime: {datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%S}\n"
                    # Front ends rely on this spelling.
                    f"Status: {status if self._lifecycle.has_loaded else 'initilising'}\n"
                    f"HandledRequestsCount: {self._num_handled}\n"
                )
            draft.replace(self._flags / name)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def _surviving() -> Iterator[None]:
    """A drive that is full or away may come back, and one file's trouble is no other's."""
    try:
        yield
    except OSError as error:
        if _complaints.allows(error.errno):
            log.error("The spool will try again: %s", error)
