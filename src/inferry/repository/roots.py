"""The places that a server's models come from: folders of this machine, and of object stores."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

from inferry.backends.identification import is_model_file
from inferry.core.background import detached, in_thread
from inferry.core.errors import LoadError, quote
from inferry.repository.layout import model_folders, snapshot, stray_files
from inferry.repository.stores.address import Address
from inferry.repository.stores.repositories import StoredFiles, StoredFolder, StoredRepository

_INDEX_SECONDS = 5  # for which the index waits for a store


class LocalFiles:
    """One state of a model's folder on this machine, which needs no fetching."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.snapshot = folder, snapshot(folder)

    def fetch(self, versions: Collection[int] = ()) -> None:
        pass

    def relabel(self, text: str) -> str:
        return text


ModelFiles: TypeAlias = LocalFiles | StoredFiles


class Roots:
    def __init__(self, roots: Sequence[Path | Address]) -> None:
        self._paths = [root for root in roots if isinstance(root, Path)]
        self._stores = [StoredRepository(root) for root in roots if isinstance(root, Address)]
        self._local = model_folders(self._paths)
        self._scan_for_index: asyncio.Task[None] | None = None
        self.strays = [note for root in self._paths for note in stray_files(root)]
        for store in self._stores:
            self.strays += [
                f"{store.address / name} is not served. A model's files go in NAME/1/."
                for name in store.files
                if is_model_file(Path(str(store.address / name))) and not name.endswith(".json")
            ]

    @property
    def names(self) -> list[str]:
        """Of the models' folders, as last seen."""
        return list(dict.fromkeys([*self._local, *(x for s in self._stores for x in s.names)]))

    @property
    def empty_stores(self) -> list[Address]:
        return [store.address for store in self._stores if not store.names]

    @property
    def outage(self) -> LoadError | None:
        return next((store.outage for store in self._stores if store.outage), None)

    def folder_of(self, name: str) -> Path | StoredFolder:
        stored = filter(None, (store.folder(name) for store in self._stores))
        folders: list[Path | StoredFolder] = [*self._local.get(name, []), *stored]
        if len(folders) > 1:
            raise LoadError(f"{folders[0]} and {folders[1]} have the same name. Rename one.")
        if not folders:
            raise LoadError(f"The repository has no folder {quote(name)}.")
        return folders[0]

    async def scan(self, *, is_poll: bool = False) -> None:
        """Raises if a folder of this machine can't be read, and not if a store can't."""
        self._local = await in_thread(partial(model_folders, self._paths))
        await self._scan_stores(is_poll=is_poll)

    async def names_now(self, *, asks_stores: bool) -> set[str]:
        """For the index, which the console asks for often, and which no outage may hold up."""
        if asks_stores and self._stores:
            if not self._scan_for_index or self._scan_for_index.done():
                self._scan_for_index = detached(self._scan_stores(is_poll=False))
            await asyncio.wait([self._scan_for_index], timeout=0 if self.outage else _INDEX_SECONDS)
        local = await in_thread(partial(model_folders, self._paths))
        return {*local, *(name for store in self._stores for name in store.names)}

    async def poll(self, is_watched: Callable[[str], bool]) -> set[str]:
        """Scans, and returns the names of the folders that are not to be loaded from just now."""
        await self.scan(is_poll=True)
        held = {name for store in self._stores if store.outage for name in store.names}
        polls = [
            (name, in_thread(folder.poll))
            for store in self._stores
            if not store.outage
            for name, folder in store.to_poll(is_watched).items()
        ]
        return held | {name for name, is_accepted in polls if not await is_accepted}

    async def _scan_stores(self, *, is_poll: bool) -> None:
        await asyncio.gather(*(in_thread(partial(s.scan, is_poll=is_poll)) for s in self._stores))


def files_of(folder: Path | StoredFolder, *, as_polled: bool) -> ModelFiles:
    return LocalFiles(folder) if isinstance(folder, Path) else folder.files(as_polled=as_polled)
