"""Experts are saved in several ways. They all become `mlp.experts.0.gate_proj.weight` and so on."""

import re
from collections.abc import Iterator

from inferry.engine.config import Config
from inferry.engine.stored import Stored

MAX_EXPERTS = 4096

_STACKED = re.compile(r"(.*\bexperts)\.(gate_up_proj|down_proj)(?:_(bias|blocks|scales))?")
_MIXTRAL = re.compile(r"block_sparse_moe\.(?:(experts\.\d+\.)(w[123]))?")
_MIXTRAL_LAYERS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj", None: ""}


def separate_experts(tensors: dict[str, Stored], config: Config) -> dict[str, Stored]:
    is_gpt_oss = config.fields.get("model_type") == "gpt_oss"
    separate: dict[str, Stored] = {}
    for name, tensor in tensors.items():
        match = _STACKED.fullmatch(name)
        if match and len(tensor.shape) > 1 and tensor.shape[0] <= MAX_EXPERTS:
            separate |= dict(_unstacked(tensor, *match.groups("weight"), is_gpt_oss=is_gpt_oss))
        else:
            name = _MIXTRAL.sub(lambda x: f"mlp.{x[1] or ''}{_MIXTRAL_LAYERS[x[2]]}", name)
            separate[name] = tensor
    return separate


def _unstacked(stack: Stored, *names: str, is_gpt_oss: bool) -> Iterator[tuple[str, Stored]]:
    """gpt-oss has a row for each input, unless it is quantized, and its gates alternate."""
    module, layer, part = names
    for number, tensor in enumerate(stack.unstacked()):
        own = tensor.transposed() if is_gpt_oss and part == "weight" else tensor
        count = own.shape[0]
        if layer == "down_proj":
            yield f"{module}.{number}.down_proj.{part}", own
            continue
        halves = range(count // 2), range(count // 2, count)
        gate, up = (range(0, count, 2), range(1, count, 2)) if is_gpt_oss else halves
        yield f"{module}.{number}.gate_proj.{part}", own.take(gate)
        yield f"{module}.{number}.up_proj.{part}", own.take(up)
