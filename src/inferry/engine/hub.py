"""From a model's name to a folder on disk."""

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
    return _cached(model) or _download(model, vet)


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
        if not isinstance(config, str):
            return None
        # Other libraries share this cache, and may have fetched only the parts that they needed.
        folder = Path(config).parent
        has_tokenizer = any((folder / file).exists() for file in _TOKENIZER_FILES)
        has_weights = all(file.exists() for file in weight_files(folder))
        # Without its list of modules, an embedding model would run, and give other vectors.
        if _embeds(folder) and try_to_load_from_cache(name, "modules.json") is None:
            return None
    except (LoadError, ValueError):
        return None
    return folder if has_tokenizer and has_weights else None


def _embeds(folder: Path) -> bool:
    try:
        return architecture_of(Config.read(folder / "config.json"))[1] is Output.STATES
    except LoadError:
        return False


def _module_files(listed: set[str]) -> list[str]:
    """Those of sentence-transformers' modules, with each one's weights in one format."""
    doubled = {
        file.replace("model.safetensors", "pytorch_model.bin")
        for file in listed
        if file.endswith(".safetensors")
    }
    return sorted(filter(_MODULE_FILE.fullmatch, listed - doubled))


def _note_absence(snapshot: Path, file: str) -> None:
    """As the hub's cache does for itself, though only behind some servers."""
    note = snapshot.parents[1] / ".no_exist" / snapshot.name / file
    with suppress(OSError):  # then the next load asks the hub again
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def _download(name: str, vet: Callable[[Path], object]) -> Path:
    from huggingface_hub import hf_hub_download, model_info

    def fetch(file: str) -> Path:
        if not sys.stderr.isatty():  # where the hub's client shows no progress bar
            print(f"Fetching {name}/{file}", file=sys.stderr)
        return Path(hf_hub_download(name, file))

    try:
        listed = {file.rfilename for file in model_info(name).siblings or ()}
        folder = fetch("config.json").parent
        vet(folder)
        # The weights come last, so that finding them in the cache means that the rest is there.
        weights = [file for file in WEIGHT_FILES if file in listed][:1]
        for file in (*_SMALL_FILES, *_module_files(listed), "modules.json", *weights):
            if file in listed:
                fetch(file)
        if _embeds(folder) and "modules.json" not in listed:
            _note_absence(folder, "modules.json")
        for shard in weight_files(folder):
            if not shard.exists():
                fetch(shard.name)
    except LoadError:
        raise
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise LoadError(
            f"{quote(name)} is not a folder, and can't be fetched from the Hugging Face hub: "
            f"{cause}\nCheck the name and the network. A private or gated model needs HF_TOKEN."
        ) from error
    return folder
