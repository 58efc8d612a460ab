"""From what a user names or hands over to the capabilities of a model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from inferry.backends.runtime import Runtime, is_model_file
from inferry.batching.capability import ItemBatching
from inferry.batching.decorator import Batched
from inferry.batching.scripts import import_function
from inferry.core.errors import LoadError, quote
from inferry.core.model import Capability
from inferry.engine.gguf.container import model_name
from inferry.engine.loading import Settings
from inferry.repository.standalone import serve_runtime, serve_task
from inferry.tasks.loading import capability_of, load_task


class Plan(NamedTuple):
    """A model that is yet to be loaded."""

    name: str
    load: Callable[[], list[Capability]]
    takes_tensors: bool = False


def capabilities_of(name: str, model: object) -> list[Capability]:
    if isinstance(model, Runtime):
        return [serve_runtime(name, model)]
    if isinstance(model, Batched):
        return [ItemBatching(model)]
    if task := capability_of(model):
        return serve_task(name, task)
    raise LoadError(
        f"Can't serve {quote(name)}: {quote(model)} is neither a Runtime, a batched function, nor "
        "a task such as a Generator."
    )


def plan(
    argument: str, settings: Settings, open_file: Callable[[Path], Runtime], batch_size: int | None
) -> Plan:
    """`argument` is `[NAME=]MODEL`, as a user types it."""
    name, source = _split(argument)
    file, _, function = source.rpartition(":")
    if file.endswith(".py"):
        return Plan(name or function, partial(_load_function, Path(file).expanduser(), function))
    path = Path(source).expanduser()
    if path.suffix == ".py" and path.is_file():
        raise LoadError(f"Name the function to serve, as in {source}:predict.")
    if is_model_file(path):
        name = name or (
            path.resolve().name.removesuffix(".savedmodel") if path.is_dir() else path.stem
        )
        return Plan(name, lambda: [serve_runtime(name, open_file(path), batch_size)], True)
    if path.is_dir() and not (path / "config.json").exists() and any(path.glob("*/[0-9]*/")):
        raise LoadError(f"{source} looks like a repository. Write --model-repository {source}.")
    name = name or (path.resolve().name if path.is_dir() else model_name(path) or source)
    return Plan(name, lambda: serve_task(name, load_task(source, settings)))


def names_a_model_file(argument: str) -> bool:
    return is_model_file(Path(_split(argument)[1]).expanduser())


def path_of(argument: str) -> Path:
    """Where the model is, unless it is on the hub."""
    source = _split(argument)[1]
    file = source.rpartition(":")[0]
    return Path(file if file.endswith(".py") else source).expanduser()


def _split(argument: str) -> tuple[str, str]:
    name, equals, source = argument.partition("=")
    is_named = equals and not Path(argument.rsplit(":", 1)[0]).exists()
    return (name, source) if is_named else ("", argument)


def _load_function(file: Path, name: str) -> list[Capability]:
    function = import_function(file, name)
    function.start()
    return [ItemBatching(function)]
