"""Keeping a server's models in step with its folders.

A new version takes requests only once it is ready, and the one that it replaces finishes what it
has. If any version of a model fails to load, the model stays as it was.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from inferry.core.background import detached, in_thread
from inferry.core.errors import (
    InferryError,
    InvalidRequestError,
    LoadError,
    UnavailableError,
    UnknownModelError,
    UnsupportedError,
    quote,
)
from inferry.core.manager import ModelManager
from inferry.core.model import Listing, Model, State
from inferry.core.statistics import CustomMetric, Statistics
from inferry.repository.building import BuildContext, Builder, BuildOptions
from inferry.repository.config.report import Finding, Report
from inferry.repository.config.schema import Message
from inferry.repository.layout import Snapshot, chosen_versions
from inferry.repository.model import ConfiguredModel
from inferry.repository.reading import read_folder
from inferry.repository.rollout.plan import read_rollout
from inferry.repository.rollout.routing import route_versions
from inferry.repository.roots import ModelFiles, Roots, files_of
from inferry.repository.stores.address import Address
from inferry.repository.stores.client import StoreError
from inferry.repository.stores.copies import relabel_failure, relabel_finding

log = logging.getLogger("inferry")

_LOADS_AT_ONCE = 4
_UNREAD = Snapshot(0, {})


class RepositoryEntry:
    """All that is known of one name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.lock = asyncio.Lock()
        self.serving: dict[int, Model] = {}
        self.loaded: tuple[Snapshot, str | None] | None = None  # and the config sent for it
        self.tried: Snapshot | None = None
        self.files: ModelFiles | None = None  # of the last try, so the next downloads less
        self.failure: InferryError | None = None  # of the last try
        self.notes: list[Finding] = []
        self.members: set[str] = set()
        self.past_versions: set[int] = set()
        self.is_published = False
        self.was_asked_for = False  # and not only as an ensemble's member
        self.statistics: defaultdict[int, Statistics] = defaultdict(Statistics)


class Repository:
    """`mode` is none, poll or explicit. In explicit mode, it starts with the models `wanted`.

    If the server loads on demand, those stay loaded, and the rest wait for a request.
    """

    def __init__(
        self,
        roots: Sequence[Path | Address],
        models: ModelManager,
        options: BuildOptions,
        mode: str = "none",
        wanted: Sequence[str] = (),
    ) -> None:
        self.roots, self._models, self._mode = Roots(roots), models, mode
        self._context = BuildContext(options, models, self)
        self.takes_loads = mode == "explicit" and not options.is_replica
        self._turns = asyncio.Semaphore(_LOADS_AT_ONCE)
        self._files_in_use: dict[Model, ModelFiles] = {}  # a store's copies last while they're here
        for note in self.roots.strays:
            log.warning("%s", note)
        for address in self.roots.empty_stores:  # where a wrong path is merely empty
            lack = f"{address} holds no model. A repository has NAME/1/model.onnx, or the like."
            if mode == "none":
                raise LoadError(lack)
            log.warning("%s", lack)
        everything = mode != "explicit" or "*" in wanted
        self.entries: dict[str, RepositoryEntry] = {}
        self._wanted = list(self.roots.names if everything else wanted)
        if models.policy.on_demand:
            self._wanted = [name for name in wanted if name != "*"]
        for name in self._wanted:
            models.add(Model(name))
            self._entry(name).is_published = self._entry(name).was_asked_for = True
        self._offer_new_folders()

    async def start(self) -> list[str]:
        """Returns the names of those that failed."""
        await self._refresh(self._wanted)
        return [entry.name for entry in self.entries.values() if entry.failure]

    async def poll(self) -> None:
        try:
            held = await self.roots.poll(lambda name: not self._awaits_demand(name))
        except LoadError as error:  # a volume that has gone away is no reason to unload
            log.error("%s", error)
            return
        for name in self.entries.keys() - self.roots.names:
            await self._unload(self.entries.pop(name))
            if name in self._models.slots:
                self._models.withdraw(name)
        self._offer_new_folders()
        due = (name for name in self.roots.names if not self._awaits_demand(name))
        await self._refresh(name for name in due if name not in held)

    async def index(self) -> list[Listing]:
        folders = await self.roots.names_now(asks_stores=self._mode == "explicit")
        names = sorted({*folders, *(name for name, each in self.entries.items() if each.serving)})
        return [line for name in names for line in self._listings(name) or [Listing(name)]]

    async def load(self, name: str, config: str | None = None) -> None:
        self._require_explicit_mode()
        await self.roots.scan()
        if name not in self.roots.names:
            if self.roots.outage:
                raise UnavailableError(str(self.roots.outage))
            raise UnknownModelError(f"The repository has no folder {quote(name)}.")
        entry = self._entry(name)
        entry.was_asked_for = True
        self._offer_new_folders()
        async with self._models.lease(name) if self._awaits_demand(name) else nullcontext():
            # Shielded, since a load that is cut short would leave its work half done.
            failure = await asyncio.shield(self._load(entry, config))
        if failure:
            kind = UnavailableError if isinstance(failure, StoreError) else InvalidRequestError
            raise kind(f"The model {quote(name)} failed to load: {failure}")

    async def unload(self, name: str, *, dependents: bool = False) -> None:
        self._require_explicit_mode()
        if entry := self.entries.get(name):
            members = await self._unload(entry)
            for member in members if dependents else ():
                in_use = any(member in each.members for each in self.entries.values())
                if not (in_use or self._entry(member).was_asked_for):
                    await self.unload(member, dependents=True)

    def families(self) -> list[CustomMetric]:
        return self._context.families()

    def _require_explicit_mode(self) -> None:
        if self._context.options.is_replica:
            raise UnsupportedError(
                "A load or an unload would reach only one of the replicas. Deploy again, or change "
                "the repository's folder under --model-control-mode=poll."
            )
        if self._mode != "explicit":
            raise UnavailableError("Loading and unloading need --model-control-mode=explicit.")

    def _entry(self, name: str) -> RepositoryEntry:
        return self.entries.get(name) or self.entries.setdefault(name, RepositoryEntry(name))

    def _offer_new_folders(self) -> None:
        async def load(entry: RepositoryEntry) -> None:
            if failure := await self._load(entry):
                raise LoadError(str(failure))

        for name in self.roots.names if self._models.policy.on_demand else ():
            if name not in self._models:
                entry = self._entry(name)
                entry.is_published = True
                self._models.offer(Model(name), partial(load, entry), partial(self._unload, entry))

    def _awaits_demand(self, name: str) -> bool:
        return name in self._models.slots and not self._models.slots[name].versions

    async def _refresh(self, names: Iterable[str]) -> None:
        await asyncio.gather(*(self._load(self._entry(name), insists=False) for name in names))

    async def _load(
        self,
        entry: RepositoryEntry,
        override: str | None = None,
        *,
        insists: bool = True,
        ensembles: tuple[str, ...] = (),
    ) -> InferryError | None:
        """Returns its failure. Unless it `insists`, what has failed is tried only if it changes."""
        state, files = _UNREAD, None
        try:
            files = await self._look_at(entry, as_polled=self._mode == "poll" and not insists)
            state = files.snapshot
            if not insists and state == entry.tried and not (entry.failure and entry.members):
                return entry.failure
            await in_thread(files.fetch)
            name = self._context.options.config_name
            config, report = await in_thread(partial(read_folder, files.folder, name, override))
            await self._load_members(entry, config, report, (*ensembles, entry.name))
            async with entry.lock, self._turns:
                if not insists and state == entry.tried and not entry.members:
                    return entry.failure  # another was first
                try:
                    await self._replace(entry, files, config, report, (state, override), insists)
                finally:
                    self._log_notes(entry, report, files)
                    self._release_files_soon()
            entry.failure = None
        except (InferryError, OSError) as error:
            failure = error if isinstance(error, InferryError) else LoadError(str(error))
            if isinstance(failure, StoreError):  # so the next poll tries again
                state = _UNREAD
            failure = relabel_failure(failure, files.relabel) if files else failure
            self._note_failure(entry, failure, is_news=insists or state != entry.tried)
        entry.tried, entry.files = state, files or entry.files
        return entry.failure

    async def _look_at(self, entry: RepositoryEntry, *, as_polled: bool) -> ModelFiles:
        folder = self.roots.folder_of(entry.name)
        if entry.name in self._models and not entry.is_published:
            raise LoadError(f"{folder}: A model outside the repository has this name.")
        return await in_thread(partial(files_of, folder, as_polled=as_polled))

    async def _load_members(
        self, entry: RepositoryEntry, config: Message, report: Report, ensembles: tuple[str, ...]
    ) -> None:
        entry.members = {step.model_name for step in config.ensemble_scheduling.step}
        if circle := entry.members.intersection(ensembles):
            report.error("ensemble_scheduling", f"{quote(min(circle))} is a step of itself.")
        report.raise_errors()
        for name in sorted(entry.members & self._models.slots.keys()):
            async with self._models.lease(name, caller=entry.name):
                pass  # it now stays for as long as its ensemble
        own = entry.members.intersection(self.roots.names) - self._models.slots.keys()
        members = map(self._entry, own)
        # One that was loaded on request stays as it was asked for.
        stale = [each for each in members if self._mode != "explicit" or not each.serving]
        await asyncio.gather(*(self._load(e, insists=False, ensembles=ensembles) for e in stale))

    async def _replace(
        self,
        entry: RepositoryEntry,
        files: ModelFiles,
        config: Message,
        report: Report,
        source: tuple[Snapshot, str | None],
        mends: bool,
    ) -> None:
        """A version that hasn't changed is kept, unless it is unwell and the load `mends`."""
        rollout = await in_thread(partial(read_rollout, files.folder, source[0].versions))
        numbers = chosen_versions(config, source[0].versions, report, rollout)
        report.raise_errors()
        kept = {n: entry.serving[n] for n in numbers if _is_unchanged(entry, n, source)}
        kept = {n: model for n, model in kept.items() if not mends or _is_well(model)}
        await in_thread(partial(files.fetch, [n for n in numbers if n not in kept]))
        built: dict[int, Model] = {}
        try:
            for number in (number for number in numbers if number not in kept):
                place, statistics = files.folder / str(number), entry.statistics[number]
                builder = Builder(config, place, report, statistics, self._context)
                with rollout.forgiving_the_shadow(number, report):
                    built[number] = await self._models.build(entry.name, str(number), builder.build)
        except BaseException:
            self._models.retirement.begin(built.values(), successors=[])
            raise
        self._files_in_use |= dict.fromkeys(built.values(), files)
        replaced = {number: model for number, model in entry.serving.items() if number not in kept}
        entry.serving, entry.loaded = dict(sorted((kept | built).items())), source
        entry.past_versions |= replaced.keys()
        entry.is_published = True
        versions = list(entry.serving.values())
        routing = route_versions(rollout, versions, self._models, report)
        self._models.replace(entry.name, versions, routing)
        for number in built:
            log.info("Loaded %r, version %d", entry.name, number)

    async def _unload(self, entry: RepositoryEntry) -> set[str]:
        """Returns its members."""
        async with entry.lock:
            if entry.is_published:
                self._models.replace(entry.name, [])
            if entry.is_published and entry.name not in self._models.slots:
                log.info("Unloaded %r", entry.name)
                entry.is_published = False
            entry.past_versions |= entry.serving.keys()
            members, entry.members, entry.serving = entry.members, set(), {}
            entry.loaded = entry.tried = entry.failure = entry.files = None
            self._release_files_soon()
            entry.was_asked_for = False
            return members

    def _release_files_soon(self) -> None:
        async def release() -> None:
            await asyncio.shield(self._models.retirement.finished())
            self._files_in_use = {m: x for m, x in self._files_in_use.items() if m.capabilities}

        detached(release())

    def _note_failure(
        self, entry: RepositoryEntry, failure: InferryError, *, is_news: bool
    ) -> None:
        # It is kept until the next try, and its frames hold whatever had been loaded.
        failure.__traceback__ = failure.__cause__ = failure.__context__ = None
        entry.failure = failure
        if self._awaits_demand(entry.name):  # the manager tells of it
            return
        if is_news:
            self._models.events["load_failures", entry.name] += 1
            kept = ", and goes on as it was" * bool(entry.serving)
            log.error("%r failed to load%s. %s", entry.name, kept, failure)
        # A load that a client asked for is that client's failure, and not the server's.
        is_due = entry.is_published or (self._mode == "poll" and entry.name not in self._models)
        if is_due and not entry.serving:
            self._models.replace(entry.name, [Model(entry.name, failure=str(failure))])
            entry.is_published = True

    def _log_notes(self, entry: RepositoryEntry, report: Report, files: ModelFiles) -> None:
        for finding in (relabel_finding(each, files.relabel) for each in report.findings):
            if not finding.is_error and finding not in entry.notes:
                entry.notes.append(finding)
                log.warning("%s", finding)

    def _listings(self, name: str) -> list[Listing]:
        if (entry := self.entries.get(name)) is None:
            return []
        lines = list(map(_listing, entry.serving.values()))
        leaving = {(model.name, model.version) for model in self._models.retirement.models}
        for number in entry.past_versions - entry.serving.keys():
            is_leaving = (name, str(number)) in leaving
            state = ("UNLOADING", "") if is_leaving else ("UNAVAILABLE", "unloaded")
            lines.append(Listing(name, str(number), *state))
        lines.sort(key=lambda line: int(line.version))
        if entry.lock.locked() and not entry.serving:
            lines.append(Listing(name, state="LOADING"))
        elif entry.failure:
            lines.append(Listing(name, state="UNAVAILABLE", reason=str(entry.failure)))
        return lines


def _is_unchanged(entry: RepositoryEntry, number: int, source: tuple[Snapshot, str | None]) -> bool:
    if entry.loaded is None or number not in entry.serving:
        return False
    (old, old_override), (new, override) = entry.loaded, source
    return (old.shared, old.versions[number], old_override) == (
        new.shared,
        new.versions[number],
        override,
    )


def _is_well(model: Model) -> bool:
    tensors = model.offer(ConfiguredModel)
    return model.state is State.READY and not (tensors and tensors.may_be_hung)


def _listing(model: Model) -> Listing:
    if model.state is State.READY:
        return Listing(model.name, model.version, "READY")
    reason = "A worker is starting or unwell, or a member is. The log says why."
    if model.state is State.FAILED:
        reason = "It has lost a worker or a member that it can't replace. The log says why."
    return Listing(model.name, model.version, "UNAVAILABLE", reason)
