"""Flags of the commands that take a model file."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from inferry.cli.flags import PATH

if TYPE_CHECKING:
    from inferry.core.tensors import TensorSpec

input_option = click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="NAME:TYPE:SHAPE",
    help="An input, as in x:FP32:-1,3,224,224, where -1 is free. TorchScript needs each.",
)
sample_option = click.option(
    "--sample", type=PATH, show_default="random ones", help="Real inputs, from numpy.savez."
)
tolerance_option = click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="How far outputs may differ, as a share of their greatest value.",
)


def read_inputs(given: Sequence[str]) -> "list[TensorSpec]":
    if not given:
        return []
    from inferry.tools.samples import parse_spec

    return list(map(parse_spec, given))
