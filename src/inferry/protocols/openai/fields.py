"""What becomes of the fields that chat and completions share. `docs/fields.md` lists them."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from inferry.core.bodies import Json
from inferry.core.generation import Sampling
from inferry.protocols.text_fields import EMPTY, LLAMA_CPP_SAMPLERS, with_llama_cpp_defaults

MaxTokens = Annotated[int, Meta(ge=-1)]  # -1 is no limit

# These label a request for OpenAI's own books, or are about its caches.
LABELS = (
    *("user", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
ALIASES = {"n_predict": "max_tokens", "n_cmpl": "n", "repeat_penalty": "repetition_penalty"}
HINTS = (
    *LABELS,
    *("metadata", "store", "prediction"),
    *("request_id", "session_id", "stream_interval", "guided_decoding_backend"),  # vLLM's
    *("cache_prompt", "id_slot", "n_cache_reuse", "n_keep", "sse_ping_interval"),  # llama.cpp's
    *("timings_per_token", "return_progress", "keep_alive"),
    # These only tune samplers that are refused.
    *("dynatemp_exponent", "dry_base", "dry_allowed_length", "dry_penalty_last_n"),
    *("dry_sequence_breakers", "xtc_threshold", "mirostat_tau", "mirostat_eta"),
)
_OFF = (False,)
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **LLAMA_CPP_SAMPLERS,
    **dict.fromkeys(["dynatemp_range", "dry_multiplier", "xtc_probability", "n_probs"], _OFF),
    **dict.fromkeys(["n_indent", "t_max_predict_ms", "return_tokens", "post_sampling_probs"], _OFF),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output"], _OFF),
    **dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"], _OFF),
    **dict.fromkeys(["functions", "suffix", "bad_words", "lora", "response_fields"], EMPTY),
    **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens", "best_of"], (1,)),
    "top_n_sigma": (-1,),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # a hint: there is no padding


def adapted(fields: Json) -> Json:
    if fields.get("best_of") == fields.get("n"):
        fields.pop("best_of", None)
    if isinstance(given := fields.get("stream_options"), dict):
        fields["stream_options"] = {
            name: x for name, x in given.items() if x or name == "include_usage"
        }
    biases = fields.get("logit_bias")
    if isinstance(biases, list) and all(isinstance(x, list) and len(x) == 2 for x in biases):
        fields["logit_bias"] = {str(token): -100 if x is False else x for token, x in biases}
    elif isinstance(biases, dict):  # msgspec takes no leading zeros
        fields["logit_bias"] = {re.sub(r"^0+\B", "", token): x for token, x in biases.items()}
    if isinstance(messages := fields.get("messages"), list):
        fields["messages"] = [_without_blanks(x) if isinstance(x, dict) else x for x in messages]
    return with_llama_cpp_defaults(fields)


def _without_blanks(message: Json) -> Json:
    """Clients send the fields that they don't use with empty values of any type."""
    return {name: value for name, value in message.items() if value or name == "content"}


def options_of(request: Sampling) -> Json:
    options = request.options()
    return {**options, "max_tokens": None} if request.max_tokens == -1 else options
