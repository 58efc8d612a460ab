"""`inferry convert`."""

from pathlib import Path
from typing import Annotated

import typer

from inferry.cli.model_flags import Inputs, Sample, Tolerance, read_inputs
from inferry.core.errors import printable


def convert(
    source: Annotated[Path, typer.Argument(help="TorchScript, .pt2, SavedModel, Paddle or ONNX.")],
    target: Annotated[Path, typer.Argument(help="FILE.onnx, or REPOSITORY/NAME for an entry.")],
    opset: Annotated[int | None, typer.Option(min=7, help="ONNX's.", show_default="18")] = None,
    inputs: Inputs = None,
    sample: Sample = None,
    int8: Annotated[bool, typer.Option("--int8", help="Quantise. --sample calibrates.")] = False,
    tolerance: Tolerance = None,
) -> None:
    """Convert a model to ONNX, and check that its outputs are the same."""
    from inferry.tools import convert as converting

    order = converting.Order(source, target, opset, read_inputs(inputs), sample, int8, tolerance)
    made = converting.convert(order)
    lines = [f"Wrote {made.file}, in opset {made.opset}{', as int8' * int8}."]
    for role, specs in (("input", made.inputs), ("output", made.outputs)):
        lines += [f"  {role:6} {spec.name}: {spec.datatype} {list(spec.shape)}" for spec in specs]
    tried = f"the inputs in {sample}" if sample else "random inputs"
    lines.append(f"On {tried}, the outputs differ by {made.distance:.2g} of their greatest value.")
    print(printable("\n".join(lines)))
