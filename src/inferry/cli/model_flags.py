"""Flags of the commands that take a model file."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from inferry.core.tensors import TensorSpec

Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="NAME:TYPE:SHAPE",
        help="An input, as in x:FP32:-1,3,224,224, where -1 is free. TorchScript needs each.",
    ),
]
Sample = Annotated[
    Path | None, typer.Option(help="Real inputs, from numpy.savez.", show_default="random ones")
]
Tolerance = Annotated[
    float | None,
    typer.Option(min=0, help="How far outputs may differ, as a share of their greatest value."),
]


def read_inputs(given: list[str] | None) -> "list[TensorSpec]":
    if not given:
        return []
    from inferry.tools.samples import parse_spec

    return list(map(parse_spec, given))
