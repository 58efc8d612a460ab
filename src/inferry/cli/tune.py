"""`inferry tune`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from inferry.cli.flags import PATH
from inferry.cli.model_flags import input_option, read_inputs, sample_option, tolerance_option
from inferry.core.errors import printable

if TYPE_CHECKING:
    from inferry.tools.tune import TuningResult

_candidates = partial(click.option, multiple=True, help="One to try. Repeatable.")


@click.command()
@click.argument("model", type=PATH, help="A model's file or folder.")
@click.option("--device", default="cpu", help="cpu, cuda:N or ascend:N.")
@click.option("--precision", help="Allow fp16 or bf16.")
@_candidates("--backend", "backends", show_default="all that are installed")
@_candidates("--threads", type=click.IntRange(1), show_default="all, half and 1")
@_candidates("--batch-size", "batch_sizes", type=click.IntRange(1), show_default="1, 4 and 16")
@input_option
@sample_option
@click.option("--seconds", type=click.FloatRange(0, 3600), default=0.5, help="For each figure.")
@tolerance_option
def tune(
    model: Path,
    device: str,
    precision: str | None,
    backends: tuple[str, ...],
    threads: tuple[int, ...],
    batch_sizes: tuple[int, ...],
    inputs: tuple[str, ...],
    sample: Path | None,
    seconds: float,
    tolerance: float | None,
) -> None:
    """Find the fastest backend and thread count for a model, which --backend auto then uses."""
    from inferry.tools import tune as tuning

    choices = backends, threads, batch_sizes
    job = tuning.TuningJob(
        model, device, precision, *choices, read_inputs(inputs), sample, seconds, tolerance
    )
    outcome = tuning.tune(job, partial(print, flush=True))
    print(printable("\n".join(_describe(outcome))))


def _describe(outcome: "TuningResult") -> list[str]:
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
