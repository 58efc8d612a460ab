"""Finding the function that a user names as FILE.py:NAME."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from inferry.batching.decorator import Batched, batched
from inferry.core.errors import LoadError, quote


def import_function(file: Path, name: str) -> Batched[Any, Any]:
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
    return found if isinstance(found, Batched) else batched(found)
