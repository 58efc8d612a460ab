"""The paths that users give, and what is at them."""

import os
from contextlib import suppress
from pathlib import Path

CHECKPOINT_CONFIGS = "config.json", "adapter_config.json"  # transformers', and PEFT's


def user_path(given: str | os.PathLike[str]) -> Path:
    """As in a shell, `~` is a home folder, and a `~name` that is no user's is an ordinary name."""
    return Path(os.path.expanduser(given))  # noqa: PTH111 - Path's would raise for such a name


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "inferry")
    return user_path(os.environ.get("INFERRY_CACHE") or usual)


def is_checkpoint_folder(folder: Path) -> bool:
    return any((folder / name).exists() for name in CHECKPOINT_CONFIGS)


def is_gguf(path: Path) -> bool:
    """By its name or by its first bytes, since Ollama names its files by their hashes."""
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    return False
