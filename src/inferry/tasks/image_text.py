"""Pictures and texts in one space of vectors, and so labels for a picture that come with it."""

import math
from numbers import Real
from typing import Any

import numpy as np

from inferry.core.checks import check_number
from inferry.core.errors import ContextLengthError, InvalidRequestError, LoadError
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.direct import Encoder, Tokens
from inferry.engine.executors.base import Floats
from inferry.engine.loading import Settings
from inferry.engine.models.clip import logit_terms
from inferry.engine.recording import record
from inferry.engine.weights import Weights
from inferry.tasks.embedding import as_vectors
from inferry.tasks.encoding import check_flag
from inferry.tasks.inputs import Inputs, Reader
from inferry.tasks.queueing import Work
from inferry.tasks.scores import Label, best_first, sigmoid, softmax
from inferry.tasks.tokenizer_files import read_tokenizer
from inferry.tasks.vision import ImageEmbedding, Images
from inferry.tasks.zero_shot import check_labels, check_template

_HYPOTHESIS = "This is a photo of {}."


class ImageTextEmbedding(ImageEmbedding):
    """CLIP or SigLIP. Among its pictures, a `str` is a text."""

    action = "match images with texts"
    reads_text = _normalizes = True

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        graph, tokenizer = record(checkpoint, tower="text"), read_tokenizer(checkpoint)
        self._scale, self._bias = logit_terms(checkpoint.config, Weights(checkpoint))
        self._padding = tokenizer.id_of("pad_token")
        if self._is_siglip and self._padding is None:
            raise LoadError(f"The tokenizer of {checkpoint.path} has no pad_token, and needs one.")
        if settings.precision == "int4":
            graph.sample = tokenizer.sample()
        self._reader = Reader(tokenizer, graph.table_size("token"), 0, graph.context)
        self._text_encoder = Encoder(checkpoint.path, graph, settings)
        super().__init__(checkpoint, settings)

    @property
    def _is_siglip(self) -> bool:
        return self._bias is not None

    def describe(self) -> dict[str, str | int]:
        weight_bytes = sum(x.executor.weight_bytes for x in (self._model, self._text_encoder))
        own = {"context_tokens": self._reader.limit, "weight_bytes": weight_bytes}
        return {**super().describe(), **own}

    def close(self) -> None:
        super().close()
        self._text_encoder.executor.close()

    def choose(
        self,
        images: Images,
        labels: object,
        *,
        multi_label: object = None,
        threshold: object = None,
        hypothesis_template: object = None,
    ) -> Work[list[list[Label]]]:
        """SigLIP scores each label by itself, unless told not to. CLIP's scores are shares of 1."""
        floor = -math.inf if threshold is None else check_number("threshold", threshold, Real, 0, 1)
        apart = check_flag("multi_label", multi_label, self._is_siglip)
        if apart and not self._is_siglip:
            raise InvalidRequestError(
                "CLIP only compares labels, so multi_label can't be true.", param="multi_label"
            )
        names, template = check_labels(labels), check_template(hypothesis_template) or _HYPOTHESIS
        sentences = [
            self._sequence(template.replace("{}", name), f"labels[{index}]")
            for index, name in enumerate(names)
        ]
        work = self._read(images)

        def finish(rows: list[Floats]) -> list[list[Label]]:
            texts, pictures = np.split(as_vectors(self._width, True, rows), [len(names)])
            logits = (self._scale * (texts @ each) + (self._bias or 0) for each in pictures)
            return [best_first(names, x, floor) for x in map(sigmoid if apart else softmax, logits)]

        return Work([*sentences, *work.sequences], work.truncated, finish, work.held_bytes)

    def _sequence(self, item: object, name: str) -> object:
        if not isinstance(item, str):
            return super()._sequence(item, name)
        [(ids, *_)], [is_cut] = self._reader.read(Inputs.of(item, name), truncate=True)
        if is_cut:
            raise ContextLengthError(
                f"{name} is too long: this model's maximum context length is {self._reader.limit}.",
                param=name.partition("[")[0],
            )
        if self._is_siglip:  # which was trained on padded texts, and reads their last place
            return Tokens(ids + [self._padding or 0] * (self._reader.limit - len(ids)))
        return Tokens(ids[: ids.index(ids[-1]) + 1])  # CLIP reads the first end token

    def _run(self, sequences: list[Any]) -> list[Floats]:
        texts = [each for each in sequences if isinstance(each, Tokens)]
        pictures = [each for each in sequences if not isinstance(each, Tokens)]
        of_texts = iter(self._text_encoder.run(texts).copy() if texts else ())
        of_pictures = iter(super()._run(pictures))
        return [next(of_texts if isinstance(each, Tokens) else of_pictures) for each in sequences]
