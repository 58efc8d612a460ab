"""`inferry tune`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from inferry.cli.model_flags import Inputs, Sample, Tolerance, read_inputs
from inferry.core.errors import printable

if TYPE_CHECKING:
    from inferry.tools.tune import Outcome


def _choice(name: str, usual: str, **settings: Any) -> Any:
    return typer.Option(f"--{name}", help="One to try. Repeatable.", show_default=usual, **settings)


def tune(
    model: Annotated[Path, typer.Argument(help="A model's file or folder.")],
    device: Annotated[str, typer.Option(help="cpu, cuda:N or ascend:N.")] = "cpu",
    precision: Annotated[str | None, typer.Option(help="Allow fp16 or bf16.")] = None,
    backends: Annotated[list[str] | None, _choice("backend", "all that are installed")] = None,
    threads: Annotated[list[int] | None, _choice("threads", "all, half and 1", min=1)] = None,
    batch_sizes: Annotated[list[int] | None, _choice("batch-size", "1, 4 and 16", min=1)] = None,
    inputs: Inputs = None,
    sample: Sample = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="For each figure.")] = 0.5,
    tolerance: Tolerance = None,
) -> None:
    """Find the fastest backend and thread count for a model, which --backend auto then uses."""
    from inferry.tools import tune as tuning

    choices = backends or (), threads or (), batch_sizes or ()
    order = tuning.Order(
        model, device, precision, *choices, read_inputs(inputs), sample, seconds, tolerance
    )
    outcome = tuning.tune(order, partial(print, flush=True))
    print(printable("\n".join(_describe(outcome))))


def _describe(outcome: "Outcome") -> list[str]:
    heads = "".join(f"{f'batch of {rows}':>15}" for rows in outcome.batch_sizes)
    lines = ["", f"{'backend':13}threads{heads}  difference"]
    for each in outcome.candidates:
        start = f"{each.backend:13}{each.threads:7}"
        if each.fault:
            lines.append(f"{start}  rejected: {each.fault}")
        else:
            times = "".join(f"{each.seconds(rows) * 1e3:12.3f} ms" for rows in outcome.batch_sizes)
            lines.append(f"{start}{times}{each.distance:12.1e}")
    best = outcome.tuning
    batches = f", in batches of up to {best.batch_size}" if best.batch_size else ""
    verdict = f"--backend auto will use {best.backend} on {best.threads} thread(s){batches}."
    return [*lines, "", verdict, f"That is kept in {outcome.record}"]
