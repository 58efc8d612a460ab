"""What was decorated, as a recipe for building a model in this process or another."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from importlib import import_module
from typing import Any, NamedTuple

from inferry.batching.options import Options
from inferry.batching.pickling import is_importable
from inferry.batching.runner import Factory
from inferry.core.errors import InvalidRequestError, quote

is_importing = False


@contextmanager
def importing() -> Iterator[None]:
    """While a worker imports its model's module, that module must start no workers itself."""
    global is_importing
    is_importing = True
    try:
        yield
    finally:
        is_importing = False


@dataclass(frozen=True)
class Recipe:
    """How one worker gets its model."""

    factory: Factory
    environment: Mapping[str, str] = field(default_factory=dict)  # for a process


def recipes(target: Any, options: Options) -> list[Recipe]:
    """One for each worker."""
    if not callable(target):
        raise InvalidRequestError(f"Can batch a function or a class, not {quote(target)}.")
    if not inspect.isclass(target):
        if options.devices or options.init_args or options.init_kwargs:
            raise InvalidRequestError("devices, init_args and init_kwargs need a model class.")
        return [Recipe(partial(_function, _Portable(target)))] * (options.workers or 1)

    if not any(name in vars(base) for base in target.__mro__ for name in ("predict", "__call__")):
        raise InvalidRequestError(f"{target.__name__} needs a predict or a __call__ method.")
    made = []
    for i in range(options.workers or 1):
        kwargs = dict(options.init_kwargs)
        if options.devices:
            kwargs["device"] = options.devices[i % len(options.devices)]
        made.append(Recipe(partial(_instance, _Portable(target), options.init_args, kwargs)))
    return made


class _Portable(NamedTuple):
    """A decorated target has lost its name to the decorator, so pickle can't find it by that."""

    target: Any

    def __reduce__(self) -> tuple[Any, ...]:
        module, name = (getattr(self.target, each, "") for each in ("__module__", "__qualname__"))
        if module in sys.modules and is_importable(module):
            named = _lookup(sys.modules[module], name)
            if getattr(named, "__wrapped__", None) is self.target:
                return _unwrap, (module, name)
        return _Portable, (self.target,)


def _lookup(module: object, name: str) -> Any:
    return reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)


def _unwrap(module: str, name: str) -> _Portable:
    return _Portable(_lookup(import_module(module), name).__wrapped__)


def _function(portable: _Portable) -> Any:
    return portable.target


def _instance(portable: _Portable, args: Any, kwargs: Any) -> Callable[[list[Any]], Any]:
    model = portable.target(*args, **kwargs)
    call: Callable[[list[Any]], Any] = getattr(model, "predict", model)
    return call
