"""`inferry check`."""

import logging
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import click

from inferry.cli.locations import LOCATION
from inferry.core.errors import printable
from inferry.core.machine import memory_budget
from inferry.core.paths import is_checkpoint_folder, is_gguf
from inferry.core.units import show_size
from inferry.repository.stores.address import Address

if TYPE_CHECKING:
    from inferry.tools.check import Verdict
    from inferry.tools.forecast import Forecast

_WEIGHTS = (".safetensors", ".bin", ".pt", ".onnx", ".h5", ".msgpack")  # a forecast reads none


@click.command()
@click.argument(
    "path",
    type=LOCATION,
    help="A name on the hub, a repository, a model's folder or file, or a config.pbtxt. It may be "
    "in an object store.",
)
@click.option("--model-config-name", default="", help="Prefer configs/NAME.pbtxt.")
@click.option("--trust-remote-code", is_flag=True, help="Let transformers run a checkpoint's code.")
@click.option(
    "--allow-pickle",
    multiple=True,
    metavar="NAME",
    help="Let this model be a pickle, which is code.",
)
def check(
    path: Path | Address,
    model_config_name: str,
    trust_remote_code: bool,
    allow_pickle: tuple[str, ...],
) -> None:
    """Tell whether a checkpoint will run, or print a repository's configs and their faults."""
    from inferry.repository.stores.lone import StoredModel

    target = StoredModel(path) if isinstance(path, Address) else path
    if _is_checkpoint(target) if isinstance(target, Path) else target.is_checkpoint:
        from inferry.tools.forecast import forecast

        local = target if isinstance(target, Path) else target.fetch(left_out=_WEIGHTS)
        found = forecast(str(local), trust_remote_code=trust_remote_code)
        print(printable("\n".join([str(path), *_describe_forecast(found)])))
        return

    from inferry.repository.building import BuildOptions
    from inferry.tools import check as checking

    logging.getLogger("inferry").disabled = True  # it would say everything twice
    options = BuildOptions(cache_bytes=1, config_name=model_config_name, pickles=allow_pickle)
    if isinstance(target, Path):
        verdicts = checking.check(target, options)
    else:
        verdicts = checking.check_stored(target, options)
    for verdict in verdicts:
        print(printable("\n".join(_describe(verdict))), end="\n\n")
    kinds = [finding.is_error for verdict in verdicts for finding in verdict.findings]
    print(f"{len(verdicts)} model(s), {sum(kinds)} error(s), {kinds.count(False)} note(s).")
    sys.exit(int(any(kinds)))


def _is_checkpoint(path: Path) -> bool:
    is_on_hub = len(path.parts) == 2 and not path.parent.exists()
    is_folder = is_checkpoint_folder(path) and not (path / "config.pbtxt").exists()
    return is_on_hub or is_folder or is_gguf(path)


def _describe_forecast(found: "Forecast") -> list[str]:
    memory = memory_budget()
    lines = [
        f"  A {found.family} model, to {found.action}. Its context is {found.context:,} tokens."
    ]
    if found.lack:
        lines.append(f"  It runs on transformers, which is the slow path. {found.lack}")
    else:
        lines.append("  It runs on the engine.")
    lines.append(
        f"  Its weights take about this much, of the {show_size(memory)} that there is here:"
    )
    for precision, count in found.weight_bytes.items():
        lines.append(
            f"    {precision}  {show_size(count):>9}" + ("  too large" if count > memory else "")
        )
    if parts := [
        f"{show_size(count)} for each {use}" for use, count in found.cache_bytes.items() if count
    ]:
        lines.append(f"  Its cache takes {', and '.join(parts)}.")
    return lines


def _describe(verdict: "Verdict") -> list[str]:
    from google.protobuf.text_format import MessageToString

    from inferry.repository.config.schema import client_spec

    versions = f", version {', '.join(verdict.versions)}" * bool(verdict.versions)
    lines = [f"{verdict.name}{versions}"]
    if (config := verdict.config) is not None:
        for role in ("input", "output"):
            for spec in (client_spec(config, tensor) for tensor in getattr(config, role)):
                optional = ", optional" * spec.optional
                lines.append(
                    f"  {role:6} {spec.name}: {spec.datatype} {list(spec.shape)}{optional}"
                )
        text = MessageToString(config, as_utf8=True, use_short_repeated_primitives=True)
        lines += ["  config", textwrap.indent(text.rstrip(), "    ")]
    for finding in sorted(verdict.findings, key=lambda each: each.is_error):
        lines.append(f"  {'error' if finding.is_error else 'note'}: {finding}")
    return lines
