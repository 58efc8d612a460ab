"""Finding a request's route. Paths are Starlette's templates, such as `/files/{name}`.

`{name}` takes one segment, `{name:segments}` one or more, and `{name:path}` anything or nothing.
"""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from starlette.convertors import PathConvertor, register_url_convertor
from starlette.routing import compile_path

from inferry.core.errors import InferryError
from inferry.transport.asgi import HttpReply

# Takes the `Exchange`, and the path's parameters by their names.
Handler = Callable[..., Awaitable[None]]


class _SegmentsConvertor(PathConvertor):
    regex = ".+"


register_url_convertor("segments", _SegmentsConvertor())


@dataclass
class Route:
    methods: str  # as the Allow header lists them, or "*" for any
    path: str
    handler: Handler
    refusal: Callable[[InferryError], HttpReply] | None = None  # if not in OpenAI's shape
    label: str = ""  # in metrics. By default it is the path, up to its first parameter

    def __post_init__(self) -> None:
        self.label = self.label or self.path.partition("{")[0]

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Compiled at its first use, for a quick start. A parameter may hold a line break."""
        return re.compile(compile_path(self.path)[0].pattern, re.DOTALL)

    def allows(self, method: str) -> bool:
        return self.methods == "*" or method.replace("HEAD", "GET") in self.methods.split(", ")


class Router:
    """A path without parameters is looked up directly. Templates are tried in their order."""

    def __init__(self, routes: Iterable[Route]) -> None:
        self.routes = list(routes)
        self._by_path: dict[str, list[Route]] = {}
        self._templates: dict[str, list[Route]] = {}  # by their first segment
        for route in self.routes:
            self._by_path.setdefault(route.path, []).append(route)
            if "{" in route.path:
                self._templates.setdefault(_first_segment(route.path), []).append(route)

    def find(self, method: str, path: str) -> tuple[Route | None, dict[str, str]]:
        """The route and its parameters. If no route of the path allows the method, the first."""
        if "{" not in path and path in self._by_path:
            return self._for_method(method, path), {}
        for route in self._templates.get(_first_segment(path), ()):
            if found := route.pattern.fullmatch(path):
                return self._for_method(method, route.path), found.groupdict()
        return None, {}

    def _for_method(self, method: str, path: str) -> Route:
        routes = self._by_path[path]
        return next((route for route in routes if route.allows(method)), routes[0])


def _first_segment(path: str) -> str:
    return path[1:].partition("/")[0]
