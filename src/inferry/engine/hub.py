"""From a model's name to its checkpoint on disk."""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from inferry.core.errors import LoadError, quote
from inferry.core.paths import is_gguf, user_path
from inferry.engine.adapters import ADAPTER_FILE, ADAPTER_WEIGHT_FILES, Adapter
from inferry.engine.checkpoint import Checkpoint, FolderCheckpoint
from inferry.engine.config import Config
from inferry.engine.gguf.container import part_names
from inferry.engine.image_processing import PROCESSOR_FILES, has_text_tower, takes_images
from inferry.engine.models import VISION_PARTS
from inferry.engine.models.outputs import Output
from inferry.engine.recording import open_checkpoint, output_of_class
from inferry.engine.tensor_files import WEIGHT_FILES, weight_files

log = logging.getLogger("inferry")

ENOUGH = object()

_LISTING_SECONDS = 10
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w.-]*(?:/\w[\w.-]*)*))?(?::(\w+))?")
_GGUF_FILE = re.compile(r"(?:.*[-./])?(\w*?[A-Z]\w*?)(?:-\d{5}-of-\d{5})?\.gguf", re.IGNORECASE)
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
    "chat_template.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_TOKENIZER_FILES = ("tokenizer.json", "merges.txt", "vocab.txt")
_CODE_FILE = re.compile(r"\w+\.py")
_MODULE_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")


class _Name(NamedTuple):
    repository: str
    revision: str | None  # a branch, a tag or a commit
    quantization: str | None  # which of the repository's GGUF files


def find_checkpoint(
    model: str | os.PathLike[str],
    output: Output | None = None,
    vet: Callable[[Checkpoint], object] = bool,
) -> Checkpoint:
    """Opens a model that has the output asked, and that `vet` doesn't refuse by raising."""

    def vetted(path: Path, adapter: Adapter | None = None) -> Checkpoint:
        checkpoint = open_checkpoint(path, output, adapter)
        vet(checkpoint)
        return checkpoint

    return vetted(*locate_with_adapter(model, vetted))


def locate_with_adapter(
    model: str | os.PathLike[str], vet: Callable[[Path, Adapter | None], object]
) -> tuple[Path, Adapter | None]:
    """Of a PEFT adapter, the base is located: in the same folder, or where the adapter says."""
    path = locate(model, lambda path: vet(path, None))
    if not (path / ADAPTER_FILE).exists():
        return path, None
    adapter = Adapter(path)
    if any((path / file).exists() for file in WEIGHT_FILES):
        log.warning(
            "%s has both weights and an adapter, which is applied to them. If they are merged "
            "already, remove %s.",
            *(path, ADAPTER_FILE),
        )
        return path, adapter
    try:
        return locate(adapter.base, lambda base: vet(base, adapter)), adapter
    except LoadError as error:
        raise LoadError(f"The base of the adapter {model} can't be loaded. {error}") from error


def find_adapter(name: str) -> Adapter:
    """A folder, or a name on the hub."""

    def refuse(_: Path) -> NoReturn:
        raise LoadError(f"{name} is no PEFT adapter: it lacks {ADAPTER_FILE}.")

    path = locate(name, refuse)
    return Adapter(path) if (path / ADAPTER_FILE).exists() else refuse(path)


def locate(model: str | os.PathLike[str], vet: Callable[[Path], object]) -> Path:
    """A folder or a GGUF file: the one named, the hub's cached copy, or else a fresh download.

    `vet` sees a folder's download before its weights are fetched, and can refuse it by raising, or
    end it by returning `ENOUGH`.
    """
    path = user_path(model)
    if path.is_dir() or (is_gguf(path) and path.exists()):
        return path
    if path.exists():
        raise LoadError(f"{path} is a file. Name the model's folder, which holds config.json.")
    match = isinstance(model, str) and not is_gguf(path) and _HUB_NAME.fullmatch(model)
    if not match:
        raise LoadError(f"There is no {'file' if is_gguf(path) else 'folder'} {quote(str(model))}.")
    name = _Name(*match.groups())
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    snapshot = None if name.quantization else _snapshot(name)
    if snapshot and _is_complete(snapshot):
        return snapshot
    try:
        return _gguf_file(name) if name.quantization else _download(name, snapshot, vet)
    except LoadError:
        raise
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if snapshot and _can_run(name, snapshot):
            log.warning("The cached %s is used as it is, and may lack files: %s", model, cause)
            return snapshot
        raise LoadError(
            f"{quote(model)} is not a folder, and can't be fetched from the Hugging Face hub: "
            f"{cause}\nCheck the name and the network. A private or gated model needs HF_TOKEN."
        ) from error


def cached_checkpoints() -> Iterator[tuple[str, Path]]:
    """The name and the path of each model that the cache has whole."""
    from huggingface_hub.constants import HF_HUB_CACHE

    for snapshot in sorted(Path(HF_HUB_CACHE).glob("models--*/snapshots/*")):
        repository = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
        name = _Name(repository, None, None)
        pin = "" if _place_in_cache(name) == snapshot else f"@{snapshot.name}"
        is_adapter = (snapshot / ADAPTER_FILE).exists()  # whose base may need a download
        if not is_adapter and (_is_complete(snapshot) or _can_run(name, snapshot)):
            yield repository + pin, snapshot
        for kind, file in _quantizations(_files_in(snapshot)).items():
            if all((snapshot / part).exists() for part in part_names(file)):
                yield f"{repository}{pin}:{kind}", snapshot / part_names(file)[0]


def cached_parts(model: str) -> tuple[Path, list[Path]]:
    """A repository's folder in the cache, and what in it that name stands for."""
    if not (match := _HUB_NAME.fullmatch(model)):
        raise LoadError(f"{quote(model)} is no name on the hub.")
    name = _Name(*match.groups())
    home = _home(name)
    snapshot = _place_in_cache(name)
    if name.quantization:
        paths = [snapshot / part for part in _gguf_parts(name, _files_in(snapshot))]
    else:
        paths = [snapshot if name.revision else home]
    return home, [path for path in paths if path.exists()]


def _files_in(snapshot: Path) -> list[str]:
    return [str(file.relative_to(snapshot)) for file in snapshot.rglob("*")]


def _snapshot(name: _Name) -> Path | None:
    """Other libraries share this cache, and may have fetched only the parts that they needed."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # a name that the hub doesn't allow
        for file in ("config.json", ADAPTER_FILE):
            config = try_to_load_from_cache(name.repository, file, revision=name.revision)
            if isinstance(config, str):
                return Path(config).parent
    return None


def _inventory(snapshot: Path) -> Path:
    """Lists the files that a load needs, once the hub has said which it has."""
    return snapshot.parents[1] / ".inferry" / snapshot.name


def _is_complete(snapshot: Path) -> bool:
    try:
        files = json.loads(_inventory(snapshot).read_bytes())
        # An inventory that lacks config.json is from before processors were fetched for chats.
        is_current = {"config.json", ADAPTER_FILE} & {*files} or not _may_see(snapshot)
        return bool(is_current) and all((snapshot / file).exists() for file in files)
    except (OSError, ValueError, TypeError, LoadError):
        return False


def _may_see(snapshot: Path) -> bool:
    return FolderCheckpoint(snapshot).config.fields.get("model_type") in VISION_PARTS


def _can_run(name: _Name, snapshot: Path) -> bool:
    from huggingface_hub import try_to_load_from_cache

    if (snapshot / ADAPTER_FILE).exists():
        return any((snapshot / file).exists() for file in ADAPTER_WEIGHT_FILES)
    try:
        has_weights = all(file.exists() for file in weight_files(snapshot))
        output = output_of_class(checkpoint := FolderCheckpoint(snapshot))
    except LoadError:
        return False
    has_tokenizer = any((snapshot / file).exists() for file in _TOKENIZER_FILES)
    if takes_images(config := checkpoint.config):
        has_processor = any((snapshot / file).exists() for file in PROCESSOR_FILES)
        return has_weights and has_processor and (has_tokenizer or not has_text_tower(config))
    # Without its list of modules, an embedding model would run, and give other vectors.
    modules = try_to_load_from_cache(name.repository, "modules.json", revision=snapshot.name)
    if output is Output.STATES and modules is None:
        return False
    return has_weights and has_tokenizer


def _module_files(listed: set[str]) -> list[str]:
    """Those of sentence-transformers' modules, with each one's weights in one format."""
    doubled = {
        file.replace("model.safetensors", "pytorch_model.bin")
        for file in listed
        if file.endswith(".safetensors")
    }
    return sorted(filter(_MODULE_FILE.fullmatch, listed - doubled))


def _fetch(name: _Name, file: str, snapshot: Path | None = None) -> Path:
    """Returns the snapshot that the file is in, which is the one given, if any."""
    from huggingface_hub import hf_hub_download

    def fetch(revision: str | None) -> Path:
        path = Path(hf_hub_download(name.repository, file, revision=revision))
        blob = path.resolve()
        for remains in blob.parent.glob(
            f"{blob.name}*.incomplete"
        ):  # of a download that was killed
            remains.unlink(missing_ok=True)
        return path.parents[file.count("/")]

    if snapshot and (snapshot / file).exists():
        return snapshot
    if not sys.stderr.isatty():  # where the hub's client shows no progress bar
        print(f"Fetching {name.repository}/{file}", file=sys.stderr)
    # A branch comes first, since a mirror may not know commits. But it may have moved meanwhile.
    found = fetch(name.revision)
    return fetch(snapshot.name) if snapshot and found != snapshot else found


def _listing(name: _Name) -> tuple[str | None, set[str]]:
    """The commit, and its files."""
    from huggingface_hub import model_info

    info = model_info(name.repository, revision=name.revision, timeout=_LISTING_SECONDS)
    return info.sha, {file.rfilename for file in info.siblings or ()}


def _download(name: _Name, snapshot: Path | None, vet: Callable[[Path], object]) -> Path:
    """Fetches what the cache lacks. A snapshot that it has begun keeps its revision."""

    def complete(files: list[str]) -> list[str]:
        for file in files:
            _fetch(name, file, folder)
        return files

    commit, listed = _listing(name)
    is_adapter = ADAPTER_FILE in listed and listed.isdisjoint(WEIGHT_FILES)
    has_gguf = any(file.lower().endswith(".gguf") for file in listed)
    if has_gguf and listed.isdisjoint([*WEIGHT_FILES, ADAPTER_FILE]):
        raise LoadError(f"{name.repository} holds GGUF files. {_offer(name, listed)}")
    folder = snapshot or _fetch(name, ADAPTER_FILE if is_adapter else "config.json")
    if commit != folder.name:
        name = name._replace(revision=folder.name)
        _, listed = _listing(name)
    first = "config.json", "modules.json", ADAPTER_FILE, *PROCESSOR_FILES
    needed = complete([file for file in first if file in listed])
    small = [file for file in _SMALL_FILES if file in listed] + _module_files(listed)
    if ADAPTER_FILE in listed:
        needed += complete([file for file in ADAPTER_WEIGHT_FILES if file in listed][:1])
    if is_adapter:
        return _noting(folder, needed + complete(small))
    if "auto_map" in Config.read(folder / "config.json").fields:  # runs only if it is trusted
        needed += complete(sorted(filter(_CODE_FILE.fullmatch, listed)))
    if vet(folder) is ENOUGH:
        return folder
    needed += complete(small)
    needed += complete([file for file in WEIGHT_FILES if file in listed][:1])
    return _noting(folder, needed + complete([shard.name for shard in weight_files(folder)]))


def _noting(folder: Path, needed: list[str]) -> Path:
    with suppress(OSError):  # then the next load asks the hub again
        _inventory(folder).parent.mkdir(exist_ok=True)
        _inventory(folder).write_text(json.dumps(needed))
    return folder


def _gguf_file(name: _Name) -> Path:
    """The first part of the quantization asked for, with all its parts in the cache."""
    snapshot = _place_in_cache(name)
    parts = _gguf_parts(name, _files_in(snapshot))
    if parts and all((snapshot / part).exists() for part in parts):
        return snapshot / parts[0]
    _, listed = _listing(name)
    if not (parts := _gguf_parts(name, listed)):
        raise LoadError(f"{name.repository} has no {name.quantization}. {_offer(name, listed)}")
    snapshot = _fetch(name, parts[0])
    for part in parts[1:]:
        _fetch(name, part, snapshot)
    return snapshot / parts[0]


def _home(name: _Name) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, f"models--{name.repository.replace('/', '--')}")


def _place_in_cache(name: _Name) -> Path:
    """Where the revision's snapshot is, if the cache has one."""
    home = _home(name)
    reference = home / "refs" / (revision := name.revision or "main")
    return home / "snapshots" / (reference.read_text() if reference.is_file() else revision)


def _quantizations(files: Iterable[str]) -> dict[str, str]:
    """The file of each one, by its name in capitals. A vision part is no model by itself."""
    matches = (
        _GGUF_FILE.fullmatch(file) for file in sorted(files, key=lambda x: (len(x), x))[::-1]
    )
    return {match[1].upper(): match[0] for match in matches if match and "mmproj" not in match[0]}


def _gguf_parts(name: _Name, files: Iterable[str]) -> list[str]:
    file = _quantizations(files).get(str(name.quantization).upper())
    return part_names(file) if file else []


def _offer(name: _Name, files: Iterable[str]) -> str:
    if not (names := sorted(_quantizations(files))):
        return "It has no GGUF file that is named for its quantization."
    usual = "Q4_K_M" if "Q4_K_M" in names else names[0]
    return f"Name one of {', '.join(names)}, as in {name.repository}:{usual}."
