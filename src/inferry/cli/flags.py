"""Flags that several commands share."""

from typing import Annotated, Any

import typer


def flag(name: str, meaning: str, **settings: Any) -> Any:
    """`--some-name`, which the variable INFERRY_SOME_NAME also sets."""
    variable = "INFERRY_" + name.replace("-", "_").upper()
    return typer.Option(f"--{name}", envvar=variable, help=meaning, **settings)


Precision = Annotated[str, flag("precision", "bf16, int8 or fp32. On a GPU, fp16 too.")]
Threads = Annotated[
    int | None, flag("threads", "The most threads for a step.", show_default="all available")
]
Device = Annotated[str, flag("device", "Where to run: cpu, cuda or cuda:N.")]
