"""A LoRA adapter as PEFT saves it, and a checkpoint with one merged into its weights."""

import re
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from inferry.core.errors import LoadError, quote
from inferry.engine.checkpoint import FolderCheckpoint
from inferry.engine.config import Config, read_json
from inferry.engine.executors.base import Floats
from inferry.engine.floats import widen
from inferry.engine.stored import Stored
from inferry.engine.tensor_files import read_tensors
from inferry.engine.weights import plain_name

ADAPTER_FILE = "adapter_config.json"
ADAPTER_WEIGHT_FILES = "adapter_model.safetensors", "adapter_model.bin"

_MOST_RANK = 1024
_LORA = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
# Other ways to start training change the base's weights too, which the adapter doesn't hold.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"
_HEADS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
_HEAD_LAYERS = "score", "classifier", "classifier.out_proj"
_EMBEDDINGS = {"embed_tokens.weight", "wte.weight"}
_VIT_LAYERS = {
    "attention.q_proj": "attention.attention.query",
    "attention.k_proj": "attention.attention.key",
    "attention.v_proj": "attention.attention.value",
    "attention.o_proj": "attention.output.dense",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


class LoraLayer(NamedTuple):
    """A layer's weight, as [outputs, inputs], becomes `weight + up @ down`."""

    down: Stored
    up: Stored  # already scaled
    magnitudes: Stored | None  # DoRA then gives each output's weights this length
    is_embedding: bool


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = config = Config.read(folder / ADAPTER_FILE)
        config.expect(peft_type="LORA", lora_bias=False, use_qalora=False)
        for name in ("layer_replication", "target_parameters", "alora_invocation_tokens"):
            if config.fields.get(name):
                raise self._refusal(f"{name} = {quote(config.fields[name])}")
        if (start := config.fields.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            raise self._refusal(f"init_lora_weights = {quote(start)}")

    @property
    def base(self) -> str:
        """A folder, or a name on the hub."""
        name, revision = (
            self.config.fields.get(x) for x in ("base_model_name_or_path", "revision")
        )
        if not name:
            raise LoadError(f"{self.config.name} names no base in base_model_name_or_path.")
        return f"{name}@{revision}" if revision else str(name)

    @cached_property
    def replaced(self) -> dict[str, Stored]:
        """The tensors that were trained whole, such as a classifier's head."""
        whole = {name: x for name, x in self._tensors.items() if not _LORA.fullmatch(name)}
        if unknown := [name for name in whole if re.search("lora_|token_adapter|_delta", name)]:
            raise self._refusal(f"the tensor {quote(unknown[0])}")
        return {plain_name(name.replace(".base_layer", "")): x for name, x in whole.items()}

    @cached_property
    def layers(self) -> dict[str, LoraLayer]:
        """By the names of their weights."""
        modules: dict[str, dict[str, Stored]] = {}
        for name, tensor in self._tensors.items():
            if match := _LORA.fullmatch(name):
                modules.setdefault(match[1], {})[match[2]] = tensor
        return {plain_name(f"{x}.weight"): self._layer(x, parts) for x, parts in modules.items()}

    def check_fit(self, name: str, shape: tuple[int, ...] | None) -> None:
        """`shape` is that of the base's weight, as [outputs, inputs], if it has one."""
        layer = self.layers[name]
        if shape != (own := (layer.up.shape[0], layer.down.shape[1])):
            found = f"{list(shape)} in this one" if shape else "this one has none"
            raise LoadError(
                f"The adapter {self.folder} is for another model: its {name} is {list(own)}, and "
                f"{found}."
            )

    @cached_property
    def _tensors(self) -> dict[str, Stored]:
        files = (self.folder / name for name in ADAPTER_WEIGHT_FILES)
        if not (file := next(filter(Path.exists, files), None)):
            raise LoadError(f"{self.folder} lacks {ADAPTER_WEIGHT_FILES[0]}.")
        tensors = read_tensors(file)
        if not tensors or not all(each.is_float for each in tensors.values()):
            raise LoadError(f"{file} must hold tensors of floats.")
        return {name.removeprefix("base_model.model."): x for name, x in tensors.items()}

    def _layer(self, module: str, parts: dict[str, Stored]) -> LoraLayer:
        prefix = "embedding_" if "embedding_A" in parts else ""
        down, up = parts.get(f"{prefix}A"), parts.get(f"{prefix}B")
        if not (down and up and len(down.shape) == len(up.shape) == 2):
            raise self._refusal(f"{quote(module)}, which has no pair of matrices")
        if not 1 <= (rank := down.shape[0]) <= _MOST_RANK or up.shape[1] != rank:
            raise LoadError(f"In {self.folder}, {module} needs one rank, from 1 to {_MOST_RANK}.")
        scale = self._alpha(module) / (rank**0.5 if self.config.fields.get("use_rslora") else rank)
        scaled = up.derived(lambda values: values * np.float32(scale))
        return LoraLayer(down, scaled, parts.get("magnitude_vector"), bool(prefix))

    def _alpha(self, module: str) -> float:
        patterns = Config(self.config.get("alpha_pattern", dict, {}), self.config.name)
        try:
            key = next((x for x in patterns.fields if re.fullmatch(rf"(.*\.)?({x})", module)), None)
        except (re.error, OverflowError, RecursionError) as error:
            raise LoadError(f"{self.config.name} has a bad alpha_pattern: {error}.") from None
        return patterns.get(key, float) if key else self.config.get("lora_alpha", float, 8.0)

    def _refusal(self, feature: str) -> LoadError:
        return LoadError(
            f"Inferry can't apply {feature}, of the adapter {self.folder}. Merge the adapter into "
            "its base with PEFT's merge_and_unload, and save that."
        )


class MergedCheckpoint(FolderCheckpoint):
    """Each weight is merged as it is read. Where both folders have a file, the adapter's counts."""

    def __init__(self, base: Path, adapter: Adapter) -> None:
        super().__init__(base)
        self.adapter, self.origin, self.folders = adapter, None, [adapter.folder, base]

    @cached_property
    def config(self) -> Config:
        """Training may have put a head on the base, or given it more tokens."""
        fields, adapter = dict(super().config.fields), self.adapter
        heads = (adapter.replaced.get(f"{name}.weight") for name in _HEAD_LAYERS)
        if head := next(filter(None, heads), None):
            own = read_json(adapter.folder / "config.json", optional=True)
            names = (each.get("id2label") or () for each in (own, fields))
            fields["num_labels"] = count = head.shape[0]
            fields["id2label"] = next((each for each in names if len(each) == count), None)
            if ending := _HEADS.get(adapter.config.get("task_type", str, "")):
                fields["architectures"] = [ending]
            elif fields.get("model_type") in ("vit", "dinov2"):
                fields["architectures"] = ["ForImageClassification"]
        for name in adapter.replaced.keys() & _EMBEDDINGS:
            fields["vocab_size"] = adapter.replaced[name].shape[0]
        return Config(fields)

    def tensors(self) -> dict[str, Stored]:
        adapter, family = self.adapter, self.config.fields.get("model_type")
        base = {plain_name(name): x for name, x in super().tensors().items()}
        tensors = self._untied_head(base) | base | adapter.replaced
        for name, layer in adapter.layers.items():
            own = _as_vit_is_saved(name) if family == "vit" else name
            saved = tensors.get(own)
            # GPT-2 saves its layers as [inputs, outputs], as any model does its embeddings.
            is_transposed = layer.is_embedding or (family == "gpt2" and name.startswith("h."))
            weight = saved.transposed() if saved and is_transposed else saved
            adapter.check_fit(name, weight.shape if weight else None)
            assert weight
            merged = weight.derived(partial(_merged, layer))
            tensors[own] = merged.transposed() if is_transposed else merged
        return tensors

    def _untied_head(self, base: dict[str, Stored]) -> dict[str, Stored]:
        """What PEFT trains of a tied embedding, or of its head, leaves the other as it was."""
        adapter = self.adapter
        if adapter.config.fields.get("ensure_weight_tying"):
            return {}
        copied = map(str, adapter.config.get("modules_to_save", list, []))
        for name in base.keys() & _EMBEDDINGS:
            if any(f"{module}.weight".endswith(name) for module in copied):
                return {"lm_head.weight": base[name]}
            if adapter.layers.keys() & {name, "lm_head.weight"}:
                return {"lm_head.weight": adapter.replaced.get(name) or base[name]}
        return {}


def _as_vit_is_saved(name: str) -> str:
    """From the name that a layer has in transformers 5, once it is loaded."""
    for loaded, saved in _VIT_LAYERS.items():
        name = re.sub(rf"^layers\.(\d+)\.{loaded}\.", rf"encoder.layer.\1.{saved}.", name)
    return name


def _merged(layer: LoraLayer, weight: Floats) -> Floats:
    merged: Floats = weight + widen(layer.up.read()) @ widen(layer.down.read())
    if layer.magnitudes:
        merged *= (widen(layer.magnitudes.read()) / np.linalg.norm(merged, axis=1))[:, None]
    return merged
