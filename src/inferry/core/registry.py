"""Finding a served model by its name."""

from collections.abc import Iterable, Iterator

from inferry.core.errors import LoadError, UnknownModelError, quote
from inferry.core.model import Model


class Registry:
    """The models of one server.

    `org/name@revision` also answers to `org/name` and to `name`, unless another model could.
    """

    def __init__(self, models: Iterable[Model] = ()) -> None:
        self._versions: dict[str, list[Model]] = {}  # oldest first
        for model in models:
            self.add(model)

    def __iter__(self) -> Iterator[Model]:
        """The newest version of each."""
        return iter([versions[-1] for versions in self._versions.values()])

    def __contains__(self, name: str) -> bool:
        return name in self._versions

    def every_version(self) -> list[Model]:
        return [model for versions in self._versions.values() for model in versions]

    def add(self, model: Model) -> None:
        if model.name in self._versions:
            raise LoadError(f"Two models are named {quote(model.name)}. Rename one: NAME=MODEL.")
        self._versions[model.name] = [model]

    def versions(self, name: str) -> list[Model]:
        if name in self._versions:
            return self._versions[name]
        matches = [each for each in self._versions if name in _short_names(each)]
        if len(matches) == 1:
            return self._versions[matches[0]]
        known = ", ".join(self._versions) or "none"
        raise UnknownModelError(
            f"There is no model {quote(name)}. This server has: {known}.", param="model"
        )

    def find(self, name: str, version: str = "") -> Model:
        versions = self.versions(name)
        if not version or not versions[-1].capabilities:
            return versions[-1]
        for model in versions:
            if model.version == version:
                return model
        known = ", ".join(model.version for model in versions)
        raise UnknownModelError(
            f"The model {quote(name)} has no version {quote(version)}. It has: {known}."
        )


def _short_names(name: str) -> set[str]:
    unpinned = name.partition("@")[0]
    return {name.rpartition("/")[2], unpinned, unpinned.rpartition("/")[2]}
