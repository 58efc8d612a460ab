"""What lies in a repository's folders, and whether it has changed."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from inferry.core.errors import LoadError, quote
from inferry.core.files import children, stamps
from inferry.repository.config.completion import FORMATS
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Message

_MODEL_SUFFIXES = {Path(each.file).suffix for each in FORMATS} - {".json", ".py", ".xml"}
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")


class Snapshot(NamedTuple):
    """Hashes of the names, sizes and times of a model's files."""

    shared: int  # of all that lies outside the versions
    versions: dict[int, int]


def model_folders(roots: Iterable[Path]) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for root in roots:
        try:
            folders = [path for path in children(root) if path.is_dir()]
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
    return [int(path.name) for path in children(folder) if _is_version(path)]


def snapshot(folder: Path) -> Snapshot:
    shared: list[object] = []
    versions = {}
    with suppress(OSError):  # it is being removed
        for path in children(folder):
            if _is_version(path):
                versions[int(path.name)] = hash(tuple(stamps([path]).items()))
            else:
                shared += stamps([path]).items()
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


def stray_files(root: Path) -> list[str]:
    """A warning for each model file that lies where no version's folder does."""
    return [
        f"{path} is not served. A repository keeps it as {path.stem}/1/model{path.suffix}."
        for path in children(root)
        if path.is_file() and path.suffix in _MODEL_SUFFIXES
    ]
