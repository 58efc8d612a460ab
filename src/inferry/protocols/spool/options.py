"""Where a spool lies, and how it answers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferry.core.errors import LoadError
from inferry.core.paths import user_path


@dataclass(frozen=True)
class SpoolOptions:
    requests: Path
    flags: Path
    temperature: float = 0.9
    tokens: int = 100  # of a prompt and its continuation together
    settle_seconds: float | None = None  # None waits only where a writer can't be seen
    encoding: str | None = None
    echoes: bool = False

    @classmethod
    def of(
        cls, root: Path | None, requests: Path | None, flags: Path | None, **rest: Any
    ) -> "SpoolOptions | None":
        """From a command's flags, which may ask for no spool."""
        if root:
            requests, flags = requests or root / "requests", flags or root / "flags"
        if requests and flags:
            return cls(user_path(requests).absolute(), user_path(flags).absolute(), **rest)
        if requests or flags or any(value != getattr(cls, name) for name, value in rest.items()):
            raise LoadError(
                "--echo and the --spool-* flags need --spool DIR, or both --spool-requests and "
                "--spool-flags."
            )
        return None
