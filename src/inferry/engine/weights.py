"""A checkpoint's tensors, found by name and checked against the shapes that its config implies."""

import re
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.core.errors import LoadError, quote
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.floats import widen
from inferry.engine.stored import Stored

# Constants that older versions of transformers saved beside the weights.
_CONSTANTS = (
    ".attn.bias",
    ".attn.masked_bias",
    ".attn.embed_positions",
    ".attention.bias",
    ".attention.masked_bias",
    "rotary_emb.inv_freq",
    "embeddings.position_ids",
    "coder.version",
)
# A checkpoint saved without its head lacks these.
_BODY = re.compile(
    r"^(model\.(text_model\.)?)?(language_model\.(model\.)?)?(transformer\.)?"
    r"((bert|roberta|distilbert|ernie|mpnet|gpt_neox|albert|deberta|nomic_bert|gte|new|vit|dinov2)\.(transformer\.)?)?"
)


class Update(NamedTuple):
    """What one adapter adds to a layer's outputs: `up @ down @ x`."""

    adapter: int  # counted from 1
    down: Stored
    up: Stored


@dataclass(frozen=True)
class Affine:
    """The parameters of a linear layer ([outputs, inputs]) or of a norm."""

    weight: Stored
    bias: Stored | None = None
    updates: tuple[Update, ...] = ()

    def take(self, outputs: Sequence[int] | NDArray[np.intp]) -> "Affine":
        updates = tuple(each._replace(up=each.up.take(outputs)) for each in self.updates)
        return Affine(self.weight.take(outputs), self.bias and self.bias.take(outputs), updates)

    def split(self, *widths: int) -> list["Affine"]:
        """The layers that were saved as one, each with so many outputs."""
        return [self.take(range(*ends)) for ends in pairwise(accumulate(widths, initial=0))]

    def split_heads(self, head_width: int, count: int) -> list["Affine"]:
        """The same where they were saved head by head: one of each layer, then the next of each."""
        heads = np.arange(self.weight.shape[0]).reshape(-1, count, head_width)
        return [self.take(heads[:, i].ravel()) for i in range(count)]

    @classmethod
    def constant(cls, width: int, gain: float = 1) -> "Affine":
        """For a norm that has no parameters."""
        return cls(Stored.of(np.full(width, gain, np.float32)))


def plain_name(name: str) -> str:
    name = _BODY.sub("", name).replace("embed_out.", "lm_head.")  # as GPT-NeoX calls it
    name = name.replace("vision_tower.vision_model.", "vision_tower.")  # as Gemma 3 is published
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("Norm.beta", "Norm.bias")


class Weights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors = {plain_name(name): each for name, each in self._read(checkpoint).items()}
        self._config = "config.json" if checkpoint.path.is_dir() else "header"
        self._unused = {name for name in self._tensors if not name.endswith(_CONSTANTS)}
        self._prefix = ""
        self.updates: dict[str, tuple[Update, ...]] = {}  # for `affine` to attach, by weight

    def _read(self, checkpoint: Checkpoint) -> dict[str, Stored]:
        return checkpoint.tensors()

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
            raise LoadError(f"The checkpoint lacks {name}, which its {self._config} calls for.")
        if tensor.shape != shape:
            raise LoadError(
                f"{name} has the shape {list(tensor.shape)}, "
                f"but {self._config} implies {list(shape)}."
            )
        if not tensor.is_float:
            raise LoadError(
                f"{name} is stored as {tensor.dtype}. Inferry reads float32, float16 and bfloat16, "
                "and the quantized layers that a quantization_config describes."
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
        updates = self.updates.get(f"{self._prefix}{name}.weight", ())
        return Affine(weight, self.tensor(f"{name}.bias", shape[0]) if bias else None, updates)

    def offset_gain(self, name: str, width: int) -> Affine:
        """Of a norm that multiplies by one plus its weight."""
        return Affine(self.tensor(f"{name}.weight", width).derived(lambda offsets: 1 + offsets))

    def convolution(self, name: str, channels: int, taps: int, *, bias: bool = False) -> Affine:
        """One that keeps its channels apart."""
        saved = self.affine(name, channels, 1, taps, bias=bias)
        return Affine(saved.weight.derived(lambda x: x[:, 0], channels, taps), saved.bias)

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
            self.updates.get("lm_head.weight", ()),
        )

    def check_all_used(self) -> None:
        """A tensor left over means a feature left out, and so wrong answers."""
        if unused := [name for name in self._unused if not self._is_empty_bias(name)]:
            raise LoadError(
                f"The checkpoint has {len(unused)} tensor(s) with no place in the "
                f"architecture that its {self._config} describes, such as {quote(min(unused))}."
            )

    def _is_empty_bias(self, name: str) -> bool:
        """GPTQ's tools give a bias of zeros to each layer that had none."""
        tensor = self._tensors[name]
        return name.endswith(".bias") and tensor.is_float and not widen(tensor.read()).any()
