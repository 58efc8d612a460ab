"""`inferry doctor`."""

import click

from inferry.core.errors import printable


@click.command()
def doctor() -> None:
    """Print the CPU's features, the devices and the backends, and how to install the rest."""
    from inferry.tools.doctor import backends, machine

    tables = [[f"{name:13}{text}" for name, text in x.items()] for x in (machine(), backends())]
    print(printable("\n\n".join(map("\n".join, tables))))
