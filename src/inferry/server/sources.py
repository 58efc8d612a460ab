"""From `[NAME=]MODEL`, as a user types it, to a plan for loading that model."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from inferry.batching.capability import ItemBatching
from inferry.batching.decorator import Batched, batched
from inferry.core.errors import LoadError, quote
from inferry.core.model import Capability
from inferry.engine.loading import Settings
from inferry.tasks.loading import load_task


class Plan(NamedTuple):
    """A model that is yet to be loaded."""

    name: str
    load: Callable[[], Capability]


def plan(argument: str, settings: Settings) -> Plan:
    name, equals, source = argument.partition("=")
    if not equals or Path(argument.rsplit(":", 1)[0]).exists():
        name, source = "", argument
    file, _, function = source.rpartition(":")
    if file.endswith(".py"):
        return Plan(name or function, partial(_load_function, Path(file).expanduser(), function))
    path = Path(source).expanduser()
    if path.suffix == ".py" and path.is_file():
        raise LoadError(f"Name the function to serve, as in {source}:predict.")
    own_name = path.resolve().name if path.is_dir() else source
    return Plan(name or own_name, partial(load_task, source, settings))


def _load_function(file: Path, name: str) -> Capability:
    if not file.is_file():
        raise LoadError(f"There is no file {quote(str(file))}.")
    if "." in file.stem:
        raise LoadError(f"Python can't import {file}. Rename it, without the extra dot.")
    # Imported by name, so that it finds its neighbours, and worker processes find it.
    sys.path.insert(0, str(file.parent.resolve()))
    module = import_module(file.stem)
    if not module.__file__ or not file.samefile(module.__file__):
        raise LoadError(f"Another module is already called {quote(file.stem)}. Rename {file}.")
    if not hasattr(module, name):
        raise LoadError(f"{file} has no {quote(name)}.")
    found = getattr(module, name)
    function = found if isinstance(found, Batched) else batched(found)
    function.start()
    return ItemBatching(function)
