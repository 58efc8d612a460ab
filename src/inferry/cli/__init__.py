"""The `inferry` command: a file for each subcommand, which parses, calls and prints."""

import io
import sys
from typing import Any

import click

from inferry.cli.bench import bench
from inferry.cli.check import check
from inferry.cli.convert import convert
from inferry.cli.doctor import doctor
from inferry.cli.models import list_models, pull, remove_models
from inferry.cli.run import run
from inferry.cli.serve import serve
from inferry.cli.tune import tune
from inferry.cli.worker import worker
from inferry.core.errors import InferryError, printable


class _Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """In the order given and in full, where click would sort them and cut them short."""
        with formatter.section("Commands"):
            formatter.write_dl((name, each.help or "") for name, each in self.commands.items())

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(130)  # the shell's status for Ctrl-C, where click's is 1


@click.group(
    cls=_Commands,
    commands=[
        serve,
        run,
        pull,
        list_models,
        remove_models,
        worker,
        bench,
        check,
        convert,
        tune,
        doctor,
    ],
    context_settings={"show_default": True},
)
@click.version_option(package_name="inferry", message="inferry %(version)s")
def app() -> None:
    """Serve any model, and run transformers fast on a CPU."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # as standard error does, in any locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="inferry")
    except InferryError as error:
        sys.exit(printable(f"Error: {error}"))
