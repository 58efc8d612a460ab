"""Giving the manager its models: those that are named, of repositories, and in the hub's cache."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from inferry.backends.runtime import Runtime
from inferry.core.background import in_thread
from inferry.core.errors import InferryError, LoadError
from inferry.core.manager import ModelManager
from inferry.core.memory import ledger
from inferry.core.model import Model
from inferry.core.paths import user_path
from inferry.core.slots import LoadPolicy
from inferry.engine.loading import Settings
from inferry.protocols.kserve.service import ServiceOptions
from inferry.protocols.monitoring import MonitoringOptions
from inferry.repository.building import BuildOptions
from inferry.repository.repository import Repository
from inferry.repository.stores.address import Address
from inferry.server.sources import ModelSource, checkpoint_source, load_model, name_of, read_source
from inferry.tasks.downloads import cached_models

log = logging.getLogger("inferry")

_GO_ON = "To serve the rest, add --exit-on-error=false."
_CACHE_POLL_SECONDS = 5


@dataclass(frozen=True)
class Repositories:
    roots: Sequence[Path] = ()
    options: BuildOptions = field(default_factory=BuildOptions)
    mode: str = "none"
    wanted: Sequence[str] = ()
    poll_seconds: float = 15
    exits_on_error: bool = True
    stores: Sequence[Address] = ()  # the roots that aren't on this machine


@dataclass(frozen=True)
class Overrides:
    """What a config file says of one model."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    on_demand: bool | None = None
    keep_alive: float | None = None


@dataclass(frozen=True)
class ServerConfig:
    """It can be pickled, for a replica on another machine."""

    models: Sequence[str]  # each as `[NAME=]MODEL`
    settings: Settings
    open_file: Callable[..., Runtime]
    batch_size: int | None  # of model files, if a flag has given one
    repositories: Repositories
    service: ServiceOptions
    policy: LoadPolicy = field(default_factory=LoadPolicy)
    memory_budget: int | None = None
    overrides: Mapping[str, Overrides] = field(default_factory=dict)  # by the model's name
    monitoring: MonitoringOptions = field(default_factory=MonitoringOptions)

    def overrides_of(self, name: str) -> Overrides:
        return self.overrides.get(name) or Overrides()

    def source(self, argument: str) -> ModelSource:
        own = self.overrides_of(name_of(argument)).settings
        for_files = {key: own[key] for key in ("precision", "device", "threads") if key in own}
        open_file = partial(self.open_file, **for_files)
        batch_size = own.get("max_batch_size", self.batch_size)
        return read_source(argument, partial(replace, self.settings, **own), open_file, batch_size)


class Startup:
    def __init__(self, config: ServerConfig) -> None:
        self.config, self._given = config, config.repositories
        ledger().budget = config.memory_budget or ledger().budget
        self.models = ModelManager(policy=config.policy)
        self._sources = list(map(config.source, config.models))
        for source in self._sources:
            self._add(source)
        roots: list[Path | Address] = [user_path(root) for root in self._given.roots]
        roots += self._given.stores
        self.serves_tensors = bool(roots) or any(each.takes_tensors for each in self._sources)
        self._serves_cache = config.policy.on_demand and not (roots or config.models)
        self.repository = None
        if roots:
            given = self._given
            self.repository = Repository(
                roots, self.models, given.options, given.mode, given.wanted
            )

    async def load(self) -> None:
        """The repositories come last, since their ensembles may have any model as a step."""
        for source in self._sources:
            placeholder = self.models.find(source.name)
            try:
                placeholder.facts = await in_thread(source.fetch)
                if not placeholder.is_on_demand:
                    await self._load(source, placeholder)
            except InferryError as error:
                if not self._given.exits_on_error:
                    placeholder.failure = str(error)
                    self.models.events["load_failures", source.name] += 1
                    log.error("%r failed to load. %s", source.name, error)
                elif len(self._sources) > 1:
                    raise LoadError(f"{source.name} failed to load. {error}\n{_GO_ON}") from error
                else:
                    raise
        if self._serves_cache:
            await self._offer_cached_models()
        failed = await self.repository.start() if self.repository else []
        if failed and self._given.exits_on_error:
            raise LoadError(f"{', '.join(failed)} failed to load, as the log says. {_GO_ON}")

    async def watch(self) -> None:
        if self._serves_cache:
            await _repeat(self._offer_cached_models, _CACHE_POLL_SECONDS)
        elif self.repository and self._given.mode == "poll":
            await _repeat(self.repository.poll, self._given.poll_seconds)

    def _add(self, source: ModelSource) -> Model:
        own, placeholder = self.config.overrides_of(source.name), Model(source.name)
        for name in own.settings.get("lora", ()):
            placeholder.add_adapter(name)

        async def unload() -> None:
            self.models.replace(source.name, [])

        is_on_demand = self.config.policy.on_demand if own.on_demand is None else own.on_demand
        if is_on_demand:
            load = partial(self._load, source, placeholder)
            self.models.offer(
                placeholder, load, unload if source.can_unload else None, own.keep_alive
            )
        else:
            self.models.add(placeholder)
        return placeholder

    async def _load(self, source: ModelSource, placeholder: Model) -> None:
        make = partial(in_thread, partial(load_model, source, placeholder.adapters))
        model = await self.models.build(source.name, placeholder.version, make)
        model.facts, model.created = placeholder.facts, placeholder.created
        self.models.replace(source.name, [model])
        if placeholder.is_on_demand:
            log.info("Loaded %r", source.name)

    async def _offer_cached_models(self) -> None:
        """Each is loaded by its path, so that no request can start a download."""
        found = {each.name: each for each in await in_thread(cached_models)}
        for name in self.models.slots.keys() - found.keys():
            self.models.withdraw(name)
        for name in sorted(found.keys() - self.models.slots.keys()):
            settings = replace(self.config.settings, **self.config.overrides_of(name).settings)
            source = checkpoint_source(name, str(found[name].path), settings)
            self._add(source).facts = found[name].facts


async def _repeat(poll: Callable[[], Any], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await poll()
        except Exception:
            log.exception("Failed to look for changes to the models")
