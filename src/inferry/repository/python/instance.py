"""An instance of a Python model: a worker process, replaced whenever it dies."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

from inferry.core.background import in_thread
from inferry.core.errors import ChangedFileError, InferryError, LoadError
from inferry.core.model import State
from inferry.core.supervisor import CrashError, Supervisor
from inferry.repository.python import wire
from inferry.repository.python.environments import Environment
from inferry.repository.python.process import ModelWorker, RaisedError
from inferry.repository.python.services import Services
from inferry.repository.python.sources import Sources
from inferry.repository.scheduling.call import Instance, TensorCall

log = logging.getLogger("inferry")

_LOAD_SECONDS, _FINALIZE_SECONDS = 3600, 30


class PythonInstance(Instance):
    """Call `import_model`, then `start`."""

    state = State.LOADING

    def __init__(
        self,
        name: str,
        file: Path,
        version_folder: Path,
        services: Services,
        sources: Sources,
        environment: Environment,
    ) -> None:
        super().__init__()
        self._name, self._services, self._sources = name, services, sources
        self._environment = environment
        self._paths = str(file.absolute()), str(version_folder.absolute())
        self._worker: ModelWorker | None = None
        self._replacing: asyncio.Task[None] | None = None
        self._supervisor = Supervisor(name, self._on_change)
        self._is_outdated = False  # its files have changed, so its worker can't be replaced

    @property
    def is_well(self) -> bool:
        return self._worker is not None and self._worker.is_well and not self._is_outdated

    async def import_model(self, config: str | None = None) -> str | None:
        """Returns the config, in JSON, as the model has completed it."""
        self._worker = ModelWorker(self._name, self._services, self._environment.interpreter)
        await self._worker.connect()
        return (await self._load(wire.Import(*self._paths, config))).config

    async def start(
        self,
        order: wire.Initialize,
        timeout: float,
        warm_up: Callable[[Instance], Awaitable[None]],
    ) -> None:
        self._order, self._timeout, self._warm_up = order, timeout, warm_up
        await self._initialize()

    async def run(self, calls: list[TensorCall]) -> tuple[float, float]:
        assert self._worker
        self._supervisor.has_run = True
        done = await self._worker.execute(calls, self._timeout)
        return done.began, done.ended

    async def stop(self) -> None:
        was_ready = self.state is State.READY
        self._supervisor.stopped()
        if self._replacing:
            self._replacing.cancel()
        if self._worker:
            try:
                if was_ready and self._worker.is_idle:
                    await self._worker.order(wire.Finalize(), _FINALIZE_SECONDS)
            except (RaisedError, CrashError) as error:
                log.error("The model %r failed to finalize: %s", self._name, error)
            finally:
                self._worker.process.kill()
            await self._worker.ended
        self._environment = Environment()  # its files go now, and not at some later collection

    async def _initialize(self) -> None:
        assert self._worker
        await self._load(self._order)
        await self._warm_up(self)
        self._worker.on_end = self._on_end
        self._supervisor.started()

    async def _load(self, order: wire.Order) -> wire.Done:
        assert self._worker
        try:
            return await self._worker.order(order, _LOAD_SECONDS)
        except RaisedError as error:
            raise LoadError(f"{error.place or self._paths[0]}: {error}") from error
        except CrashError as error:
            raise LoadError(f"{self._paths[0]}: The worker {error} while it loaded.") from None

    def _on_end(self, ending: str) -> None:
        if self.state is not State.STOPPED:
            self._supervisor.lost(ending)
            self._replacing = asyncio.create_task(self._replace())

    async def _replace(self) -> None:
        while True:
            await asyncio.sleep(self._supervisor.delay())
            try:
                await in_thread(self._sources.check)
                self._is_outdated = False
                await self.import_model()
                return await self._initialize()
            except (InferryError, OSError) as error:
                self._is_outdated = isinstance(error, ChangedFileError)
                self._supervisor.failed_to_start(error)
                pause = self._supervisor.delay()
                log.error("Can't restart %r. Trying again in %.2g s. %s", self._name, pause, error)
                assert self._worker
                self._worker.process.kill()

    def _on_change(self) -> None:
        self.state = self._supervisor.state
        for watcher in self.watchers:
            watcher()
