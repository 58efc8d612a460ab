"""Reading a checkpoint with transformers."""

import json
import os
import re
from importlib import import_module
from typing import Any

import torch

from inferry.core.errors import LoadError, quote
from inferry.engine.config import read_json
from inferry.engine.models.outputs import Output
from inferry.fallback.messages import LoadRequest, ModelSizes

_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_USUAL_CONTEXT = 2048  # for a model whose weights set no limit
_HUB_KERNEL = re.compile(r'implementation\w*": "[^"]*/')
_IN_A_LAYER = re.compile(r".*\b(layers?|h|blocks?)\.\d+\.")
_TRUST = "Read that code, and then give --trust-remote-code, or trust_remote_code=True in Python."


class Pretrained:
    def __init__(self, request: LoadRequest) -> None:
        self._request, self._trust = request, {"trust_remote_code": request.trust_remote_code}
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        if not request.trust_remote_code:
            os.environ["HF_HUB_OFFLINE"] = "1"
            if _HUB_KERNEL.search(json.dumps(read_json(request.folder / "config.json"))):
                raise LoadError(f"its config names a kernel on the hub. {_TRUST}")
        self._library: Any = import_module("transformers")  # which reads those variables
        self._config = self._trusting(self._library.AutoConfig.from_pretrained, request.folder)

    def sizes(self) -> ModelSizes:
        config, output = self._config, self._request.output
        if self._request.reads_images:
            return ModelSizes(0, 0, 1, config.num_labels, 0, None)
        text = config.get_text_config(decoder=output is Output.TOKENS)

        def first(*names: str, default: int | None = None) -> Any:
            return next((x for name in names if (x := getattr(text, name, None))), default)

        if not (vocabulary := first("vocab_size")):
            raise LoadError("it is no model of text.")
        context = first(*_CONTEXT_NAMES, default=_USUAL_CONTEXT)
        if context % 128 == 2:  # RoBERTa's relatives leave two positions unused
            context -= 2
        hidden, heads = first("hidden_size"), first("num_attention_heads", default=1)
        shared = first("num_key_value_heads", default=heads) * first(
            "head_dim", default=hidden // heads
        )
        widths = {Output.TOKENS: vocabulary, Output.STATES: hidden}
        has_encoder = output is Output.TOKENS and config.is_encoder_decoder
        return ModelSizes(
            vocabulary,
            first("type_vocab_size", default=0),
            min(context, 2**24) if context > 0 else _USUAL_CONTEXT,
            len(self._request.tokens) or widths.get(output, config.num_labels),
            2 * shared * first("num_hidden_layers", default=1),
            getattr(config, "decoder_start_token_id", None) or 0 if has_encoder else None,
        )

    def count_weights(self) -> int:
        with torch.device("meta"):
            empty = self._trusting(self._auto_class().from_config, self._config)
        return sum(each.numel() for each in empty.parameters())

    def load(self, dtype: torch.dtype) -> Any:
        model, report = self._trusting(
            self._auto_class().from_pretrained,
            self._request.folder,
            dtype=dtype,
            weights_only=True,
            output_loading_info=True,
        )
        # It would fill the missing with random numbers. Hidden states don't go through a pooler.
        is_headless = self._request.output is Output.STATES
        missing = [
            name for name in report["missing_keys"] if not (is_headless and "pooler" in name)
        ]
        # A head may be left over, but a part of a layer means a feature that it doesn't know.
        unused = [name for name in report["unexpected_keys"] if _IN_A_LAYER.match(name)]
        for names, fault in ((missing, "the checkpoint lacks"), (unused, "it has no use for")):
            if names:
                has_code = hasattr(self._config, "auto_map") and not self._request.trust_remote_code
                advice = f" The checkpoint has code of its own. {_TRUST}" if has_code else ""
                raise LoadError(
                    f"{fault} {len(names)} tensor(s), such as {quote(min(names))}.{advice}"
                )
        return model.eval()

    def image_processor(self) -> Any:
        auto = import_module("transformers.models.auto.image_processing_auto").AutoImageProcessor
        return self._trusting(auto.from_pretrained, self._request.folder, backend="pil")

    def _auto_class(self) -> Any:
        if self._request.reads_images:
            return self._library.AutoModelForImageClassification
        config, output = (
            self._config,
            Output.TOKENS if self._request.tokens else self._request.output,
        )
        head = {Output.CLASSES: "ForSequenceClassification", Output.TAGS: "ForTokenClassification"}
        if any(name.endswith("EncoderModel") for name in config.architectures or ()):
            head[Output.STATES] = "ForTextEncoding"
        if config.is_encoder_decoder:
            head[Output.TOKENS] = "ForSeq2SeqLM"
        elif type(config) in self._library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            head[Output.TOKENS] = "ForImageTextToText"
        else:
            head[Output.TOKENS] = "ForCausalLM"
        return getattr(self._library, f"AutoModel{head.get(output, '')}")

    def _trusting(self, read: Any, *arguments: object, **options: object) -> Any:
        try:
            return read(*arguments, **options, **self._trust)
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise
            raise LoadError(f"the checkpoint has code of its own. {_TRUST}") from None
