"""A folder of an object store, copied to this machine as it was at one moment."""

import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import PurePosixPath

from inferry.core import limits
from inferry.core.errors import InferryError, LoadError
from inferry.core.scratch import ScratchFolder
from inferry.core.units import show_size
from inferry.repository.config.report import ConfigError, Finding
from inferry.repository.stores.address import Address
from inferry.repository.stores.client import REQUESTS_AT_ONCE, Objects, StoreClient, StoreError

_PIECE_BYTES = 8 << 20
_CLOUDS = {"s3": "AWS", "gs": "GCS", "as": "AZURE"}


class LocalCopy:
    """A file that has been fetched is never written again. All go when nothing refers to this."""

    def __init__(self, client: StoreClient, address: Address, objects: Objects) -> None:
        self._client, self.address, self.objects = client, address, objects
        self._variable = f"TRITON_{_CLOUDS[address.scheme]}_MOUNT_DIRECTORY"
        try:
            self._scratch = ScratchFolder(os.environ.get(self._variable))
            self.folder = self._scratch.path / address.name
            self.folder.mkdir()
        except OSError as error:
            raise self._unwritable(error) from None
        self._fetched: set[str] = set()
        self._fetching = threading.Lock()
        # A store has no folders. Tools mark one with an empty object of its name.
        self._parents = {str(each) for path in objects for each in PurePosixPath(path).parents}

    def fetch(self, paths: Iterable[str], earlier: Collection["LocalCopy"] = ()) -> None:
        """Objects that an earlier copy has, unchanged, aren't downloaded again."""
        with self._fetching:
            wanted = [path for path in paths if path not in self._fetched]
            try:
                files = [path for path in wanted if not self._is_marker(path)]
                for path in files:
                    (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
                    (self.folder / path).unlink(missing_ok=True)  # of a try that failed
                self._download([path for path in files if not self._link(path, earlier)])
            except OSError as error:
                raise self._unwritable(error) from None

    def relabel(self, text: str) -> str:
        """Makes a message speak of the store's files, which are those that a user can mend."""
        return text.replace(str(self.folder), str(self.address))

    def _is_marker(self, path: str) -> bool:
        if path in self._parents and self.objects[path].size:
            raise LoadError(f"{self.address / path} is both a file and a folder. Remove one.")
        return path in self._parents or (self.folder / path).is_dir()

    def _link(self, path: str, earlier: Iterable["LocalCopy"]) -> bool:
        for other in earlier:
            if path in other._fetched and other.objects[path] == self.objects[path]:
                with suppress(OSError):
                    os.link(other.folder / path, self.folder / path)
                    self._fetched.add(path)
                    return True
        return False

    def _download(self, paths: list[str]) -> None:
        self._check_room(sum(self.objects[path].size for path in paths))
        for path in paths:
            (self.folder / path).touch(exist_ok=False)  # it may, where letter case is ignored
        pieces = [
            (x, at) for x in paths for at in range(0, self.objects[x].size or 1, _PIECE_BYTES)
        ]
        with ThreadPoolExecutor(REQUESTS_AT_ONCE, "inferry-download") as pool:
            # The results come in order, so a file is whole once its last piece is.
            for path, end in pool.map(self._download_piece, pieces):
                if end == self.objects[path].size:
                    self._fetched.add(path)

    def _download_piece(self, piece: tuple[str, int]) -> tuple[str, int]:
        path, start = piece
        end = min(start + _PIECE_BYTES, self.objects[path].size)
        if end:
            content = self._client.read(self.address / path, self.objects[path], start, end)
            with (self.folder / path).open("r+b") as file:
                file.seek(start)
                file.write(content)
        return path, end

    def _check_room(self, size: int) -> None:
        needs = f"{self.address} has {show_size(size)} to download"
        if size > limits.STORE_BYTES:
            raise LoadError(f"{needs}, and the limit is {show_size(limits.STORE_BYTES)}.")
        if size > (free := shutil.disk_usage(self.folder).free):
            raise StoreError(
                f"{needs}, and the disk has {show_size(free)} free. Make room, or set "
                f"{self._variable} to a folder on a larger one."
            )

    def _unwritable(self, error: OSError) -> StoreError:
        return StoreError(
            f"Can't copy {self.address} to {error.filename or 'this machine'}: {error.strerror}. "
            f"{self._variable} or TMPDIR says where copies go."
        )


def relabel_finding(finding: Finding, relabel: Callable[[str], str]) -> Finding:
    return finding._replace(place=relabel(finding.place), text=relabel(finding.text))


def relabel_failure(failure: InferryError, relabel: Callable[[str], str]) -> InferryError:
    if isinstance(failure, ConfigError):
        return ConfigError([relabel_finding(each, relabel) for each in failure.findings])
    failure.args = (relabel(str(failure)),)
    return failure
