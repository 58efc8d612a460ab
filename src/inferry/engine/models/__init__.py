"""The architectures, a file each, found by a checkpoint's `model_type`."""

from collections.abc import Callable

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models import (
    bart,
    bert,
    gemma3,
    gpt2,
    gpt_neox,
    gptj,
    granite,
    llama,
    modernbert,
    olmo2,
    phi3,
    smollm3,
    t5,
)
from inferry.engine.models.outputs import WAYS_ROUND, Output, output_of
from inferry.engine.quantized_tensors import check_quantization
from inferry.engine.weights import Weights

Architecture = Callable[[Config, Weights], Graph]

# Each has what it outputs, by the ending of the checkpoint's class. The first is the default.
_CAUSAL = {
    "ForCausalLM": Output.TOKENS,
    "Model": Output.TOKENS,
    "ForSequenceClassification": Output.CLASSES,
}
_ARCHITECTURES: dict[str, tuple[Architecture, dict[str, Output]]] = {
    "bart": (bart.record, bart.OUTPUTS),
    "bert": (bert.record, bert.OUTPUTS),
    "distilbert": (bert.record, bert.OUTPUTS),
    "ernie": (bert.record, bert.OUTPUTS),
    "gemma3": (gemma3.record, {"ForConditionalGeneration": Output.TOKENS}),
    "gemma3_text": (gemma3.record, _CAUSAL),
    "gpt2": (gpt2.record, _CAUSAL),
    "gpt_neox": (gpt_neox.record, _CAUSAL),
    "gptj": (gptj.record, _CAUSAL),
    "granite": (granite.record, _CAUSAL),
    "granitemoehybrid": (granite.record, _CAUSAL),
    "llama": (llama.record, _CAUSAL),
    "mistral": (llama.record, _CAUSAL),
    "modernbert": (modernbert.record, modernbert.OUTPUTS),
    "mpnet": (bert.record, bert.OUTPUTS),
    "olmo2": (olmo2.record, _CAUSAL),
    "phi3": (phi3.record, _CAUSAL),
    "qwen2": (llama.record, _CAUSAL),
    "qwen3": (llama.record, _CAUSAL),
    "roberta": (bert.record, bert.OUTPUTS),
    "smollm3": (smollm3.record, _CAUSAL),
    "t5": (t5.record, t5.OUTPUTS),
    "xlm-roberta": (bert.record, bert.OUTPUTS),
}


def architecture_of(config: Config) -> tuple[Architecture, Output]:
    kind = config.get("model_type", str)
    if kind not in _ARCHITECTURES:
        config.refuse("model_type", f"It implements {', '.join(_ARCHITECTURES)}. {WAYS_ROUND}")
    check_quantization(config)
    architecture, outputs = _ARCHITECTURES[kind]
    output = output_of(config, outputs)
    is_bidirectional = config.get("use_bidirectional_attention", bool, False)
    return architecture, Output.STATES if is_bidirectional and output is Output.TOKENS else output
