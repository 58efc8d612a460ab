"""From what a user names or hands over to the capabilities of a model."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from inferry.backends.runtime import Runtime, is_model_file
from inferry.batching.capability import ItemBatching
from inferry.batching.decorator import Batched
from inferry.batching.scripts import import_function
from inferry.core.errors import InferryError, LoadError, quote
from inferry.core.model import Capability, Model
from inferry.core.paths import is_checkpoint_folder, user_path
from inferry.engine.gguf.container import model_name
from inferry.engine.hub import find_adapter
from inferry.engine.loading import Settings
from inferry.repository.standalone import serve_runtime, serve_task
from inferry.repository.stores.address import is_address, read_address
from inferry.repository.stores.copies import relabel_failure
from inferry.repository.stores.lone import StoredModel
from inferry.tasks.downloads import Facts, fetch
from inferry.tasks.generation import TextGeneration
from inferry.tasks.loading import capability_of, load_task

T = TypeVar("T")


class ModelSource(NamedTuple):
    """A model that is yet to be loaded."""

    name: str
    load: Callable[[], list[Capability]]
    # Downloads it if need be, and tells what is known before it is loaded.
    fetch: Callable[[], Facts] = dict
    takes_tensors: bool = False
    can_unload: bool = True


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


def read_source(
    argument: str,
    settings: Callable[[], Settings],
    open_file: Callable[[Path], Runtime],
    batch_size: int | None,
) -> ModelSource:
    """`argument` is `[NAME=]MODEL`, as a user types it."""
    name, source, path = name_of(argument), _split(argument)[1], path_of(argument)
    if is_address(source):
        read_copy = partial(
            read_source, settings=settings, open_file=open_file, batch_size=batch_size
        )
        return _stored_source(name, source, read_copy)
    file, _, function = source.rpartition(":")
    if file.endswith(".py"):  # whose module keeps what it has loaded
        return ModelSource(name, partial(_load_function, path, function), can_unload=False)
    if path.suffix == ".py" and path.is_file():
        raise LoadError(f"Name the function to serve, as in {source}:predict.")
    if is_model_file(path):
        return ModelSource(
            name, lambda: [serve_runtime(name, open_file(path), batch_size)], takes_tensors=True
        )
    if path.is_dir() and not is_checkpoint_folder(path) and any(path.glob("*/[0-9]*/")):
        raise LoadError(f"{source} looks like a repository. Write --model-repository {source}.")
    return checkpoint_source(name, source, settings())


def checkpoint_source(name: str, source: str, settings: Settings) -> ModelSource:
    def fetch_all() -> Facts:
        for folder in settings.lora.values():
            find_adapter(folder)
        facts = fetch(source)
        if settings.draft_model and facts.get("action") == TextGeneration.action:
            with suppress(InferryError):  # which the load explains better
                fetch(settings.draft_model)
        return facts

    return ModelSource(name, lambda: serve_task(name, load_task(source, settings)), fetch_all)


def load_model(source: ModelSource, adapters: Collection[str]) -> Model:
    model = Model(source.name, *source.load())
    if generation := model.offer(TextGeneration):
        for name, adapted in generation.adapted().items():
            model.add_adapter(name, *serve_task(name, adapted))
    elif adapters:
        for capability in model.capabilities:
            capability.close()
        raise LoadError(
            f"--lora is for language models, and {quote(source.name)} is none. Serve the adapter's "
            "folder as a model of its own."
        )
    return model


def _stored_source(name: str, source: str, read_copy: Callable[[str], ModelSource]) -> ModelSource:
    """It is downloaded once, and is then like a model on this machine."""
    stored = _stored_model(source)

    def on_copy(work: Callable[[ModelSource], T]) -> T:
        if stored.is_repository:
            raise LoadError(f"{source} looks like a repository. Write --model-repository {source}.")
        path = stored.fetch()
        try:
            return work(read_copy(f"{name}={path}"))
        except InferryError as error:
            raise relabel_failure(error, stored.copy.relabel) from None

    return ModelSource(
        name,
        partial(on_copy, lambda local: local.load()),
        partial(on_copy, lambda local: local.fetch()),
        stored.takes_tensors,
    )


def _stored_model(source: str) -> StoredModel:
    if re.search(r"\.py(:\w+)?$", source):
        raise LoadError(
            "A function can't be served from an object store. Download its file, or make it a "
            "Python model of a repository."
        )
    return StoredModel(read_address(source))


def name_of(argument: str) -> str:
    (name, source), path = _split(argument), path_of(argument)
    if is_address(source):
        return name or _stored_model(source).name
    file, _, function = source.rpartition(":")
    if name or file.endswith(".py"):
        return name or function
    if is_model_file(path):
        return path.resolve().name.removesuffix(".savedmodel") if path.is_dir() else path.stem
    return path.resolve().name if path.is_dir() else model_name(path) or source


def names_a_model_file(argument: str) -> bool:
    if is_address(source := _split(argument)[1]):
        return _stored_model(source).takes_tensors
    return is_model_file(user_path(source))


def path_of(argument: str) -> Path:
    """Where the model is, unless it is on the hub or in an object store."""
    source = _split(argument)[1]
    file = source.rpartition(":")[0]
    return user_path(file if file.endswith(".py") else source)


def _split(argument: str) -> tuple[str, str]:
    name, equals, source = argument.partition("=")
    is_named = equals and not (is_address(argument) or Path(argument.rsplit(":", 1)[0]).exists())
    return (name, source) if is_named else ("", argument)


def _load_function(file: Path, name: str) -> list[Capability]:
    function = import_function(file, name)
    function.start()
    return [ItemBatching(function)]
