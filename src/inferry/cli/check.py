"""`inferry check`."""

import logging
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import click

from inferry.cli.flags import PATH
from inferry.core.errors import printable

if TYPE_CHECKING:
    from inferry.tools.check import Verdict


@click.command()
@click.argument(
    "path", type=PATH, help="A repository, a model's folder or file, or a config.pbtxt."
)
@click.option("--model-config-name", default="", help="Prefer configs/NAME.pbtxt.")
def check(path: Path, model_config_name: str) -> None:
    """Print models' inputs, outputs and completed configs, and what is wrong with them."""
    from inferry.repository.building import Options
    from inferry.tools import check as checking

    logging.getLogger("inferry").disabled = True  # it would say everything twice
    verdicts = checking.check(path, Options(cache_bytes=1, config_name=model_config_name))
    for verdict in verdicts:
        print(printable("\n".join(_describe(verdict))), end="\n\n")
    kinds = [finding.is_error for verdict in verdicts for finding in verdict.findings]
    print(f"{len(verdicts)} model(s), {sum(kinds)} error(s), {kinds.count(False)} note(s).")
    sys.exit(int(any(kinds)))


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
