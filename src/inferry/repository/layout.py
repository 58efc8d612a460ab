"""What lies in a repository's folders, and whether it has changed."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from inferry.core.errors import LoadError, quote
from inferry.core.files import children, stamps
from inferry.repository.config.completion import FORMATS, SAVED_MODEL
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Message
from inferry.repository.rollout.plan import ROLLOUT_FILE, Rollout

_MODEL_SUFFIXES = {Path(each.file).suffix for each in FORMATS} - {".json", ".py", ".xml"}
_VERSION = re.compile(r"[0-9]{1,18}")


class Snapshot(NamedTuple):
    """Hashes of the names, sizes and times of a model's files."""

    shared: int  # of all that lies outside the versions, but for the rollout
    versions: dict[int, int]
    rollout: int = 0  # whose change loads nothing again


def model_folders(roots: Iterable[Path]) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for root in roots:
        try:
            folders = [path for path in children(root) if path.is_dir()]
        except OSError as error:
            raise LoadError(
                f"Can't read the repository {quote(str(root))}: {error.strerror}."
            ) from None
        for folder in folders:
            found.setdefault(folder.name, []).append(folder)
    return found


def is_model_folder(folder: Path) -> bool:
    """As against a repository, or a checkpoint."""
    return (folder / "config.pbtxt").is_file() or any(
        not version_numbers(path) for path in children(folder) if _is_version(path)
    )


def version_numbers(folder: Path) -> list[int]:
    return [int(path.name) for path in children(folder) if _is_version(path)]


def version_folder(usual: Path) -> Path:
    """Where that version lies, which is elsewhere if its number has leading zeros."""
    if usual.exists():
        return usual
    versions = filter(_is_version, children(usual.parent))
    return next((each for each in versions if int(each.name) == int(usual.name)), usual)


def snapshot(folder: Path) -> Snapshot:
    shared: list[object] = []
    versions = {}
    with suppress(OSError):  # it is being removed
        for path in children(folder):
            if _is_version(path):
                versions[int(path.name)] = hash(tuple(stamps([path]).items()))
            elif path.name != ROLLOUT_FILE:
                shared += stamps([path]).items()
    rollout = tuple(stamps([folder / ROLLOUT_FILE]).items())
    return Snapshot(hash(tuple(shared)), versions, hash(rollout))


def chosen_versions(
    config: Message, present: Collection[int], report: Report, rollout: Rollout
) -> list[int]:
    """Those of the config's policy and of the rollout, in the order in which to load them."""
    policy, chosen = config.version_policy, sorted({*present} - {rollout.shadow})
    if policy.HasField("specific"):
        chosen = [number for number in chosen if number in policy.specific.versions]
        for number in sorted({*policy.specific.versions} - {*present}):
            report.note("version_policy", f"There is no folder for version {number}.")
    elif rollout.weights and not policy.ListFields():
        chosen = []
    elif not policy.HasField("all"):
        chosen = chosen[-(policy.latest.num_versions or 1) :]
    chosen = sorted({*chosen, *rollout.weights, *rollout.labels.values()})
    if not chosen and rollout.shadow is not None:
        report.error("version_policy", "The only version is the shadow. Remove [shadow].")
    elif not chosen:
        report.error(
            "version_policy",
            "There is no version to serve. The model's files go in a folder named by a number, "
            "as in 1/model.onnx. An ensemble needs one too, empty.",
        )
    return chosen if rollout.shadow is None else [*chosen, rollout.shadow]


def _is_version(path: Path) -> bool:
    """Triton passes over a number with leading zeros, and TF Serving doesn't."""
    if not _VERSION.fullmatch(path.name):
        return False
    return path.is_dir() if path.name == str(int(path.name)) else (path / SAVED_MODEL).exists()


def stray_files(root: Path) -> list[str]:
    """A warning for each model file that lies where no version's folder does."""
    return [
        f"{path} is not served. A repository keeps it as {path.stem}/1/model{path.suffix}."
        for path in children(root)
        if path.is_file() and path.suffix in _MODEL_SUFFIXES
    ]
