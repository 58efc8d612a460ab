"""Telling which earlier request a request continues, without its model or a tokenizer.

A replica remembers whole requests, never their first parts. So a conversation's next turn matches,
and a system prompt that everyone shares doesn't.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec

from inferry.core.bodies import Json

_BLOCK_BYTES = 128  # of a prompt that is plain text
_MOST_PREFIXES = 512
_REMEMBERED = 1 << 14
_MOST_USES = 8  # a prefix that has had more is a common one, which every replica should compute
_PREAMBLE = ("model", "system", "instructions", "tools")
_CLIENT_ROLES = ("system", "developer", "user", "tool")
_NOT_PROMPT = ("type", "id", "status", "cache_control")  # a client may change these between turns


class Digests(NamedTuple):
    prefixes: Sequence[bytes]  # where an earlier request may have ended, the shortest first
    whole: bytes


def digests_of(body: Json) -> Digests:
    """For a request of any API that generates text, even one that it will refuse."""
    running = blake2b(_text([body.get(name) for name in _PREAMBLE]), digest_size=8)
    prefixes = []
    messages = body.get("messages", body.get("input"))
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if isinstance(messages, list):
        for message in messages:
            if isinstance(message, dict) and message.get("role") not in _CLIENT_ROLES:
                prefixes.append(running.digest())  # an answer starts here
            running.update(_text(message))
    else:
        prompt = msgspec.json.encode(body.get("prompt"))
        for end in range(_BLOCK_BYTES, len(prompt), _BLOCK_BYTES):
            running.update(prompt[end - _BLOCK_BYTES : end])
            prefixes.append(running.digest())
    return Digests(prefixes[-_MOST_PREFIXES:], running.digest())


class ServedRequests:
    """The latest that one replica has answered."""

    def __init__(self) -> None:
        self._uses: OrderedDict[bytes, int] = OrderedDict()

    def add(self, digests: Digests) -> None:
        length = self._longest(digests.prefixes)
        for digest in {digests.whole, *digests.prefixes[length - 1 : length]}:
            self._uses[digest] = self._uses.pop(digest, 0) + 1
        while len(self._uses) > _REMEMBERED:
            self._uses.popitem(last=False)

    def match(self, prefixes: Sequence[bytes]) -> int:
        """How many of the prefixes are worth coming to this replica for."""
        length = self._longest(prefixes)
        return length if length and self._uses[prefixes[length - 1]] <= _MOST_USES else 0

    def _longest(self, prefixes: Iterable[bytes]) -> int:
        return max((n for n, each in enumerate(prefixes, 1) if each in self._uses), default=0)


def _text(value: Any) -> bytes:
    """The same for a string as for a list with that string as its one part."""
    return msgspec.json.encode(list(_strings(value)))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([value[key] for key in sorted(value) if key not in _NOT_PROMPT])
    elif isinstance(value, list):
        for each in value:
            yield from _strings(each)
