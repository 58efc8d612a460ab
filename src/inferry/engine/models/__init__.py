"""The architectures, a file each, found by a checkpoint's `model_type`."""

from collections.abc import Callable

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models import (
    albert,
    bart,
    bert,
    clip,
    deberta,
    gemma,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    gptj,
    granite,
    idefics3,
    lfm2,
    llama,
    mixtral,
    modernbert,
    nomic,
    olmo2,
    phi3,
    qwen3_5,
    qwen3_moe,
    smollm3,
    t5,
    vit,
    whisper,
)
from inferry.engine.models.outputs import ENCODER_OUTPUTS, Output, output_of
from inferry.engine.quantized_tensors import check_quantization
from inferry.engine.weights import Weights

Architecture = Callable[[Config, Weights], Graph]

# Each has what it outputs, by the ending of the checkpoint's class. The first is the default.
_CAUSAL = {
    "ForCausalLM": Output.TOKENS,
    "Model": Output.TOKENS,
    "ForSequenceClassification": Output.CLASSES,
    "ForTokenClassification": Output.TAGS,
}
_MULTIMODAL = {"ForConditionalGeneration": Output.TOKENS, **_CAUSAL}
_ARCHITECTURES: dict[str, tuple[Architecture, dict[str, Output]]] = {
    "albert": (albert.record, ENCODER_OUTPUTS),
    "bart": (bart.record, bart.OUTPUTS),
    "bert": (bert.record, ENCODER_OUTPUTS),
    "clip": (clip.record, clip.OUTPUTS),
    "deberta-v2": (deberta.record, ENCODER_OUTPUTS),
    "dinov2": (vit.record_dinov2, vit.OUTPUTS),
    "distilbert": (bert.record, ENCODER_OUTPUTS),
    "ernie": (bert.record, ENCODER_OUTPUTS),
    "gemma2": (gemma.record, _CAUSAL),
    "gemma3": (gemma.record, _MULTIMODAL),
    "gemma3_text": (gemma.record, _CAUSAL),
    "gemma4": (gemma4.record, _MULTIMODAL),
    "gemma4_text": (gemma4.record, _CAUSAL),
    "gpt2": (gpt2.record, _CAUSAL),
    "gpt_neox": (gpt_neox.record, _CAUSAL),
    "gpt_oss": (gpt_oss.record, _CAUSAL),
    "gptj": (gptj.record, _CAUSAL),
    "granite": (granite.record, _CAUSAL),
    "granitemoehybrid": (granite.record, _CAUSAL),
    "gte": (nomic.record_gte, ENCODER_OUTPUTS),
    "idefics3": (idefics3.record, _MULTIMODAL),
    "lfm2": (lfm2.record, _CAUSAL),
    "llama": (llama.record, _CAUSAL),
    "mistral": (llama.record, _CAUSAL),
    "mixtral": (mixtral.record, _CAUSAL),
    "modernbert": (modernbert.record, ENCODER_OUTPUTS),
    "mpnet": (bert.record, ENCODER_OUTPUTS),
    "new": (nomic.record_gte, ENCODER_OUTPUTS),  # as gte was first published
    "nomic_bert": (nomic.record_nomic, ENCODER_OUTPUTS),
    "olmo2": (olmo2.record, _CAUSAL),
    "phi3": (phi3.record, _CAUSAL),
    "qwen2": (llama.record, _CAUSAL),
    "qwen3": (llama.record, _CAUSAL),
    "qwen3_5": (qwen3_5.record, _MULTIMODAL),
    "qwen3_5_moe": (qwen3_5.record, _MULTIMODAL),
    "qwen3_5_moe_text": (qwen3_5.record, _CAUSAL),
    "qwen3_5_text": (qwen3_5.record, _CAUSAL),
    "qwen3_moe": (qwen3_moe.record, _CAUSAL),
    "roberta": (bert.record, ENCODER_OUTPUTS),
    "siglip": (clip.record, clip.OUTPUTS),
    "smollm3": (smollm3.record, _CAUSAL),
    "smolvlm": (idefics3.record, _MULTIMODAL),
    "t5": (t5.record, t5.OUTPUTS),
    "vit": (vit.record_vit, vit.OUTPUTS),
    "whisper": (whisper.record, whisper.OUTPUTS),
    "xlm-roberta": (bert.record, ENCODER_OUTPUTS),
}
# The language models that can see. Of other multimodal ones, only the text part runs.
VISION_PARTS = {
    "gemma3": gemma.record_vision,
    "idefics3": idefics3.record_vision,
    "smolvlm": idefics3.record_vision,
}


def architecture_of(config: Config) -> tuple[Architecture, Output]:
    kind = config.get("model_type", str)
    if kind not in _ARCHITECTURES:
        config.refuse("model_type", f"It implements {', '.join(_ARCHITECTURES)}.")
    check_quantization(config)
    architecture, outputs = _ARCHITECTURES[kind]
    output = output_of(config, outputs)
    is_bidirectional = config.fields.get("use_bidirectional_attention") in (True, "all")
    return architecture, Output.STATES if is_bidirectional and output is Output.TOKENS else output
