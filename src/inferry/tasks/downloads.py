"""The models on this machine's disk: fetching one, and listing or removing those of the hub."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from inferry.core.errors import InferryError, LoadError, quote
from inferry.core.files import stamps
from inferry.core.paths import is_gguf, user_path
from inferry.engine import hub
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.gguf.container import part_names
from inferry.engine.recording import open_checkpoint
from inferry.tasks.loading import task_kind
from inferry.tasks.utc import find_export

Facts = dict[str, str | int]


class Cached(NamedTuple):
    name: str
    path: Path
    facts: Facts


_known: dict[Path, Facts] = {}  # a snapshot's files never change


def fetch(source: str) -> Facts:
    """Downloads it, unless it is here."""
    return {} if find_export(user_path(source)) else _facts(hub.find_checkpoint(source))


def cached_models() -> list[Cached]:
    """Those in the hub's cache that are whole, and that there is a way to run."""
    found = []
    for name, path in hub.cached_checkpoints():
        with suppress(InferryError):
            _known[path] = _known.get(path) or _facts(open_checkpoint(path))
            found.append(Cached(name, path, _known[path]))
    return sorted(found, key=lambda each: each.name.lower())


def remove(name: str) -> tuple[list[Path], int]:
    """A whole repository, or one revision or GGUF file of it. Returns its checkpoints and bytes."""
    home, chosen = hub.cached_parts(name)
    if not chosen:
        raise LoadError(f"{quote(name)} is not in the hub's cache. `inferry list` shows what is.")
    before = _count_bytes([home / "blobs"])
    checkpoints = [
        path for _, path in hub.cached_checkpoints() if any(path.is_relative_to(x) for x in chosen)
    ]
    for path in chosen:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    kept = {file.resolve() for file in home.glob("snapshots/**/*")}
    for blob in home.glob("blobs/*"):
        if blob.resolve() not in kept:
            blob.unlink()
    for reference in home.glob("refs/**/*"):
        if reference.is_file() and not (home / "snapshots" / reference.read_text()).exists():
            reference.unlink()
    return checkpoints, before - _count_bytes([home / "blobs"])


def _facts(checkpoint: Checkpoint) -> Facts:
    path = checkpoint.path
    files = [path.with_name(name) for name in part_names(path.name)] if is_gguf(path) else [path]
    facts: Facts = {
        "family": checkpoint.config.get("model_type", str),
        "action": task_kind(checkpoint).action,
        "file_bytes": _count_bytes(files),
    }
    commits = (each.name for each in (path, *path.parents) if each.parent.name == "snapshots")
    return facts | {"revision": commit} if (commit := next(commits, None)) else facts


def _count_bytes(paths: list[Path]) -> int:
    return sum(stamp.size for stamp in stamps(paths).values())
