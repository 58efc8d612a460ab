"""The architectures, a file each, found by a checkpoint's `model_type`."""

from collections.abc import Callable

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models import gpt2, gptj, llama
from inferry.engine.weights import Weights

Architecture = Callable[[Config, Weights], Graph]

_ARCHITECTURES: dict[str, Architecture] = {
    "gpt2": gpt2.record,
    "gptj": gptj.record,
    "llama": llama.record,
    "mistral": llama.record,
    "qwen2": llama.record,
    "qwen3": llama.record,
}


def architecture_of(config: Config) -> Architecture:
    architecture = config.choice("model_type", _ARCHITECTURES)
    if config.fields.get("quantization_config"):
        config.refuse("quantization_config", "Load the unquantized model with precision int8.")
    classes = config.get("architectures", list, [])
    if classes and not any(str(name).endswith(("ForCausalLM", "Model")) for name in classes):
        config.refuse("architectures", "It runs causal language models.")
    return architecture
