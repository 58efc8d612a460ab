"""The architectures, a file each, found by a checkpoint's `model_type`."""

from collections.abc import Callable

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models import bart, bert, gpt2, gptj, granite, llama, t5
from inferry.engine.models.outputs import WAYS_ROUND, Output, output_of
from inferry.engine.quantized_tensors import check_quantization
from inferry.engine.weights import Weights

Architecture = Callable[[Config, Weights], Graph]

# Each has what it outputs, by the ending of the checkpoint's class. The first is the default.
_CAUSAL = {"ForCausalLM": Output.TOKENS, "Model": Output.TOKENS}
_ARCHITECTURES: dict[str, tuple[Architecture, dict[str, Output]]] = {
    "bart": (bart.record, bart.OUTPUTS),
    "bert": (bert.record, bert.OUTPUTS),
    "distilbert": (bert.record, bert.OUTPUTS),
    "ernie": (bert.record, bert.OUTPUTS),
    "gpt2": (gpt2.record, _CAUSAL),
    "gptj": (gptj.record, _CAUSAL),
    "granite": (granite.record, _CAUSAL),
    "granitemoehybrid": (granite.record, _CAUSAL),
    "llama": (llama.record, _CAUSAL),
    "mistral": (llama.record, _CAUSAL),
    "qwen2": (llama.record, _CAUSAL),
    "qwen3": (llama.record, _CAUSAL),
    "roberta": (bert.record, bert.OUTPUTS),
    "t5": (t5.record, t5.OUTPUTS),
    "xlm-roberta": (bert.record, bert.OUTPUTS),
}


def architecture_of(config: Config) -> tuple[Architecture, Output]:
    kind = config.get("model_type", str)
    if kind not in _ARCHITECTURES:
        config.refuse("model_type", f"It implements {', '.join(_ARCHITECTURES)}. {WAYS_ROUND}")
    check_quantization(config)
    architecture, outputs = _ARCHITECTURES[kind]
    return architecture, output_of(config, outputs)
