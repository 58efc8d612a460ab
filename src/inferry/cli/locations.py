"""The type of an argument that is a path, or an address in an object store."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from inferry.core.errors import LoadError
from inferry.repository.stores.address import Address, is_address, read_address


class _Location(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if isinstance(value, Address):
            return value
        if not (isinstance(value, str) and is_address(value)):
            return super().convert(value, param, ctx)
        try:
            return read_address(value)
        except LoadError as error:
            self.fail(str(error), param, ctx)

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        """Paths are parted by colons, which an address has too."""
        return rv.split() if "://" in rv else super().split_envvar_value(rv)


LOCATION = _Location(path_type=Path)
