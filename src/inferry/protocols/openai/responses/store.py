"""The latest responses, which later requests can continue."""

import secrets
import threading
from collections import OrderedDict
from typing import ClassVar, NamedTuple

import msgspec

from inferry.core import limits
from inferry.core.bodies import Json
from inferry.core.errors import NotFoundError, quote
from inferry.protocols.openai.responses.request import Item

_RANDOM_DIGITS = 32


class _StoredResponse(NamedTuple):
    """As JSON, whose size is known."""

    history: bytes  # every item before the response's own
    response: bytes


class MissingResponseError(NotFoundError):
    code = "previous_response_not_found"


class ResponseStore:
    """In memory. When it is full, those that were used longest ago make way."""

    owner: ClassVar[str] = ""  # in a replica, its id, by which the others find its responses

    def __init__(self) -> None:
        self._entries: OrderedDict[str, _StoredResponse] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def new_digits(self) -> str:
        """What the ids of a new response, and of its items, have in common."""
        return self.owner + secrets.token_hex(_RANDOM_DIGITS // 2)

    def add(self, history: list[Item], response: Json) -> None:
        entry = _StoredResponse(msgspec.json.encode(history), msgspec.json.encode(response))
        with self._lock:
            self._entries[response["id"]] = entry
            self._bytes += sum(map(len, entry))
            while (
                len(self._entries) > limits.STORED_RESPONSES
                or self._bytes > limits.STORED_RESPONSE_BYTES
            ):
                self._bytes -= sum(map(len, self._entries.popitem(last=False)[1]))

    def response(self, response_id: str) -> bytes:
        return self._find(response_id).response

    def items(self, response_id: str) -> list[Item]:
        """The whole conversation, up to the end of the response."""
        history, response = self._find(response_id)
        output = msgspec.json.decode(response)["output"]
        return msgspec.json.decode(history, type=list[Item]) + msgspec.convert(output, list[Item])

    def item(self, item_id: str) -> Item:
        for item in msgspec.json.decode(self.response(f"resp_{_digits(item_id)}"))["output"]:
            if item["id"] == item_id:
                found: Item = msgspec.convert(item, Item)
                return found
        raise MissingResponseError(f"There is no item {quote(item_id)}.", param="input")

    def remove(self, response_id: str) -> None:
        self._find(response_id)
        with self._lock:
            self._bytes -= sum(map(len, self._entries.pop(response_id, ())))

    def _find(self, response_id: str) -> _StoredResponse:
        with self._lock:
            if response_id not in self._entries:
                raise MissingResponseError(
                    f"There is no response {quote(response_id)}. The server keeps only its latest, "
                    "in memory. Send the whole conversation as input instead.",
                    param="previous_response_id",
                )
            self._entries.move_to_end(response_id)
            return self._entries[response_id]


def owner_of(any_id: str) -> str:
    """The `owner` of the store that made a response or an item."""
    return _digits(any_id)[:-_RANDOM_DIGITS]


def _digits(any_id: str) -> str:
    """An item's id is a prefix, the digits of its response's id, and its place."""
    return "".join(any_id.split("_")[1:2])
