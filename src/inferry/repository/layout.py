"""What lies in a repository's folders, and whether it has changed."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from inferry.core.errors import LoadError, quote
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Message

_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")


class Snapshot(NamedTuple):
    """Hashes of the names, sizes and times of a model's files."""

    shared: int  # of all that lies outside the versions
    versions: dict[int, int]


def model_folders(roots: Iterable[Path]) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for root in roots:
        try:
            folders = [path for path in _children(root) if path.is_dir()]
        except OSError as error:
            remote = " Only folders of this machine are read." * (":/" in str(root))
            raise LoadError(
                f"Can't read the repository {quote(str(root))}: {error.strerror}.{remote}"
            ) from None
        for folder in folders:
            found.setdefault(folder.name, []).append(folder)
    return found


def is_model_folder(folder: Path) -> bool:
    """As against a repository, or a checkpoint."""
    return (folder / "config.pbtxt").is_file() or any(
        not version_numbers(folder / str(number)) for number in version_numbers(folder)
    )


def version_numbers(folder: Path) -> list[int]:
    return [int(path.name) for path in _children(folder) if _is_version(path)]


def snapshot(folder: Path) -> Snapshot:
    shared: list[object] = []
    versions = {}
    with suppress(OSError):  # it is being removed
        for path in _children(folder):
            if _is_version(path):
                versions[int(path.name)] = hash(tuple(_files(path, set())))
            else:
                shared += _files(path, set())
    return Snapshot(hash(tuple(shared)), versions)


def chosen_versions(config: Message, present: Collection[int], report: Report) -> list[int]:
    policy, chosen = config.version_policy, sorted(present)
    if policy.HasField("specific"):
        chosen = [number for number in chosen if number in policy.specific.versions]
        for number in sorted({*policy.specific.versions} - {*present}):
            report.note("version_policy", f"There is no folder for version {number}.")
    elif not policy.HasField("all"):
        chosen = chosen[-(policy.latest.num_versions or 1) :]
    if not chosen:
        report.error(
            "version_policy",
            "There is no version to serve. The model's files go in a folder named by a number, "
            "as in 1/model.onnx. An ensemble needs one too, empty.",
        )
    return chosen


def _is_version(path: Path) -> bool:
    return bool(_VERSION.fullmatch(path.name)) and path.is_dir()


def _children(folder: Path) -> list[Path]:
    skipped = (".", "__pycache__", "lost+found")
    return sorted(path for path in folder.iterdir() if not path.name.startswith(skipped))


def _files(path: Path, visited: set[str]) -> Iterator[tuple[str, int, int, int]]:
    with suppress(OSError):
        if not path.is_dir():
            facts = path.stat()
            yield str(path), facts.st_size, facts.st_mtime_ns, facts.st_ino
        elif (real := os.path.realpath(path)) not in visited:
            visited.add(real)
            for child in _children(path):
                yield from _files(child, visited)
