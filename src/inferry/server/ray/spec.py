"""What is asked of a cluster. It is pickled, and every replica gets a copy."""

import os
import re
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from inferry.core.errors import LoadError, quote
from inferry.server.sources import path_of
from inferry.server.startup import ServerConfig
from inferry.transport.access import Access

_MOST_REPLICAS = 4096


class Replicas(NamedTuple):
    least: int
    most: int


def read_replicas(text: str) -> Replicas:
    if found := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text):
        least, most = int(found[1]), int(found[2] or found[1])
        if max(least, 1) <= most <= _MOST_REPLICAS:
            return Replicas(least, most)
    raise LoadError(
        f"--replicas must be a count from 1 to {_MOST_REPLICAS}, or a range such as 1-8, not "
        f"{quote(text)}."
    )


@dataclass(frozen=True)
class ReplicaSpec:
    config: ServerConfig
    access: Access
    start_logging: Callable[[], None]
    replicas: Replicas
    cpus: int  # for each replica
    gpus: int
    drain_seconds: int
    folder: Path | None = None  # from which relative paths start
    paths: Sequence[Path] = ()  # which the command could see, and so every node must

    def from_here(self) -> "ReplicaSpec":
        """Makes its paths mean on every node what they mean in this process."""
        named = [*map(path_of, self.config.models), *self.config.repositories.roots]
        paths = [path.absolute() for path in named if os.path.lexists(path)]
        return replace(self, folder=Path.cwd(), paths=paths)

    def settle_in(self) -> None:
        """In a replica. A folder that its node lacks would be taken for a name on the hub."""
        for path in self.paths:
            if not path.exists():
                raise LoadError(
                    f"The node {socket.gethostname()} has no {path}. Put it at the same path on "
                    "every node, or on shared storage."
                )
        if self.folder:
            with suppress(OSError):  # then no path starts from it
                os.chdir(self.folder)
