"""Regions of POSIX shared memory that clients have registered.

They are read and written as files, and never mapped: a client that shrinks one can't crash us.
"""

import os
import re
import stat
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, NotFoundError, UnsupportedError, quote

_KEY = re.compile(r"/*([^/\0]{1,255})")


class Region:
    """It stays open for as long as a request holds it."""

    def __init__(self, name: str, key: str, offset: int, byte_size: int) -> None:
        self.facts = {"name": name, "key": key, "offset": offset, "byte_size": byte_size}
        self.name, self.offset, self.size = name, offset, byte_size
        if not (found := _KEY.fullmatch(key)):
            raise InvalidRequestError(f"{quote(key)} is no key of shared memory, as /name is.")
        try:
            flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
            self.descriptor = os.open(f"/dev/shm/{found[1]}", flags)
        except OSError as error:
            raise InvalidRequestError(
                f"The shared memory {quote(key)} can't be opened: {error.strerror}."
            ) from None
        weakref.finalize(self, os.close, self.descriptor)
        self.require(offset + byte_size)

    def require(self, end: int) -> None:
        facts = os.fstat(self.descriptor)
        if not stat.S_ISREG(facts.st_mode) or end > facts.st_size:
            raise InvalidRequestError(
                f"The region {quote(self.name)} ends at byte {end} of shared memory that has "
                f"{facts.st_size}."
            )


class RegionSpan(NamedTuple):
    """Where one tensor lies."""

    tensor: str
    region: Region
    offset: int
    size: int

    def read(self) -> bytearray:
        start = self.region.offset + self.offset
        self.region.require(start + self.size)
        content = bytearray(self.size)
        view = memoryview(content)
        while view and (count := os.preadv(self.region.descriptor, [view], start)):
            view, start = view[count:], start + count
        return content

    def write(self, content: bytes) -> dict[str, Any]:
        """Returns the parameters that say where it went."""
        if len(content) > self.size:
            raise InvalidRequestError(
                f"The output {quote(self.tensor)} needs {len(content)} bytes of shared memory, "
                f"and was given {self.size}."
            )
        start, view = self.region.offset + self.offset, memoryview(content)
        self.region.require(start + len(content))
        while view:
            count = os.pwrite(self.region.descriptor, view, start)
            view, start = view[count:], start + count
        where = {"shared_memory_region": self.region.name, "shared_memory_byte_size": len(content)}
        return {**where, "shared_memory_offset": self.offset} if self.offset else where


class SharedMemory:
    def __init__(self, *, is_allowed: bool) -> None:
        self._is_allowed = is_allowed
        self._regions: dict[str, Region] = {}

    def register(self, name: str, key: str, offset: int, byte_size: int) -> None:
        self._require_allowed()
        if name in self._regions:
            raise InvalidRequestError(f"The region {quote(name)} is already registered.")
        if not name or len(name) > 255 or min(offset, byte_size) < 0:
            raise InvalidRequestError(
                "A region needs a short name, and sizes that aren't negative."
            )
        if len(self._regions) >= limits.SHARED_REGIONS:
            raise InvalidRequestError(f"{len(self._regions)} regions are registered, the limit.")
        self._regions[name] = Region(name, key, offset, byte_size)

    def unregister(self, name: str) -> None:
        """With no name, all of them. Clients do that first, whether they use any or not."""
        if name:
            self._require_allowed()
            self._regions.pop(name, None)
        else:
            self._regions.clear()

    def status(self, name: str = "") -> list[dict[str, Any]]:
        if name and name not in self._regions:
            raise NotFoundError(f"There is no region {quote(name)}.")
        return [each.facts for each in self._regions.values() if name in ("", each.name)]

    def span(self, tensor: str, parameters: Mapping[str, Any]) -> RegionSpan | None:
        if (name := parameters.get("shared_memory_region")) is None:
            return None
        self._require_allowed()
        if (region := self._regions.get(name)) is None:
            raise InvalidRequestError(f"{quote(tensor)} is in no registered region: {quote(name)}.")
        offset = parameters.get("shared_memory_offset", 0)
        size = parameters.get("shared_memory_byte_size")
        if not (
            type(offset) is int
            and type(size) is int
            and 0 <= offset <= offset + size <= region.size
        ):
            raise InvalidRequestError(
                f"{quote(tensor)} is said to be {quote(size)} bytes at offset {quote(offset)} of "
                f"the region {quote(name)}, which has {region.size}."
            )
        return RegionSpan(tensor, region, offset, size)

    def _require_allowed(self) -> None:
        if not self._is_allowed:
            raise UnsupportedError("Shared memory is off. Start with --allow-client-shm=true.")
