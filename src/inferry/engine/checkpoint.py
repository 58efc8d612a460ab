"""A model's config, tokenizer and tensors, whichever way they were saved."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from inferry.engine.config import Config, read_json, read_json_list
from inferry.engine.expert_tensors import separate_experts
from inferry.engine.quantized_tensors import join_quantized
from inferry.engine.stored import Stored
from inferry.engine.tensor_files import read_tensors, weight_files


class Checkpoint(ABC):
    """Everything goes by the name that transformers gives it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.origin: Path | None = path  # unless some of its weights come from elsewhere
        self.folders = [path]  # in which to look for a file, in order

    def file(self, name: str) -> Path:
        paths = [folder / name for folder in self.folders]
        return next(filter(Path.exists, paths), paths[-1])

    @property
    @abstractmethod
    def config(self) -> Config: ...

    @abstractmethod
    def tensors(self) -> dict[str, Stored]: ...

    @abstractmethod
    def settings(self, name: str) -> dict[str, Any]:
        """What a file such as `generation_config.json` holds. Empty if there is none."""

    @abstractmethod
    def tokenizer(self) -> tokenizers.Tokenizer | None:
        """The tokenizer, if the checkpoint describes one whole."""

    def modules(self) -> list[tuple[str, Path]]:
        """The class and the folder of each module that sentence-transformers has saved."""
        file = self.file("modules.json")
        modules = []
        for entry in read_json_list(file) if file.exists() else ():
            module = Config(entry, str(file))
            path = module.get("path", str, "")
            if Path(path).name != path or path == "..":
                module.refuse("path", "A module's folder must lie in the model's.")
            library, _, kind = module.get("type", str).rpartition(".")
            is_standard = library.startswith("sentence_transformers.")
            modules.append((kind if is_standard else module.get("type", str), file.parent / path))
        return modules


class FolderCheckpoint(Checkpoint):
    """What transformers' `save_pretrained` writes."""

    @cached_property
    def config(self) -> Config:
        return Config(read_json(self.path / "config.json"))

    def tensors(self) -> dict[str, Stored]:
        files = weight_files(self.path)
        tensors = {name: each for file in files for name, each in read_tensors(file).items()}
        return join_quantized(separate_experts(tensors, self.config), self.config)

    def settings(self, name: str) -> dict[str, Any]:
        return read_json(self.file(name), optional=True)

    def tokenizer(self) -> tokenizers.Tokenizer | None:
        file = self.file("tokenizer.json")
        return tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig")) if file.exists() else None
