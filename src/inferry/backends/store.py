"""What is kept between runs: converted models, built engines, and the results of tuning.

Each is named by a digest of all that it depends on, so nothing stale is ever found.
"""

import hashlib
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from inferry.backends.base import Options
from inferry.backends.formats import ModelFile, parts
from inferry.core.errors import LoadError
from inferry.core.machine import processor, thread_budget
from inferry.core.paths import cache_folder, user_path

_LAYOUT = "runtimes-1"  # the version of the names and contents below


class Tuning(msgspec.Struct, frozen=True):
    """The fastest way that was found to run a model."""

    backend: str
    threads: int
    batch_size: int | None = None  # beyond which a larger batch gained nothing


def folder(options: Options) -> Path:
    return user_path(options.cache or cache_folder()) / _LAYOUT


def place(file: ModelFile, options: Options, suffix: str, *facts: object) -> Path:
    """Where to keep what is made from this model, given these facts."""
    digest = hashlib.sha256(repr(facts).encode())
    for part in parts(file):
        with part.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return folder(options) / f"{digest.hexdigest()[:32]}{suffix}"


def engines(file: ModelFile, options: Options, version: str) -> Path:
    """The folder for a library, of this version, to keep its own TensorRT engines in."""
    facts = version, options.device, options.lowered, sorted(options.shapes.items())
    return place(file, options, ".engines", *facts)


def kept(target: Path, make: Callable[[Path], object]) -> Path:
    """Makes it unless it is there."""
    if not target.exists():
        _write(target, make)
    return target


def version_of(*packages: str) -> str | None:
    """That of the first of them that is installed."""
    from importlib.metadata import PackageNotFoundError, version

    for package in packages:
        with suppress(PackageNotFoundError):
            return version(package)
    return None


def remember(file: ModelFile, options: Options, tuning: Tuning) -> Path:
    target = _tuning_file(file, options)
    _write(target, lambda draft: draft.write_bytes(msgspec.json.encode(tuning)))
    return target


def recall(file: ModelFile, options: Options) -> Tuning | None:
    try:
        return msgspec.json.decode(_tuning_file(file, options).read_bytes(), type=Tuning)
    except (OSError, ValueError):
        return None


def _tuning_file(file: ModelFile, options: Options) -> Path:
    machine = processor()["name"], thread_budget(), options.kind, options.index
    return place(file, options, ".tuning.json", machine, options.lowered)


def _write(target: Path, make: Callable[[Path], object]) -> None:
    """Others see the whole file or none. Whatever is made beside it goes with it."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as drafts:
            make(draft := Path(drafts, target.name))
            for each in sorted(draft.parent.iterdir(), key=lambda each: each == draft):
                each.replace(target.with_name(each.name))
    except OSError as error:
        raise LoadError(
            f"Can't write to the cache {target.parent}: {error.strerror}. Set INFERRY_CACHE to "
            "another folder."
        ) from None
