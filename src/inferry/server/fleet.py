"""A server's models: those named on the command line, and those of its repositories."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from inferry.backends.runtime import Runtime
from inferry.core.child import in_thread
from inferry.core.errors import InferryError, LoadError
from inferry.core.model import Model, Registry
from inferry.engine.loading import Settings
from inferry.protocols.kserve.service import Rules
from inferry.repository.building import Options
from inferry.repository.repository import Repository
from inferry.server.sources import Plan, plan

log = logging.getLogger("inferry")

_GO_ON = "To serve the rest, add --exit-on-error=false."


@dataclass(frozen=True)
class Repositories:
    roots: Sequence[Path] = ()
    options: Options = field(default_factory=Options)
    mode: str = "none"
    wanted: Sequence[str] = ()
    poll_seconds: float = 15
    exits_on_error: bool = True


@dataclass(frozen=True)
class Recipe:
    """All that a fleet is made from. It can be pickled, for a replica on another machine."""

    models: Sequence[str]  # each as `[NAME=]MODEL`
    settings: Settings
    open_file: Callable[[Path], Runtime]
    batch_size: int | None  # of model files, if a flag has given one
    repositories: Repositories
    rules: Rules

    def fleet(self) -> "Fleet":
        plans = [plan(each, self.settings, self.open_file, self.batch_size) for each in self.models]
        return Fleet(plans, self.repositories)


class Fleet:
    def __init__(self, plans: Sequence[Plan], repositories: Repositories) -> None:
        self._plans, self._given = plans, repositories
        self.models = Registry(Model(each.name) for each in plans)
        self.serves_tensors = bool(repositories.roots) or any(each.takes_tensors for each in plans)
        self.repository = None
        if repositories.roots:
            self.repository = Repository(
                [root.expanduser() for root in repositories.roots],
                self.models,
                repositories.options,
                repositories.mode,
                repositories.wanted,
            )

    async def load(self) -> None:
        """The repositories come last, since their ensembles may have any model as a step."""
        for each in self._plans:
            model = self.models.find(each.name)
            try:
                model.capabilities = tuple(await in_thread(each.load))
            except InferryError as error:
                if not self._given.exits_on_error:
                    model.failure = str(error)
                    log.error("%r failed to load. %s", each.name, error)
                elif len(self._plans) > 1:
                    raise LoadError(f"{each.name} failed to load. {error}\n{_GO_ON}") from error
                else:
                    raise
        failed = await self.repository.start() if self.repository else []
        if failed and self._given.exits_on_error:
            raise LoadError(f"{', '.join(failed)} failed to load, as the log says. {_GO_ON}")

    async def watch(self) -> None:
        while self.repository and self._given.mode == "poll":
            await asyncio.sleep(self._given.poll_seconds)
            try:
                await self.repository.poll()
            except Exception:
                log.exception("Failed to poll the repository")

    def close(self) -> None:
        """Fails the requests in flight."""
        for model in self.models.every_version():
            for capability in model.capabilities:
                capability.close()
        if self.repository:
            self.repository.close()

    async def stop(self) -> None:
        self.close()
        if self.repository:
            await self.repository.stop()
