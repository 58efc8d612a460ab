"""A checkpoint's tensors, found by name and checked against the shapes that its config implies."""

import re
from copy import copy
from dataclasses import dataclass
from pathlib import Path

from inferry.core.errors import LoadError, quote
from inferry.engine.config import read_json
from inferry.engine.tensor_files import Stored, read_tensors

# In order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Constants that older versions of transformers saved beside the weights.
_CONSTANTS = (
    ".attn.bias",
    ".attn.masked_bias",
    ".attn.embed_positions",
    "rotary_emb.inv_freq",
    "embeddings.position_ids",
    "coder.version",
)
# A checkpoint saved without its head lacks these.
_BODY = re.compile(
    r"^(model\.)?(transformer\.)?((bert|roberta|distilbert|ernie)\.(transformer\.)?)?"
)


def weight_files(folder: Path) -> list[Path]:
    file = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if file is None:
        raise LoadError(f"{folder} has no weights: none of {', '.join(WEIGHT_FILES)}.")
    if file.suffix != ".json":
        return [file]
    shards = read_json(file).get("weight_map")
    if not isinstance(shards, dict):
        raise LoadError(f"{file} has no weight_map.")
    for shard in shards.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise LoadError(f"{file} names the shard {quote(shard)}, which isn't beside it.")
    return [folder / shard for shard in sorted(set(shards.values()))]


@dataclass(frozen=True)
class Affine:
    """The parameters of a linear layer ([outputs, inputs]) or of a norm."""

    weight: Stored
    bias: Stored | None = None


def _plain_name(name: str) -> str:
    name = _BODY.sub("", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("Norm.beta", "Norm.bias")


class Weights:
    def __init__(self, folder: Path) -> None:
        self._tensors = {
            _plain_name(name): tensor
            for file in weight_files(folder)
            for name, tensor in read_tensors(file).items()
        }
        self._unused = {name for name in self._tensors if not name.endswith(_CONSTANTS)}
        self._prefix = ""

    def under(self, name: str) -> "Weights":
        """The same weights, with names that start inside one module."""
        module = copy(self)
        module._prefix += f"{name}."
        return module

    def has(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def ignore(self, *beginnings: str) -> None:
        """Excuses tensors from being used: those of a head that this task doesn't need."""
        names = tuple(self._prefix + beginning for beginning in beginnings)
        self._unused -= {name for name in self._unused if name.startswith(names)}

    def tensor(self, name: str, *shape: int) -> Stored:
        name = self._prefix + name
        tensor = self._tensors.get(name)
        if tensor is None:
            raise LoadError(f"The checkpoint lacks {name}, which its config.json calls for.")
        if tensor.shape != shape:
            raise LoadError(
                f"{name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}."
            )
        if not tensor.is_float:
            raise LoadError(
                f"{name} is stored as {tensor.dtype}. Inferry reads float32, float16 and bfloat16, "
                "and quantizes them itself."
            )
        self._unused.discard(name)
        return tensor

    def affine(
        self, name: str, *shape: int, bias: bool = False, transposed: bool = False
    ) -> Affine:
        if transposed:
            weight = self.tensor(f"{name}.weight", *shape[::-1]).transposed()
        else:
            weight = self.tensor(f"{name}.weight", *shape)
        return Affine(weight, self.tensor(f"{name}.bias", shape[0]) if bias else None)

    def embedding(self, name: str, *shape: int, tied: bool) -> Stored:
        """A tied embedding may have been saved under the output layer's name alone."""
        if tied and f"{name}.weight" not in self._tensors and "lm_head.weight" in self._tensors:
            name = "lm_head"
        return self.tensor(f"{name}.weight", *shape)

    def shared_embeddings(self, *shape: int) -> tuple[Stored, Stored]:
        """An encoder's and its decoder's. Where they are one, any of its names may be saved."""
        names = ("encoder.embed_tokens", "decoder.embed_tokens", "shared", "lm_head")
        saved = {
            name: self.affine(name, *shape).weight for name in names if self.has(f"{name}.weight")
        }
        common = saved.get("shared") or next(iter(saved.values()), None)
        common = common or self.tensor("shared.weight", *shape)
        return saved.get(names[0], common), saved.get(names[1], common)

    def head(self, embedding: Stored, *, tied: bool, bias: bool = False) -> Affine:
        """The output layer. A tied one is the embedding, unless the checkpoint has its own."""
        own = not tied or "lm_head.weight" in self._tensors
        return Affine(
            self.tensor("lm_head.weight", *embedding.shape) if own else embedding,
            self.tensor("lm_head.bias", embedding.shape[0]) if bias else None,
        )

    def check_all_used(self) -> None:
        """A tensor left over means a feature left out, and so wrong answers."""
        if self._unused:
            raise LoadError(
                f"The checkpoint has {len(self._unused)} tensor(s) with no place in the "
                f"architecture that its config.json describes, such as {quote(min(self._unused))}."
            )
