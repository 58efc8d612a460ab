"""From a model's name to a folder on disk."""

import json
import logging
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from inferry.core.errors import LoadError, quote
from inferry.engine.config import Config
from inferry.engine.models import architecture_of
from inferry.engine.models.outputs import Output
from inferry.engine.weights import WEIGHT_FILES, weight_files

log = logging.getLogger("inferry")

_LISTING_SECONDS = 10
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "chat_template.jinja",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "modules.json",
)
_TOKENIZER_FILES = ("tokenizer.json", "merges.txt", "vocab.txt")
_MODULE_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")


def locate(model: str | os.PathLike[str], vet: Callable[[Path], object]) -> Path:
    """The model's folder: the one named, the hub's cached copy, or else a fresh download.

    `vet` sees a download before its weights are fetched, and can refuse it by raising.
    """
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise LoadError(f"{path} is a file. Name the model's folder, which holds config.json.")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model):
        raise LoadError(f"There is no folder {quote(str(model))}.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    snapshot = _snapshot(model)
    if snapshot and _is_complete(snapshot):
        return snapshot
    try:
        return _download(model, snapshot, vet)
    except LoadError:
        raise
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if snapshot and _can_run(model, snapshot):
            log.warning("The cached %s is used as it is, and may lack files: %s", model, cause)
            return snapshot
        raise LoadError(
            f"{quote(model)} is not a folder, and can't be fetched from the Hugging Face hub: "
            f"{cause}\nCheck the name and the network. A private or gated model needs HF_TOKEN."
        ) from error


def _snapshot(name: str) -> Path | None:
    """Other libraries share this cache, and may have fetched only the parts that they needed."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # a name that the hub doesn't allow
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            return Path(config).parent
    return None


def _inventory(snapshot: Path) -> Path:
    """Lists the files that a load needs, once the hub has said which it has."""
    return snapshot.parents[1] / ".inferry" / snapshot.name


def _is_complete(snapshot: Path) -> bool:
    try:
        files = json.loads(_inventory(snapshot).read_bytes())
        return all((snapshot / file).exists() for file in files)
    except (OSError, ValueError, TypeError):
        return False


def _can_run(name: str, snapshot: Path) -> bool:
    from huggingface_hub import try_to_load_from_cache

    try:
        has_weights = all(file.exists() for file in weight_files(snapshot))
        output = architecture_of(Config.read(snapshot / "config.json"))[1]
    except LoadError:
        return False
    # Without its list of modules, an embedding model would run, and give other vectors.
    if output is Output.STATES and try_to_load_from_cache(name, "modules.json") is None:
        return False
    return has_weights and any((snapshot / file).exists() for file in _TOKENIZER_FILES)


def _module_files(listed: set[str]) -> list[str]:
    """Those of sentence-transformers' modules, with each one's weights in one format."""
    doubled = {
        file.replace("model.safetensors", "pytorch_model.bin")
        for file in listed
        if file.endswith(".safetensors")
    }
    return sorted(filter(_MODULE_FILE.fullmatch, listed - doubled))


def _download(name: str, snapshot: Path | None, vet: Callable[[Path], object]) -> Path:
    """Fetches what the cache lacks. A snapshot that it has begun keeps its revision."""
    from huggingface_hub import hf_hub_download, model_info

    def fetch(file: str, revision: str | None) -> Path:
        if not sys.stderr.isatty():  # where the hub's client shows no progress bar
            print(f"Fetching {name}/{file}", file=sys.stderr)
        return Path(hf_hub_download(name, file, revision=revision))

    def complete(files: list[str]) -> list[str]:
        for file in files:
            if not (folder / file).exists():
                fetch(file, revision)
        return files

    # The latest goes by its branch rather than its commit, which a mirror may not know.
    revision, info = None, model_info(name, timeout=_LISTING_SECONDS)
    if snapshot and info.sha != snapshot.name:
        revision = snapshot.name
        info = model_info(name, revision=revision, timeout=_LISTING_SECONDS)
    listed = {file.rfilename for file in info.siblings or ()}
    folder = snapshot or fetch("config.json", None).parent
    vet(folder)
    needed = complete([file for file in _SMALL_FILES if file in listed] + _module_files(listed))
    needed += complete([file for file in WEIGHT_FILES if file in listed][:1])
    needed += complete([shard.name for shard in weight_files(folder)])
    with suppress(OSError):  # then the next load asks the hub again
        _inventory(folder).parent.mkdir(exist_ok=True)
        _inventory(folder).write_text(json.dumps(needed))
    return folder
