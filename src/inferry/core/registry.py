"""Finding a served model by its name."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

from inferry.core.errors import LoadError, UnknownModelError, quote
from inferry.core.model import Model


class Routing(Protocol):
    """How a model's requests are shared between its versions, where the newest doesn't get all."""

    @property
    def labels(self) -> Mapping[str, Model]:
        """The empty one is for the version that gets the most requests."""

    @property
    def shadow(self) -> Model | None: ...

    def route(self, label: str) -> Model:
        """What takes one request."""

    def close(self) -> None: ...


class Registry:
    """The models of one server.

    `org/name@revision` also answers to `org/name` and to `name`, unless another model could.
    """

    def __init__(self, models: Iterable[Model] = ()) -> None:
        self._versions: dict[str, list[Model]] = {}  # oldest first
        self._parents: dict[str, str] = {}  # by the names of their adapters
        self.routings: dict[str, Routing] = {}
        for model in models:
            self.add(model)

    def __iter__(self) -> Iterator[Model]:
        """The main version of each, and then its adapters."""
        return iter(_with_adapters(map(self.resolve, self._versions)))

    def __contains__(self, name: str) -> bool:
        return name in self._versions or name in self._parents

    def every_version(self) -> list[Model]:
        return _with_adapters(model for versions in self._versions.values() for model in versions)

    def live_versions(self) -> list[Model]:
        """All but the shadows."""
        shadows = [routing.shadow for routing in self.routings.values()]
        return [model for model in self.every_version() if model not in shadows]

    def add(self, model: Model) -> None:
        for name in (model.name, *model.adapters):
            if name in self or model.name in model.adapters:
                raise LoadError(f"Two models are named {quote(name)}. Rename one: NAME=MODEL.")
        self._versions[model.name] = [model]
        self._parents |= dict.fromkeys(model.adapters, model.name)

    def versions(self, name: str) -> list[Model]:
        if name in self._versions:
            return self._versions[name]
        if name in self._parents:
            return [model.adapters[name] for model in self.versions(self._parents[name])]
        matches = [each for each in self._versions if name in _short_names(each)]
        if len(matches) == 1:
            return self._versions[matches[0]]
        known = ", ".join([*self._versions, *self._parents]) or "none"
        raise UnknownModelError(
            f"There is no model {quote(name)}. This server has: {known}.", param="model"
        )

    def find(self, name: str, version: str = "") -> Model:
        """What takes one request. Where versions have weights, each call draws anew."""
        model = self.resolve(name, version)
        routing = self.routings.get(model.name)
        return routing.route(version) if routing and version in routing.labels else model

    def resolve(self, name: str, version: str = "") -> Model:
        """The version that has this number or label. With neither, it is the main one."""
        versions = self.versions(name)
        routing = self.routings.get(versions[-1].name)
        if routing and version in routing.labels:
            return routing.labels[version]
        if not version or not versions[-1].capabilities:
            return versions[-1]
        for model in versions:
            if model.version == version:
                return model
        labels = filter(None, routing.labels if routing else ())
        known = ", ".join([*(model.version for model in versions), *labels])
        raise UnknownModelError(
            f"The model {quote(name)} has no version {quote(version)}. It has: {known}."
        )


def _with_adapters(models: Iterable[Model]) -> list[Model]:
    return [each for model in models for each in (model, *model.adapters.values())]


def _short_names(name: str) -> set[str]:
    unpinned = name.partition("@")[0]
    return {name.rpartition("/")[2], unpinned, unpinned.rpartition("/")[2]}
