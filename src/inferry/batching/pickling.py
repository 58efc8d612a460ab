"""Pickling for a worker, which can import only what its parent could import again."""

import io
import sys
from collections.abc import Callable
from functools import cache
from pickle import PickleBuffer
from types import FunctionType
from typing import Any

import cloudpickle


def dumps(value: object, on_buffer: Callable[[PickleBuffer], object] | None = None) -> bytes:
    """Code from a script, a notebook or a file loaded by its path travels whole, not by name."""
    file = io.BytesIO()
    _Pickler(file, 5, on_buffer).dump(value)
    return file.getvalue()


@cache
def is_importable(module: str) -> bool:
    package = module.partition(".")[0]
    return package != "__main__" and any(each.find_spec(package, None) for each in sys.meta_path)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type | FunctionType):
            module = sys.modules.get(value.__module__)
            # Extension modules may go by names that only their packages know.
            is_python = str(getattr(module, "__file__", "")).endswith(".py")
            if module and is_python and not is_importable(module.__name__):
                cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(value)
