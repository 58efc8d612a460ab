"""What was decorated, as a recipe for building a model in this process or another."""

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from inferry.batching.options import BatchOptions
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
class WorkerRecipe:
    """How one worker gets its model."""

    factory: Factory
    # The rest are for a process.
    environment: Mapping[str, str] = field(default_factory=dict)
    may_run_main: bool = False  # if the factory can't be sent whole, as multiprocessing does
    orphan_seconds: float = math.inf  # how long a batch may run once all its callers have left


def recipes(target: Any, options: BatchOptions) -> list[WorkerRecipe]:
    """One for each worker."""
    if not callable(target):
        raise InvalidRequestError(f"Can batch a function or a class, not {quote(target)}.")
    if not inspect.isclass(target):
        if options.devices or options.init_args or options.init_kwargs:
            raise InvalidRequestError("devices, init_args and init_kwargs need a model class.")
        return [WorkerRecipe(partial(_function, target))] * (options.workers or 1)

    if not any(name in vars(base) for base in target.__mro__ for name in ("predict", "__call__")):
        raise InvalidRequestError(f"{target.__name__} needs a predict or a __call__ method.")
    made = []
    for i in range(options.workers or 1):
        kwargs = dict(options.init_kwargs)
        if options.devices:
            kwargs["device"] = options.devices[i % len(options.devices)]
        made.append(WorkerRecipe(partial(_instance, target, options.init_args, kwargs)))
    return made


def _function(function: Any) -> Any:
    return function


def _instance(model_class: type, args: Any, kwargs: Any) -> Any:
    model = model_class(*args, **kwargs)
    return getattr(model, "predict", model)
