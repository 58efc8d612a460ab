"""HTTP/2's compressed headers (RFC 7541), by way of `hpack`."""

import operator
import re
from collections.abc import Iterable
from typing import cast

import hpack

from inferry.core import limits

OVERSIZED: dict[bytes, bytes] = {}  # stands for headers that are over their limit
MALFORMED: dict[bytes, bytes] = {}  # and for those that RFC 9113 forbids, in sections 8.2 and 8.3

_FIELD_BYTES = 32  # what each field counts for, besides its text
_BLOCKS_KEPT, _KEPT_BYTES = 64, 1024
_NAME = re.compile(rb":?[!-9;-@\[-~]+")  # with no capitals
_VALUE = re.compile(rb"(?![ \t])[^\0\r\n]*(?<![ \t])")
_REQUIRED = (b":method", b":scheme", b":path")
_PSEUDO = {*_REQUIRED, b":authority"}
_OF_HTTP_1 = {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}


def header_block(headers: Iterable[tuple[str, str]]) -> bytes:
    """It uses no dynamic table, so it is right on any connection, at any time."""
    fields = [hpack.NeverIndexedHeaderTuple(name.encode(), text.encode()) for name, text in headers]
    return hpack.Encoder().encode(fields, huffman=False)


class BlockReader:
    """Clients repeat their blocks. One means the same for as long as the table is the same."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(limits.HEADER_BLOCK_BYTES)
        self._known: dict[bytes, dict[bytes, bytes]] = {}

    def read(self, block: bytes) -> dict[bytes, bytes] | None:
        """After one that can't be read, no other can."""
        if (headers := self._known.get(block)) is not None:
            return headers
        table = self._decoder.header_table
        before = (table.maxsize, *table.dynamic_entries)
        try:
            fields = cast("list[tuple[bytes, bytes]]", self._decoder.decode(block, raw=True))
        except (hpack.HPACKError, IndexError, ValueError):
            return None
        size = sum(len(name) + len(value) + _FIELD_BYTES for name, value in fields)
        if size > limits.HEAD_BYTES:
            headers = OVERSIZED
        else:
            headers = dict(fields) if _is_well_formed(fields) else MALFORMED
        # By identity, since a block may push out an entry and put an equal one in its place.
        after = (table.maxsize, *table.dynamic_entries)
        is_same = before == after and all(map(operator.is_, before[1:2], after[1:2]))
        if not is_same or len(self._known) == _BLOCKS_KEPT:
            self._known.clear()
        if is_same and len(block) < _KEPT_BYTES:
            self._known[block] = headers
        return headers


def _is_well_formed(fields: list[tuple[bytes, bytes]]) -> bool:
    """As the head of a request or, if it has no pseudo-headers, as trailers."""
    pseudo = {name: value for name, value in fields if name.startswith(b":")}
    if pseudo and not (pseudo.keys() <= _PSEUDO and all(map(pseudo.get, _REQUIRED))):
        return False
    lengths = {value for name, value in fields if name == b"content-length"}
    return (
        fields[: len(pseudo)] == list(pseudo.items())
        and not any(name in pseudo or name in _OF_HTTP_1 for name, _ in fields[len(pseudo) :])
        and all(_NAME.fullmatch(name) and _VALUE.fullmatch(value) for name, value in fields)
        and all(value.lower() == b"trailers" for name, value in fields if name == b"te")
        and len(lengths) <= 1
        and all(length.isdigit() and len(length) < 20 for length in lengths)
    )
