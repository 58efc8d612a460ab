"""The `inferry` command: a file for each subcommand, which parses, calls and prints."""

import io
import sys
from typing import Annotated

import typer

from inferry.cli.bench import bench
from inferry.cli.check import check
from inferry.cli.convert import convert
from inferry.cli.doctor import doctor
from inferry.cli.run import run
from inferry.cli.serve import serve
from inferry.cli.triton_flags import TritonCommand
from inferry.cli.tune import tune
from inferry.cli.worker import worker
from inferry.core.errors import InferryError, printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(cls=TritonCommand)(serve)
app.command()(run)
app.command()(worker)
app.command()(bench)
app.command()(check)
app.command()(convert)
app.command()(tune)
app.command()(doctor)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"inferry {version('inferry')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serve any model, and run transformers fast on a CPU."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # as standard error does, in any locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="inferry")
    except InferryError as error:
        sys.exit(printable(f"Error: {error}"))
