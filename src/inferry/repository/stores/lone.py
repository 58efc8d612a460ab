"""What one address names, outside a repository: a model's file, or a folder."""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

from inferry.backends.identification import is_model_file
from inferry.core.errors import LoadError
from inferry.core.paths import CHECKPOINT_CONFIGS
from inferry.engine.gguf.container import model_name, part_names
from inferry.repository.stores.address import Address
from inferry.repository.stores.client import AccessDeniedError, Objects, StoreClient
from inferry.repository.stores.copies import LocalCopy

# The endings of the files that may hold a model's weights, by that of its own.
_WEIGHTS = {
    ".onnx": (".onnx.data", ".onnx_data", ".data"),
    ".xml": (".bin",),
    ".pdmodel": (".pdiparams",),
    ".json": (".pdiparams",),
}


class StoredModel:
    """The store is first asked when something is wanted that the address doesn't tell."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._as_path = Path(str(address))  # for the rules that go by a file's ending

    @property
    def name(self) -> str:
        path = self._as_path
        return path.stem if is_model_file(path) else model_name(path) or self.address.name

    @property
    def takes_tensors(self) -> bool:
        """A store that can't be read gives its error when the model is fetched."""
        if is_model_file(self._as_path):
            return True
        with suppress(LoadError):
            return not self.is_checkpoint
        return False

    @property
    def is_checkpoint(self) -> bool:
        paths = self.copy.objects.keys() if self.is_folder else set()
        is_folder = bool(paths & {*CHECKPOINT_CONFIGS, "vocab.txt"}) and "config.pbtxt" not in paths
        return is_folder or model_name(self._as_path) is not None

    @property
    def is_model_folder(self) -> bool:
        """Of a repository."""
        return self._holds(r"config\.pbtxt|\d+/(?!\d+(/|$)).*")

    @property
    def is_repository(self) -> bool:
        return self._holds(r"[^/]+/\d+(/.*)?") and not self.is_checkpoint

    @property
    def is_folder(self) -> bool:
        return not self._files

    @cached_property
    def copy(self) -> LocalCopy:
        if self._files:
            return LocalCopy(self._client, self.address.parent, self._files)
        if not (objects := self._client.objects(self.address)):
            raise LoadError(f"There is no file or folder {self.address}.")
        return LocalCopy(self._client, self.address, objects)

    def fetch(self, *, left_out: tuple[str, ...] = ()) -> Path:
        """Returns the local file or folder. `left_out` are the endings of unwanted files."""
        self.copy.fetch(path for path in self.copy.objects if not path.endswith(left_out))
        return self.copy.folder if self.is_folder else self.copy.folder / self.address.name

    def _holds(self, pattern: str) -> bool:
        return self.is_folder and any(map(re.compile(pattern).fullmatch, self.copy.objects))

    @cached_property
    def _client(self) -> StoreClient:
        return StoreClient(self.address)

    @cached_property
    def _files(self) -> Objects:
        """The file with its weights or its other parts. A folder has none."""
        name = PurePosixPath(self.address.name)
        own = self._client.find(self.address) if self.address.key else None
        if not own or not own.size:  # an empty object may mark a folder
            return {}
        files = {name.name: own}
        for part in {*part_names(name.name)} - {name.name}:
            if not (found := self._client.find(self.address.parent / part)):
                raise LoadError(f"There is no {self.address.parent / part}, a part of the model.")
            files[part] = found
        for other in (name.stem + ending for ending in _WEIGHTS.get(name.suffix, ())):
            # To one who may not list the bucket, a missing object is forbidden.
            with suppress(AccessDeniedError):
                if found := self._client.find(self.address.parent / other):
                    files[other] = found
        return files
