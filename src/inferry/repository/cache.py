"""Responses kept for requests that come again."""

import hashlib
from collections import OrderedDict

from inferry.core.inference import Request, Response
from inferry.core.tensors import datatype_of, size_in_bytes, to_bytes

_ENTRY_BYTES = 512  # what an entry costs to hold, besides its tensors


def cache_key(model: bytes, request: Request) -> bytes:
    """All that a model can see of a request, but its id."""
    inputs = sorted(request.inputs.items())
    layout = [(name, datatype_of(array), array.shape) for name, array in inputs]
    described = repr((layout, list(request.outputs), sorted(request.parameters.items())))
    digest = hashlib.sha256(model + described.encode())
    for _, array in inputs:
        digest.update(to_bytes(array))
    return digest.digest()


class ResponseCache:
    """One serves all models. What has gone unused the longest makes room."""

    def __init__(self, capacity: int) -> None:
        self._entries: OrderedDict[bytes, tuple[Response, int]] = OrderedDict()
        self._capacity, self._used = capacity, 0

    def get(self, key: bytes) -> Response | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: bytes, response: Response) -> None:
        size = size_in_bytes(response.outputs) + _ENTRY_BYTES
        if size > self._capacity or key in self._entries:
            return
        # Copied, since a view would hold on to its whole batch.
        outputs = {name: array.copy() for name, array in response.outputs.items()}
        self._entries[key] = response._replace(outputs=outputs), size
        self._used += size
        while self._used > self._capacity:
            self._used -= self._entries.popitem(last=False)[1][1]
