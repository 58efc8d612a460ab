"""`/openapi.json`. To describe another protocol, write a module like `kserve`, and list it here."""

from functools import cache
from importlib import import_module
from typing import Any

from inferry.protocols.http import Exchange, Route

_PROTOCOLS = ("openai", "kserve", "tfserving", "torchserve", "own")


class OpenApiProtocol:
    def __init__(self) -> None:
        self.routes = [Route("GET", "/openapi.json", _answer)]


async def _answer(exchange: Exchange) -> None:
    await exchange.respond_json(_document())


@cache
def _document() -> dict[str, Any]:
    """Made when it is first asked for, so that the server starts no later."""
    from importlib.metadata import version

    paths: dict[str, dict[str, Any]] = {}
    schemas: dict[str, Any] = {}
    tags = []
    for module in (import_module(f"{__name__}.{name}") for name in _PROTOCOLS):
        tags.append({"name": module.TAG, "description": module.__doc__})
        schemas |= module.SCHEMAS
        for operation in module.OPERATIONS:
            described = operation.describe(module.TAG, module.ERROR)
            paths.setdefault(operation.path, {})[operation.method.lower()] = described
    return {
        "openapi": "3.1.0",
        "info": {"title": "Inferry", "version": version("inferry")},
        "servers": [{"url": "."}],  # wherever the application is mounted
        "tags": tags,
        "paths": paths,
        "components": {"schemas": schemas},
    }
