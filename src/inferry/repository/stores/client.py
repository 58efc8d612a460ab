"""Listing and reading a bucket, through obstore."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain, islice
from typing import Any, NamedTuple

from inferry.core import limits
from inferry.core.errors import LoadError, missing_extra, printable, quote
from inferry.repository.stores.address import Address, is_plain_name
from inferry.repository.stores.credentials import store_settings

REQUESTS_AT_ONCE = 8

_CLASSES = {"s3": "S3Store", "gs": "GCSStore", "as": "AzureStore"}
# HTTP is used only for an endpoint that was written with it.
_CLIENT = {"allow_http": True, "timeout": timedelta(seconds=60)}
_RETRIES = {"max_retries": 4, "retry_timeout": timedelta(seconds=120)}
_NAME_BYTES = 1024  # as in all three clouds
_ADVICE = {
    r"/api/token|computeMetadata|/identity/oauth2": "No credentials were found. Give some.",
    r"40[13] (Unauthorized|Forbidden)": "Check the credentials, and what they may list and read.",
    r"404 Not Found": "Check the names of the bucket and the path.",
    r"redirect": "Set AWS_DEFAULT_REGION to the bucket's region.",
    r"error sending request": "Check that the store is up, and its address.",
}


class StoreError(LoadError):
    """A failure that another try may not have, even if no object has changed."""


class AccessDeniedError(StoreError):
    pass


class StoredObject(NamedTuple):
    size: int
    etag: str | None
    modified: float


Objects = dict[str, StoredObject]  # by their paths within a folder


class StoreClient:
    """Of the bucket that an address is in. Any thread may call."""

    def __init__(self, address: Address) -> None:
        try:
            from obstore import exceptions, store
        except ImportError:
            raise missing_extra(f"{address.scheme}://", "cloud") from None
        self._errors = (exceptions.BaseError, OSError, ValueError)
        self._refusals = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)
        self._turns = threading.Semaphore(REQUESTS_AT_ONCE)
        settings = store_settings(address)
        with self._asking(address):
            self._store = getattr(store, _CLASSES[address.scheme])(
                address.bucket, client_options=_CLIENT, retry_config=_RETRIES, **settings
            )

    def children(self, folder: Address) -> tuple[list[str], list[str]]:
        """The names of the folders in it, and of the files."""
        with self._asking(folder):
            found = self._store.list_with_delimiter(folder.key or None)
        files = [each["path"] for each in found["objects"] if each["path"] != folder.key]
        folders = [_path_in(folder, key) for key in found["common_prefixes"]]
        return folders, [_path_in(folder, key) for key in files]

    def objects(self, folder: Address) -> Objects:
        """At any depth."""
        with self._asking(folder):
            pages = self._store.list(folder.key or None, chunk_size=1000)
            found = list(islice(chain.from_iterable(pages), limits.STORE_OBJECTS + 1))
        if len(found) > limits.STORE_OBJECTS:
            raise LoadError(
                f"{folder} holds more than the limit of {limits.STORE_OBJECTS:,} objects. Remove "
                "old versions, or pack small files into an archive."
            )
        return {_path_in(folder, x["path"]): _stored(x) for x in found if x["path"] != folder.key}

    def find(self, file: Address) -> StoredObject | None:
        """Of an object, and not a folder."""
        with self._asking(file):
            try:
                return _stored(self._store.head(file.key))
            except FileNotFoundError:
                return None

    def read(self, file: Address, listed: StoredObject, start: int, end: int) -> memoryview:
        """Only while it is the object that was listed, so that no copy mixes two uploads."""
        options = {"range": (start, end)} | ({"if_match": listed.etag} if listed.etag else {})
        with self._asking(file):
            content = memoryview(self._store.get(file.key, options=options).bytes())
        if len(content) != end - start:
            raise StoreError(f"{file} was cut short on its way here.")
        return content

    @contextmanager
    def _asking(self, address: Address) -> Iterator[None]:
        try:
            with self._turns:
                yield
        except self._errors as error:
            kind = AccessDeniedError if isinstance(error, self._refusals) else StoreError
            raise kind(f"Can't read {address}. {_explain(error)}") from None


def _stored(facts: dict[str, Any]) -> StoredObject:
    return StoredObject(facts["size"], facts["e_tag"], facts["last_modified"].timestamp())


def _path_in(folder: Address, key: str) -> str:
    """Every name from a store passes through here, so that none leads out of a local copy."""
    start = f"{folder.key}/" if folder.key else ""
    path = key.removeprefix(start)
    is_plain = key.startswith(start) and all(map(is_plain_name, path.split("/")))
    if not is_plain or len(path.encode()) > _NAME_BYTES:
        raise LoadError(f"{folder} has an object {quote(key)}, which can't be a file. Rename it.")
    return path


def _explain(error: Exception) -> str:
    """obstore's message goes on with a dump of its causes, and a URL's query may hold a token."""
    text = str(error).partition("\n\nDebug source:")[0]
    if "Precondition" in type(error).__name__:
        return "It was replaced while it was being downloaded."
    advice = next((words for sign, words in _ADVICE.items() if re.search(sign, text)), "")
    text = re.sub(r"\?[^\s)]*| in [\d.]+.?s\b.*?(?= - )", "", text)
    if code := re.search(r"(?s)(.*?):? *<.*<Code>(\w+)</Code>", text):
        text = f"{code[1]}: {code[2]}"
    return f"{printable(' '.join(text.split()))[:400].rstrip('.: ')}. {advice}".rstrip()
