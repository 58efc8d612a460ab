"""`inferry convert`."""

from pathlib import Path

import click

from inferry.cli.flags import PATH
from inferry.cli.model_flags import input_option, read_inputs, sample_option, tolerance_option
from inferry.core.errors import printable


@click.command()
@click.argument("source", type=PATH, help="TorchScript, .pt2, SavedModel, Paddle or ONNX.")
@click.argument("target", type=PATH, help="FILE.onnx, or REPOSITORY/NAME for an entry.")
@click.option("--opset", type=click.IntRange(7), show_default="18", help="ONNX's.")
@input_option
@sample_option
@click.option("--int8", is_flag=True, help="Quantise. --sample calibrates.")
@tolerance_option
def convert(
    source: Path,
    target: Path,
    opset: int | None,
    inputs: tuple[str, ...],
    sample: Path | None,
    int8: bool,
    tolerance: float | None,
) -> None:
    """Convert a model to ONNX, and check that its outputs are the same."""
    from inferry.tools import convert as converting

    job = converting.ConversionJob(
        source, target, opset, read_inputs(inputs), sample, int8, tolerance
    )
    made = converting.convert(job)
    lines = [f"Wrote {made.file}, in opset {made.opset}{', as int8' * int8}."]
    for role, specs in (("input", made.inputs), ("output", made.outputs)):
        lines += [f"  {role:6} {spec.name}: {spec.datatype} {list(spec.shape)}" for spec in specs]
    tried = f"the inputs in {sample}" if sample else "random inputs"
    lines.append(f"On {tried}, the outputs differ by {made.distance:.2g} of their greatest value.")
    print(printable("\n".join(lines)))
