"""Responses kept for requests that come again."""

import hashlib

from inferry.core.inference import Request, Response
from inferry.core.lru import LruCache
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
        self._capacity, self._responses = capacity, LruCache[Response](capacity)

    def get(self, key: bytes) -> Response | None:
        return self._responses.get(key)

    def put(self, key: bytes, response: Response) -> None:
        if (size := size_in_bytes(response.outputs) + _ENTRY_BYTES) <= self._capacity:
            # Copied, since a view would hold on to its whole batch.
            outputs = {name: array.copy() for name, array in response.outputs.items()}
            self._responses.put(key, response._replace(outputs=outputs), size)
