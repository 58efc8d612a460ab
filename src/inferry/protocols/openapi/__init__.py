"""`/openapi.json`. To describe another protocol, write a module like `kserve`, and list it here."""

from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

from inferry.protocols.endpoints import Api
from inferry.transport.asgi import Exchange
from inferry.transport.routing import Route

_PROTOCOLS = ("kserve", "tfserving", "torchserve", "own")


class OpenApiProtocol:
    def __init__(self, apis: Sequence[Api]) -> None:
        self._apis = apis
        self.routes = [Route("GET", "/openapi.json", self._answer)]

    async def _answer(self, exchange: Exchange) -> None:
        await exchange.respond_json(self._document)

    @cached_property
    def _document(self) -> dict[str, Any]:
        """Made when it is first asked for, so that the server starts no later."""
        from importlib.metadata import version

        from inferry.protocols.openapi import text

        schemas = text.schemas(self._apis)
        tags = [{"name": api.name} for api in self._apis]
        groups = [(api.name, text.error_of(api), text.operations(api)) for api in self._apis]
        for module in (import_module(f"{__name__}.{name}") for name in _PROTOCOLS):
            tags.append({"name": module.TAG, "description": module.__doc__ or ""})
            groups.append((module.TAG, module.ERROR, module.OPERATIONS))
            assert not schemas.keys() & module.SCHEMAS
            schemas |= module.SCHEMAS
        paths: dict[str, dict[str, Any]] = {}
        for tag, error, operations in groups:
            for operation in operations:
                described = operation.describe(tag, error)
                paths.setdefault(operation.path, {})[operation.method.lower()] = described
        return {
            "openapi": "3.1.0",
            "info": {"title": "Inferry", "version": version("inferry")},
            "servers": [{"url": "."}],  # wherever the application is mounted
            "tags": tags,
            "paths": paths,
            "components": {"schemas": schemas},
        }
