"""TF Serving's list of models, as a repository.

The list gives each model a name and a folder anywhere, so the repository is a folder of links. A
model's version policy and labels become its `rollout.toml`.
"""

import logging
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from google.protobuf import text_format

from inferry.core import limits
from inferry.core.errors import LoadError, quote
from inferry.core.files import children
from inferry.core.paths import user_path
from inferry.repository.config.schema import Message
from inferry.repository.config.text import read_text
from inferry.repository.layout import version_numbers
from inferry.repository.rollout.plan import ROLLOUT_FILE, check_label
from inferry.repository.tfserving.protos import message_class

log = logging.getLogger("inferry")


def sole_model(name: str, base_path: str) -> list[Message]:
    return _checked([message_class("ModelConfig")(name=name, base_path=base_path)])


def read_model_list(file: Path) -> list[Message]:
    text = read_text(file, limits.CONFIG_BYTES)
    try:
        config = text_format.Parse(text, message_class("ModelServerConfig")())
    except text_format.ParseError as error:
        raise LoadError(f"{file}:{str(error)[:300]}") from None
    if not config.HasField("model_config_list"):  # as when it is being written over
        raise LoadError(f"{file} has no model_config_list.")
    return _checked(config.model_config_list.config)


@contextmanager
def linked_repository(
    read: Callable[[], list[Message]], poll_seconds: float, reread_seconds: float
) -> Iterator[Path]:
    """It follows the models' folders, and the list, at those intervals. 0 is never."""

    def follow(models: list[Message]) -> None:
        last_read, known = monotonic(), list[str]()
        unread: list[str] = []
        while not stopped.wait(min(filter(None, [poll_seconds, reread_seconds]))):
            if reread_seconds and monotonic() >= last_read + reread_seconds:
                last_read, unread = monotonic(), []
                try:
                    models = read()
                except LoadError as error:
                    unread = [str(error)]
            faults = [*unread, *_relink(root, models)]
            for fault in (each for each in faults if each not in known):
                log.error("A change is passed over. %s", fault)
            known = faults

    with TemporaryDirectory(prefix="inferry-", ignore_cleanup_errors=True) as folder:
        root, stopped = Path(folder), threading.Event()
        if faults := _relink(root, models := read()):
            raise LoadError("\n".join(faults))
        if poll_seconds or reread_seconds:
            threading.Thread(target=follow, args=[models], name="inferry-list", daemon=True).start()
        try:
            yield root
        finally:
            stopped.set()


def _checked(models: Sequence[Message]) -> list[Message]:
    names = [model.name for model in models]
    for model in models:
        name = quote(model.name)
        if not model.name or model.name.startswith(".") or "/" in model.name:
            raise LoadError(f"{name} can't name a model. It needs letters, and no / or first dot.")
        if "\0" in model.name + model.base_path:
            raise LoadError(f"The name or the base path of {name} holds a NUL. Remove it.")
        if names.count(model.name) > 1:
            raise LoadError(f"Two models are named {name}. Rename one.")
        if not model.base_path or "://" in model.base_path:
            raise LoadError(
                f"The base path of {name} must be a folder of this machine, not "
                f"{quote(model.base_path)}. A bucket is served with --model-repository."
            )
    return list(models)


def _relink(root: Path, models: list[Message]) -> list[str]:
    """Returns the faults. A model that has one stays as it was."""
    # A name that begins with a dot is passed over, so a poll sees a model whole or not at all.
    for folder in children(root):
        if all(folder.name != model.name for model in models):
            shutil.rmtree(folder.rename(root / ".old"))
    faults = []
    for model in models:
        try:
            targets, rollout = _contents(model)
            folder = root / (model.name if (root / model.name).exists() else ".new")
            folder.mkdir(exist_ok=True)
            _link(folder, targets, rollout)
            folder.rename(root / model.name)
        except (LoadError, OSError) as error:
            faults.append(str(error))
    return faults


def _link(folder: Path, targets: list[Path], rollout: str) -> None:
    draft, file = folder / ".new", folder / ROLLOUT_FILE
    for target in targets:
        if not (link := folder / target.name).is_symlink() or link.readlink() != target:
            draft.symlink_to(target)
            draft.rename(link)
    if rollout and not (file.exists() and file.read_text() == rollout):
        draft.write_text(rollout)
        draft.rename(file)
    kept = {target.name for target in targets} | ({ROLLOUT_FILE} if rollout else set())
    for link in children(folder):
        if link.name not in kept:
            link.unlink()


def _contents(model: Message) -> tuple[list[Path], str]:
    """What its folder links to, and its rollout if the list gives it one."""
    base = user_path(model.base_path).absolute()
    try:
        # An Estimator writes each export to temp-NUMBER first.
        targets = [each for each in children(base) if not each.name.startswith("temp-")]
        present = sorted(version_numbers(base))
    except OSError as error:
        raise LoadError(f"Can't read the base path {base}: {error.strerror}.") from None
    if not present:
        raise LoadError(
            f"{base} has no version. A base path holds folders such as 1700000000/, each of which "
            "has a saved_model.pb."
        )
    if not (model.HasField("model_version_policy") or model.version_labels):
        return targets, ""
    if base / ROLLOUT_FILE in targets:
        raise LoadError(
            f"{quote(model.name)} has a {ROLLOUT_FILE}, and a version policy or labels in the list "
            "of models too. Keep one."
        )
    return targets, _rollout(model, present)


def _rollout(model: Message, present: list[int]) -> str:
    policy, labels = model.model_version_policy, sorted(model.version_labels.items())
    if missing := {*policy.specific.versions, *model.version_labels.values()} - {*present}:
        raise LoadError(f"{model.base_path} has no folder for version {min(missing)}.")
    newest = present if policy.HasField("all") else present[-(policy.latest.num_versions or 1) :]
    chosen = sorted({*policy.specific.versions}) or newest
    lines = ["[weights]", *(f"{each} = {int(each == chosen[-1])}" for each in chosen), "[labels]"]
    try:
        return "\n".join([*lines, *(f"{check_label(x)} = {version}" for x, version in labels)])
    except ValueError as error:
        raise LoadError(f"In the list of models, {error}") from None
