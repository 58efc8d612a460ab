"""What a checkpoint computes, which the class that saved it tells."""

from collections.abc import Mapping
from enum import Enum

from inferry.engine.config import Config

WAYS_ROUND = (
    "To serve this model all the same, export it to ONNX, or wrap it in a function with "
    "@inferry.batched."
)


class Output(Enum):
    TOKENS = "a language model"  # logits for the token after each
    STATES = "an embedding model"  # each token's hidden state
    CLASSES = "a classifier"  # logits for each sequence
    TAGS = "a token classifier"  # logits for each token
    SPEECH = "a speech recognizer"  # logits for the token after each, given a spectrogram


ENCODER_OUTPUTS = {
    "Model": Output.STATES,
    "ForMaskedLM": Output.STATES,
    "ForPreTraining": Output.STATES,
    "ForSequenceClassification": Output.CLASSES,
    "ForTokenClassification": Output.TAGS,
}


def output_of(config: Config, by_ending: Mapping[str, Output]) -> Output:
    """By the first ending that a class has. A config that names no class gets the first of all."""
    classes = config.get("architectures", list, [])
    endings = [
        end for end in by_ending if not classes or any(str(c).endswith(end) for c in classes)
    ]
    if not endings:
        config.refuse("architectures", f"It runs classes ending in {', '.join(by_ending)}.")
    return by_ending[endings[0]]


def output_of_any(config: Config) -> Output | None:
    """For a family that the engine lacks."""
    generating = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    by_ending = {**dict.fromkeys(generating, Output.TOKENS), "EncoderModel": Output.STATES}
    by_ending |= ENCODER_OUTPUTS
    by_ending |= {f"ForImageClassification{x}": Output.CLASSES for x in ("", "WithTeacher")}
    if config.get("is_encoder_decoder", bool, False):
        by_ending["Model"] = Output.TOKENS
    classes = map(str, config.get("architectures", list, []))
    return next(
        (by_ending[end] for name in classes for end in by_ending if name.endswith(end)), None
    )
