"""What every family has: its sizes, and the steps from a file's tensors to transformers'."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, NoReturn

from inferry.core.errors import LoadError, quote
from inferry.engine.config import Config
from inferry.engine.expert_tensors import MAX_EXPERTS
from inferry.engine.floats import widen
from inferry.engine.gguf.container import GgufTensor
from inferry.engine.gguf.tensors import stored, unstacked
from inferry.engine.stored import Stored

Fields = dict[str, Any]
Names = dict[str, str]

_MAX_LAYERS = 1024
_MAX_EXPERT_TENSORS = 1 << 18
_TENSOR_NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?(.*?)(\.weight|\.bias|)", re.DOTALL)
_ROTARY_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_ROTARY_KINDS = {"none": "default", "linear": "linear", "yarn": "yarn", "longrope": "longrope"}
_ROTARY_SCALING = {
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
# These would change an answer, unless they have the value given here.
_UNIMPLEMENTED = {
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "decision.block_count": 0,
    "expert_gating_func": 1,  # softmax
    "expert_weights_scale": 1,
    "rope.scaling.alpha": 0,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}


class FileTensor(NamedTuple):
    """A tensor of the file, or a part of one. `blk.3.attn_q.bias` has the module `attn_q`."""

    name: str  # of the whole tensor
    layer: int | None
    module: str
    suffix: str
    expert: int | None
    tensor: Stored


class Family(ABC):
    """A file's model. A subclass says what llama.cpp's converter does to one architecture."""

    model_type: ClassVar[str]
    # For each module, or each single tensor, what transformers calls it. {} is an expert's number.
    names: ClassVar[Names]
    layer_name: ClassVar[str] = "layers"
    is_causal: ClassVar[bool] = True
    dense_layers: ClassVar[tuple[str, ...]] = ()  # the tensors that may follow the pooling

    def __init__(self, tensors: Mapping[str, GgufTensor], settings: Config) -> None:
        """`settings` are the architecture's own, without its name before each."""
        self._tensors, self.settings = tensors, settings

    @abstractmethod
    def fields(self) -> Fields:
        """Those of `config.json` that aren't common to all families."""

    def parts(self, entry: FileTensor) -> Mapping[str, int]:
        """The modules that the converter joined into this one, with the rows of each, if any."""
        if entry.module == "ffn_gate_up_exps":
            return dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], entry.tensor.shape[0] // 2)
        if entry.module == "attn_qkv" and "attn_qkv" not in self.names:
            return self.projection_widths(entry.layer or 0)
        return {}

    def restore(self, entry: FileTensor) -> Stored:
        """Undoes what the converter did to a tensor's values or to their order."""
        return entry.tensor

    def config(self) -> Config:
        settings = self.settings
        settings.expect(**_UNIMPLEMENTED, **{"attention.causal": self.is_causal})
        if "ffn_down_exps" not in self.names:
            settings.expect(expert_count=0)
        fields = {
            "model_type": self.model_type,
            "vocab_size": self.rows("token_embd.weight"),
            "tie_word_embeddings": not self.has("output.weight"),
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "max_position_embeddings": settings.size("context_length"),
        }
        return Config(fields | self.fields(), settings.name)

    def tensors(self) -> dict[str, Stored]:
        found: dict[str, Stored] = {}
        for whole in self._entries():
            for entry in self._split(whole):
                if (name := self._name(entry)) in found:
                    self.damaged(f"{quote(entry.name)} repeats another tensor")
                found[name] = self.restore(entry)
        return found

    def dense_weights(self) -> Iterator[Stored]:
        width = self.hidden
        for name in filter(self.has, self.dense_layers):
            tensor = self._tensors[name]
            if tensor.shape[1:] != (width,):
                self._misfit(name)
            yield stored(tensor)
            width = tensor.shape[0]

    def _entries(self) -> Iterator[FileTensor]:
        """One for each tensor, or for each expert in it."""
        stacked = sum(x.shape[0] for name, x in self._tensors.items() if "_exps" in name)
        if stacked > _MAX_EXPERT_TENSORS:
            self.damaged(f"its experts have {stacked} tensors, over {_MAX_EXPERT_TENSORS}")
        for name, tensor in self._tensors.items():
            match = _TENSOR_NAME.fullmatch(name)
            assert match
            layer, module, suffix = int(match[1]) if match[1] else None, match[2], match[3]
            if layer is not None and layer >= self.layers:
                if layer >= self.settings.size("block_count"):
                    self._refuse_tensor(name)
            elif module.endswith("_exps"):
                if len(tensor.shape) == 1 or tensor.shape[0] > MAX_EXPERTS:
                    self._misfit(name)
                for expert, own in enumerate(unstacked(tensor)):
                    yield FileTensor(name, layer, module, suffix, expert, self._stored(name, own))
            elif name not in (*_ROTARY_TENSORS, *self.dense_layers):
                yield FileTensor(name, layer, module, suffix, None, self._stored(name, tensor))

    def _stored(self, name: str, tensor: GgufTensor) -> Stored:
        if tensor.type.coding and len(tensor.shape) != 2:
            self.damaged(f"{quote(name)} is no matrix, so it can't be {tensor.type.name}")
        return stored(tensor)

    def _split(self, entry: FileTensor) -> list[FileTensor]:
        if not (parts := self.parts(entry)):
            return [entry]
        self.check_size(entry, sum(parts.values()))
        firsts = accumulate(parts.values(), initial=0)
        return [
            entry._replace(module=module, tensor=entry.tensor.rows(first, count))
            for (module, count), first in zip(parts.items(), firsts, strict=False)
        ]

    def _name(self, entry: FileTensor) -> str:
        name = self.names.get(entry.module + entry.suffix)
        if not name and entry.module not in self.names:
            self._refuse_tensor(entry.name)
        name = (name or self.names[entry.module] + entry.suffix).format(entry.expert)
        return name if entry.layer is None else f"{self.layer_name}.{entry.layer}.{name}"

    @cached_property
    def layers(self) -> int:
        """Without those at the end that only guess tokens ahead."""
        blocks = self.settings.size("block_count")
        if blocks > len(self._tensors):
            self.damaged(f"it lacks the tensors for {blocks} layers")
        if blocks > _MAX_LAYERS:
            self.settings.refuse("block_count", f"The most is {_MAX_LAYERS}.")
        return blocks - self.settings.token("nextn_predict_layers", blocks, 0)

    @cached_property
    def hidden(self) -> int:
        return self.settings.size("embedding_length")

    @cached_property
    def heads(self) -> int:
        return self.size("attention.head_count")

    @property
    def key_heads(self) -> int:
        return self.size("attention.head_count_kv", self.heads)

    @cached_property
    def head_width(self) -> int:
        width = self.settings.size("attention.key_length", self.hidden // self.heads)
        self.settings.expect(**{"attention.value_length": width})
        return width

    @property
    def window(self) -> int | None:
        return self.settings.get("attention.sliding_window", int, 0) or None

    def projection_widths(self, layer: int) -> dict[str, int]:
        keys = self.key_heads * self.head_width
        return {"attn_q": self.heads * self.head_width, "attn_k": keys, "attn_v": keys}

    def size(self, key: str, default: int | None = None) -> int:
        """One that may be listed for each layer, and must be the same in all."""
        first, *others = self.by_layer(key, default)
        if any(other != first for other in others):
            self.settings.refuse(key, "Every layer must have the same.")
        return Config({key: first}, self.settings.name).size(key)

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """A number or a flag for each layer. A file may give one for all."""
        listed = self.settings.fields.get(key)
        if not isinstance(listed, list):
            return [self.settings.get(key, int, default)] * self.layers
        if len(listed) < self.layers or not isinstance(listed[0], int):
            self.damaged(f"{key} doesn't fit its {self.layers} layers")
        return listed[: self.layers]

    def layer_types(self, period: int, full: int = -1) -> list[str]:
        """Unless the file lists them, layer number `full` of each period doesn't slide."""
        key = "attention.sliding_window_pattern"
        if not self.window:
            slides = [0] * self.layers
        elif isinstance(self.settings.fields.get(key), list):
            slides = self.by_layer(key)
        else:
            period = self.settings.size(key, period)
            slides = [(i - full) % period for i in range(self.layers)]
        return ["sliding_attention" if each else "full_attention" for each in slides]

    def rotary(self, *, may_be_partial: bool = False) -> Fields:
        """As `rope_parameters`."""
        settings, width = self.settings, self.head_width
        rotary = self.renamed({"factor": "rope.scale_linear"}) | self.renamed(_ROTARY_SCALING)
        usual = "linear" if rotary.get("factor") else "none"
        rotary["rope_type"] = settings.choice("rope.scaling.type", _ROTARY_KINDS, usual)
        rotary["rope_theta"] = settings.positive("rope.freq_base", 1e4)
        if may_be_partial:
            width = settings.size("rope.dimension_count", width)
            # Rounded up, since its product with the width is rounded down.
            rotary["partial_rotary_factor"] = math.nextafter(width / self.head_width, math.inf)
        settings.expect(**{"rope.dimension_count": width})
        rotary["divisors"] = self._divisors("rope_freqs.weight", width)
        if short := self._divisors("rope_factors_short.weight", width):
            scale = settings.positive("rope.scaling.attn_factor", 1.0)
            rotary |= {"rope_type": "longrope", "short_factor": short, "attention_factor": scale}
        elif self.has("rope_factors_long.weight"):
            self.damaged("it lacks rope_factors_short.weight")
        else:
            settings.expect(**{"rope.scaling.attn_factor": 1})
        return rotary

    def rotary_by_layer_type(self) -> Fields:
        sliding = {"rope_theta": self.settings.positive("rope.freq_base_swa", 1e4)}
        return {"full_attention": self.rotary(), "sliding_attention": sliding}

    def _divisors(self, name: str, width: int) -> list[float]:
        if not (tensor := self._tensors.get(name)):
            return []
        if tensor.shape != (width // 2,):
            self._misfit(name)
        divisors: list[float] = widen(self._stored(name, tensor).read()).tolist()
        if not all(divisor > 0 for divisor in divisors):
            self.damaged(f"{name} has a value that isn't positive")
        return divisors

    def renamed(self, keys: Names) -> Fields:
        """Those of the settings that the file has."""
        fields = self.settings.fields
        return {name: fields[key] for name, key in keys.items() if key in fields}

    def has(self, name: str) -> bool:
        return name in self._tensors

    def has_in_layers(self, name: str) -> bool:
        return any(self.has(f"blk.{i}.{name}") for i in range(self.layers))

    def rows(self, name: str) -> int:
        if not (tensor := self._tensors.get(name)):
            raise LoadError(f"{self.settings.name} lacks {name}, so it is no whole model.")
        return math.prod(tensor.shape[:-1])

    def check_size(self, entry: FileTensor, size: int, axis: int = 0) -> None:
        """Comes before any work that the header's sizes could make large."""
        if entry.tensor.shape[axis : axis + 1] != (size,):
            self._misfit(entry.name)

    def _misfit(self, name: str) -> NoReturn:
        shape = list(self._tensors[name].shape)
        self.damaged(f"{quote(name)} has the shape {shape}, which doesn't fit its header")

    def _refuse_tensor(self, name: str) -> NoReturn:
        raise LoadError(
            f"{self.settings.name} has a tensor with no place in the architecture that its header "
            f"describes: {quote(name)}."
        )

    def damaged(self, how: str) -> NoReturn:
        raise LoadError(f"{self.settings.name} is damaged: {how}.")
