"""A repository in an object store, and the states in which its models have been seen."""

import logging
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Collection
from weakref import WeakSet

from inferry.core import limits
from inferry.core.errors import LoadError
from inferry.repository.config.completion import SAVED_MODEL
from inferry.repository.layout import Snapshot, version_numbers
from inferry.repository.rollout.plan import ROLLOUT_FILE
from inferry.repository.stores.address import Address
from inferry.repository.stores.client import Objects, StoreClient
from inferry.repository.stores.copies import LocalCopy

log = logging.getLogger("inferry")


class StoredFiles:
    """One state of a model's folder. It has all but its versions' files, until those are asked for.

    Each state has a local folder of its own, so that no upload changes a loaded version's files.
    """

    def __init__(self, copy: LocalCopy, earlier: WeakSet[LocalCopy]) -> None:
        self._copy, self._earlier = copy, earlier
        self.folder, self.relabel = copy.folder, copy.relabel
        for path, stored in copy.objects.items():
            first, slash, _ = path.partition("/")
            if first.isdecimal() and len(first) < 20 and (slash or not stored.size):
                (self.folder / first).mkdir(exist_ok=True)
        numbers = {str(number): number for number in version_numbers(self.folder)}
        for path in copy.objects:  # TF Serving's may have leading zeros
            if found := re.fullmatch(rf"(0[0-9]{{1,17}})/{re.escape(SAVED_MODEL)}", path):
                numbers[found[1]] = int(found[1])
        self._parts = defaultdict[int | None, Objects](dict)  # by version, and None for the rest
        for path, stored in sorted(copy.objects.items()):
            self._parts[numbers.get(path.partition("/")[0])][path] = stored
        versions = {number: _hash(self._parts[number]) for number in numbers.values()}
        shared = dict(self._parts[None])
        rollout = shared.pop(ROLLOUT_FILE, None)
        self.snapshot = Snapshot(_hash(shared), versions, hash(rollout))

    def fetch(self, versions: Collection[int] = ()) -> None:
        paths = [path for part in (None, *versions) for path in self._parts[part]]
        self._copy.fetch(paths, list(self._earlier))


class StoredFolder:
    """A model's folder."""

    def __init__(self, client: StoreClient, address: Address) -> None:
        self._client, self._address = client, address
        self._last_seen: Objects | None = None
        self._accepted: Objects | None = None
        self._is_unreadable = False
        self.is_gone = False  # some stores go on listing a folder that has been emptied
        self._copies, self._making = WeakSet[LocalCopy](), threading.Lock()

    def __str__(self) -> str:
        return str(self._address)

    def poll(self) -> bool:
        """A change is accepted once two polls in a row have seen it, since an upload of several
        files has no other end. Returns False while the folder is new, and is yet to be accepted.
        """
        try:
            objects = self._client.objects(self._address)
        except LoadError as error:
            if self._accepted is not None and not self._is_unreadable:
                log.error("%r goes on as it was. %s", self._address.name, error)
            self._is_unreadable = True
            return True  # the load of a new one fails, and says why
        if objects == self._last_seen:
            self._accepted = objects
            self.is_gone = not any(each.size for each in objects.values())
        self._last_seen, self._is_unreadable = objects, False
        return self._accepted is not None

    def files(self, *, as_polled: bool) -> StoredFiles:
        if not as_polled or (objects := self._accepted) is None:
            objects = self._accepted = self._last_seen = self._client.objects(self._address)
        with self._making:
            copy = next((each for each in self._copies if each.objects == objects), None)
            self._copies.add(copy := copy or LocalCopy(self._client, self._address, objects))
            earlier = WeakSet(self._copies)  # which no other thread adds to
        return StoredFiles(copy, earlier)


class StoredRepository:
    def __init__(self, address: Address) -> None:
        self.address, self._client = address, StoreClient(address)
        self.outage: LoadError | None = None  # why the last scan failed
        self._scanning = threading.Lock()
        self._known: dict[str, StoredFolder] = {}
        self._listed, self.files = self._list()
        self._keep(self._listed)

    @property
    def names(self) -> list[str]:
        """Of its folders, as last seen."""
        return [name for name, folder in self._known.items() if not folder.is_gone]

    def folder(self, name: str) -> StoredFolder | None:
        folder = self._known.get(name)
        return None if folder and folder.is_gone else folder

    def scan(self, *, is_poll: bool) -> None:
        """If the store can't be read, what was last seen stands. To a poll, a folder that is no
        longer listed is a change like any other, which its own polls must accept.
        """
        with self._scanning:  # or an older answer could replace a newer
            try:
                self._listed, self.files = self._list()
            except LoadError as error:
                if not self.outage:
                    log.error("%s Its models go on as they were.", error)
                self.outage = error
                return
            if self.outage:
                log.info("%s can be read again.", self.address)
            self.outage = None
            self._keep({*self._listed, *self.names} if is_poll else self._listed)

    def to_poll(self, is_watched: Callable[[str], bool]) -> dict[str, StoredFolder]:
        """Those that are watched, and those that may have come or gone."""
        return {
            name: folder
            for name, folder in self._known.items()
            if is_watched(name) or folder.is_gone or name not in self._listed
        }

    def _list(self) -> tuple[set[str], list[str]]:
        names, files = self._client.children(self.address)
        if len(names) > limits.STORE_MODELS:
            raise LoadError(
                f"{self.address} has {len(names):,} folders, and the limit is "
                f"{limits.STORE_MODELS:,}. Is it the repository's address?"
            )
        return {name for name in names if not name.startswith((".", "__pycache__"))}, files

    def _keep(self, names: set[str]) -> None:
        self._known = {
            name: self._known.get(name) or StoredFolder(self._client, self.address / name)
            for name in sorted(names)
        }


def _hash(objects: Objects) -> int:
    return hash(tuple(objects.items()))
