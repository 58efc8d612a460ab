"""The server's end: an executor whose steps a worker runs."""

import threading
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from inferry.backends.isolation import IsolatedWorker, LibraryError
from inferry.core.errors import ChangedFileError, InferryError, LoadError, WorkerError
from inferry.core.files import first_changed, stamps
from inferry.core.memory import Account, DeviceAccount, current_account
from inferry.core.supervisor import Supervisor
from inferry.engine._native import PAGE_TOKENS
from inferry.engine.executors.base import ByGroup, Executor, Feed, Floats, Step
from inferry.engine.executors.instruction_sets import instruction_set
from inferry.engine.models.outputs import Output
from inferry.engine.operations import Operation
from inferry.fallback.messages import Continuation, LoadRequest, ModelSizes

_BROKEN_PROMISES = (
    "inputs run one at a time, nothing is reused or guessed ahead, one failure ends all that are "
    "running, and answers may differ in their last bits"
)


class Session:
    """A worker that has read a checkpoint's config. After a crash, the next call starts another."""

    def __init__(self, request: LoadRequest, lack: str) -> None:
        """`lack` says why the engine can't run it."""
        self.request, self.lack = request, lack
        self._stamps = stamps(list(request.folder.iterdir()))
        self._turn = threading.Lock()
        self._preparations: list[tuple[Any, ...]] = []
        self._supervisor, self._worker = Supervisor("transformers"), IsolatedWorker()
        self.sizes: ModelSizes = self.prepare("open", request)

    def prepare(self, *call: Any) -> Any:
        """A call that a new worker must be sent too."""
        self._preparations.append(call)
        try:
            return self._worker.call(_in_worker, *call)
        except (LibraryError, LoadError, WorkerError) as error:
            self.close()
            raise LoadError(f"{self.lack} Nor can transformers run it: {error}") from None

    def run(self, *call: Any) -> Floats:
        with self._turn:
            try:
                if not self._worker.is_usable():
                    self._restart()
                output: Floats = self._worker.call(_in_worker, *call)
            except LibraryError as error:
                raise InferryError(f"transformers failed: {error}") from None
        return output

    def close(self) -> None:
        with self._turn:
            self._worker.stop()

    def _restart(self) -> None:
        self._worker.stop()
        if changed := first_changed(self._stamps):
            raise ChangedFileError(changed)
        with self._supervisor.starting():
            self._worker = IsolatedWorker()
            with self._worker.stopping_on_error():
                for call in self._preparations:
                    self._worker.call(_in_worker, *call)


def _in_worker(method: str, *arguments: object) -> Any:
    """Only a worker imports PyTorch."""
    return getattr(import_module("inferry.fallback.worker").model, method)(*arguments)


class TransformersExecutor(Executor):
    """Its pages hold only tokens. The worker finds its keys and values by those."""

    def __init__(
        self,
        session: Session,
        operations: Sequence[Operation],
        precision: str,
        threads: int,
        device: str,
    ) -> None:
        super().__init__(precision, threads, instruction_set())  # tokens are drawn here
        self._session, self.device = session, device
        value_bytes = 4 if precision == "fp32" else 2
        if device == "cpu":
            current_account().charge("weights", session.prepare("count_weights") * value_bytes)
        self.weight_bytes, self._free_bytes = session.prepare(
            "load", operations, precision, threads, device
        )
        self.page_bytes = ByGroup(PAGE_TOKENS * session.sizes.cached_values * value_bytes)

    def describe(self) -> dict[str, str | int]:
        facts = {**super().describe(), "instruction_set": self.device}
        return {**facts, "backend": "transformers", "slow_path": _BROKEN_PROMISES}

    def memory(self) -> Account:
        return super().memory() if self.device == "cpu" else DeviceAccount(self._free_bytes)

    def reserve_cache(self, pages: ByGroup) -> None:
        self._pages = np.empty((pages.full, PAGE_TOKENS), np.int32)

    def run(self, step: Step) -> Floats:
        if self._session.request.output is not Output.TOKENS:
            return self._session.run("encode", step.feeds)
        for _, source, target in step.copies:
            self._pages[target] = self._pages[source]
        for feed in (*step.sources, *step.feeds) if self._has_encoder else step.feeds:
            page, slot = np.divmod(feed.position + np.arange(len(feed.tokens)), PAGE_TOKENS)
            self._pages[np.take(feed.pages, page), slot] = feed.tokens
        # A prompt runs whole, with its last chunk: not every model can go on by several tokens.
        wanted = [self._continuation(feed) for feed in step.feeds if feed.wanted]
        return self._session.run("decode", wanted, self._pages.size)

    def close(self) -> None:
        self._session.close()

    @property
    def _has_encoder(self) -> bool:
        return self._session.sizes.start_token is not None

    def _continuation(self, feed: Feed) -> Continuation:
        def read(pages: Sequence[int], count: int) -> tuple[int, ...]:
            return tuple(self._pages[list(pages)].ravel()[:count].tolist())

        source = read(feed.source_pages, feed.source_tokens) if self._has_encoder else ()
        return Continuation(source, read(feed.pages, feed.position + len(feed.tokens)), feed.wanted)
