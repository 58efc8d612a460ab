"""A GGUF file, under the names that transformers gives to settings and tensors."""

from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from inferry.engine.checkpoint import Checkpoint
from inferry.engine.config import Config
from inferry.engine.gguf import vocabulary
from inferry.engine.gguf.container import read_model
from inferry.engine.gguf.families import FAMILIES
from inferry.engine.operations import Pooling
from inferry.engine.stored import Stored

_POOLINGS: dict[int, Pooling | None] = {0: None, 1: "mean", 2: "first", 3: "last"}
_GENERATION = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "suppress_tokens": "tokenizer.ggml.suppress_tokens",
}


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        header = read_model(path)
        self._settings = settings = Config(header.settings, str(path))
        settings.expect(**{"general.type": "model"})  # not an adapter, nor a vision part
        settings.expect(**{"prism.hadamard.version": None})  # whose weights take rotated inputs
        family = settings.choice("general.architecture", FAMILIES)
        prefix = settings.get("general.architecture", str) + "."
        own = {
            k.removeprefix(prefix): v for k, v in settings.fields.items() if k.startswith(prefix)
        }
        self._family = family(header.tensors, Config(own, str(path)))

    @cached_property
    def config(self) -> Config:
        return self._family.config()

    @property
    def pooling(self) -> Pooling | None:
        """A decoder that has one is an embedding model."""
        settings = self._family.settings
        if (number := settings.get("pooling_type", int, 0)) not in _POOLINGS:
            settings.refuse("pooling_type", "It implements mean, CLS and last, but not rank.")
        return _POOLINGS[number]

    def dense_weights(self) -> list[Stored]:
        """Of the linear layers that follow the pooling."""
        return list(self._family.dense_weights())

    def tensors(self) -> dict[str, Stored]:
        return self._family.tensors()

    def settings(self, name: str) -> dict[str, Any]:
        if name == "tokenizer_config.json":
            return vocabulary.tokenizer_settings(self._settings)
        if name == "generation_config.json":
            suggested = {
                field: self._settings.fields.get(key) for field, key in _GENERATION.items()
            }
            return suggested | {"eos_token_id": vocabulary.end_tokens(self._settings)}
        return {}

    def tokenizer(self) -> tokenizers.Tokenizer | None:
        return vocabulary.assemble(self._settings)
