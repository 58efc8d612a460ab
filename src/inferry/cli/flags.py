"""Flags that several commands share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_type_hints

import typer

F = TypeVar("F")


def flag(name: str, meaning: str, **settings: Any) -> Any:
    """`--some-name`, which the variable INFERRY_SOME_NAME also sets."""
    variable = "INFERRY_" + name.replace("-", "_").upper()
    return typer.Option(f"--{name}", envvar=variable, help=meaning, **settings)


def taking(kind: type[F]) -> Callable[[Callable[[F], object]], Callable[..., object]]:
    """For a command whose flags are the fields of a dataclass, and which takes them as one."""

    def decorate(command: Callable[[F], object]) -> Callable[..., object]:
        def call(**values: Any) -> object:
            return command(kind(**values))

        call.__name__, call.__doc__ = command.__name__, command.__doc__
        call.__annotations__ = get_type_hints(kind, include_extras=True)
        call.__signature__ = inspect.signature(kind)  # type: ignore[attr-defined]
        return call

    return decorate


Precision = Annotated[str, flag("precision", "bf16, int8, int4 or fp32. On a GPU, fp16 too.")]
Threads = Annotated[
    int | None, flag("threads", "The most threads for a step.", show_default="all available")
]
Device = Annotated[str, flag("device", "Where to run: cpu, cuda or cuda:N.")]
Speculate = Annotated[
    str, flag("speculate", "How to guess tokens ahead: lookup, off, or a smaller model.")
]
CachePrecision = Annotated[
    str | None, flag("cache-precision", "int8 halves the key-value cache.", show_default="bf16")
]
