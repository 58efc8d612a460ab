"""`inferry.Embedder`, `Classifier`, `Reranker`, `ZeroShot` and `Tagger`, for Python programs."""

from __future__ import annotations

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, overload

from inferry.core.errors import InvalidRequestError, LoadError, quote
from inferry.core.paths import user_path
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.executors.base import Floats
from inferry.engine.hub import find_checkpoint
from inferry.engine.image_processing import has_text_tower, takes_images
from inferry.engine.loading import Settings
from inferry.engine.models.outputs import Output
from inferry.engine.recording import output_of_checkpoint, output_of_class, wrong_output
from inferry.tasks.classification import Classification
from inferry.tasks.embedding import Embedding
from inferry.tasks.handle import ModelHandle
from inferry.tasks.image_text import ImageTextEmbedding
from inferry.tasks.inputs import Input, Inputs, Text
from inferry.tasks.queueing import BatchedTask, Work
from inferry.tasks.reranking import Reranking
from inferry.tasks.scores import Label, Ranked
from inferry.tasks.spans import Span
from inferry.tasks.tagging import Tagging
from inferry.tasks.utc import Utc, find_export
from inferry.tasks.vision import ImageClassification, ImageEmbedding, Images
from inferry.tasks.zero_shot import Entailment, ZeroShotTask

if TYPE_CHECKING:
    from PIL.Image import Image as PilImage
    from typing_extensions import Unpack

    Image = os.PathLike[str] | bytes | PilImage

Source = str | os.PathLike[str]
Task = TypeVar("Task", bound=BatchedTask)
T = TypeVar("T")


class _Keywords(TypedDict, total=False):
    precision: str
    threads: int | None
    device: str
    max_batch_size: int
    max_queue: int
    step_tokens: int | None
    trust_remote_code: bool


class _Choosing(TypedDict, total=False):
    multi_label: bool | None
    threshold: float | None
    max_length: int | None
    truncate: bool | None
    hypothesis_template: str | None


def classifier_kind(checkpoint: Checkpoint) -> type[Classification]:
    """The most that a classifier can do, which its labels tell."""
    labels = checkpoint.config.labels()
    if len(labels) == 1 or output_of_class(checkpoint) is Output.TOKENS:
        return Reranking
    return Entailment if Entailment.fits(labels) else Classification


def embedder_kind(checkpoint: Checkpoint) -> type[Embedding | ImageEmbedding]:
    if has_text_tower(checkpoint.config):
        return ImageTextEmbedding
    return ImageEmbedding if takes_images(checkpoint.config) else Embedding


class _Encoder(ModelHandle[Task], ABC):
    """A loaded model. Any number of threads may call it at once, and their texts are batched.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        precision: "bf16", "int8", "int4" or "fp32". On a GPU, "bf16", "fp16" or "fp32".
        threads: The most threads for a step. By default, and at most, all that the process may use.
        device: "cpu", "cuda" or "cuda:N".
        max_batch_size: How many sequences may run together.
        max_queue: With `max_batch_size`, how many calls may be in flight. One more raises
            `QueueFullError`.
        step_tokens: The most tokens in a batch. A longer sequence runs alone.
        trust_remote_code: Lets transformers run the code that comes with a checkpoint, if the
            engine lacks its model.
    """

    def __init__(self, model: Source, **settings: Unpack[_Keywords]) -> None:
        if unknown := settings.keys() - _Keywords.__optional_keys__:
            raise TypeError(f"{type(self).__name__} takes no argument {quote(min(unknown))}.")
        super().__init__(os.fspath(model), self._load(model, Settings(**settings)))

    @abstractmethod
    def _load(self, model: Source, settings: Settings) -> Task: ...

    def _answer(self, inputs: Inputs, work: Work[T]) -> T:
        if cut := [inputs.name_of(i) for i, is_cut in enumerate(work.truncated) if is_cut]:
            more = f" and {len(cut) - 5} more" * (len(cut) > 5)
            warnings.warn(f"Too long, and so truncated: {', '.join(cut[:5])}{more}.", stacklevel=3)
        return self._model.run(work)


class Embedder(_Encoder[Embedding | ImageEmbedding]):
    """An embedding model, with the pooling and normalisation that its checkpoint names."""

    def embed(
        self,
        texts: Input | Image | Sequence[Input] | Sequence[Image],
        *,
        dimensions: int | None = None,
        truncate: bool | None = None,
        prompt_name: str | None = None,
    ) -> Floats:
        """A float32 array: [texts, dimensions] for a list, [dimensions] for one text.

        `dimensions` keeps the first so many values of each vector, before it is normalised.
        `prompt_name` picks one of the checkpoint's prefixes, such as "query".
        A model of images takes those in place of texts: each a Path, bytes or a PIL image.
        """
        if isinstance(self._model, ImageEmbedding):
            _refuse_for_images(truncate=truncate, prompt_name=prompt_name)
            images = Images.of(texts, "images")
            vectors = self._model.run(self._model.embed(images, dimensions=dimensions))
            return vectors.reshape(-1) if images.is_lone else vectors
        inputs = Inputs.of(texts, "texts")
        work = self._model.embed(
            inputs, dimensions=dimensions, truncate=truncate, prompt_name=prompt_name
        )
        vectors = self._answer(inputs, work)
        return vectors.reshape(-1) if inputs.is_lone else vectors

    def _load(self, model: Source, settings: Settings) -> Embedding | ImageEmbedding:
        checkpoint = find_checkpoint(model, Output.STATES)
        return embedder_kind(checkpoint)(checkpoint, settings)


class Classifier(_Encoder[Classification | ImageClassification]):
    """A model that was trained on fixed labels."""

    @overload
    def classify(self, texts: Input | Image, *, truncate: bool | None = None) -> list[Label]: ...
    @overload
    def classify(
        self, texts: _Many | Sequence[Image], *, truncate: bool | None = None
    ) -> list[list[Label]]: ...
    def classify(self, texts: Any, *, truncate: bool | None = None) -> Any:
        """All the labels, best first: for one text, pair or image, or for each in a list."""
        if isinstance(self._model, ImageClassification):
            _refuse_for_images(truncate=truncate)
            images = Images.of(texts, "images")
            answers = self._model.run(self._model.classify(images))
            return answers[0] if images.is_lone else answers
        inputs = Inputs.of(texts, "texts")
        answers = self._answer(inputs, self._model.classify(inputs, truncate=truncate))
        return answers[0] if inputs.is_lone else answers

    def _load(self, model: Source, settings: Settings) -> Classification | ImageClassification:
        checkpoint = find_checkpoint(model, Output.CLASSES)
        if takes_images(checkpoint.config):
            return ImageClassification(checkpoint, settings)
        return classifier_kind(checkpoint)(checkpoint, settings)


class Reranker(_Encoder[Reranking]):
    """A cross-encoder, which reads a query and a document together."""

    def rank(
        self,
        query: Text,
        documents: Sequence[Text],
        *,
        top_n: int | None = None,
        truncate: bool | None = None,
        instruction: str | None = None,
    ) -> list[Ranked]:
        """The index of each document with its score from 0 to 1, best first.

        `instruction` tells a reranker that is a language model what to look for.
        """
        inputs = Inputs.of(list(documents) if type(documents) is tuple else documents, "documents")
        return self._answer(
            inputs,
            self._model.rank(
                query, inputs, top_n=top_n, truncate=truncate, instruction=instruction
            ),
        )

    def _load(self, model: Source, settings: Settings) -> Reranking:
        def vet(checkpoint: Checkpoint) -> None:
            output = output_of_checkpoint(checkpoint)
            if output is Output.CLASSES:
                _check_kind(model, Reranking, "A reranker has one.", checkpoint)
            elif output is not Output.TOKENS:
                raise wrong_output(checkpoint, Output.CLASSES)

        return Reranking(find_checkpoint(model, vet=vet), settings)


class Tagger(_Encoder[Tagging]):
    """A token classifier, which finds spans such as names. A text may be of any length."""

    @overload
    def tag(self, texts: str) -> list[Span]: ...
    @overload
    def tag(self, texts: list[str]) -> list[list[Span]]: ...
    def tag(self, texts: Any) -> Any:
        """The spans in order: of one text, or of each in a list."""
        inputs = Inputs.of(list(texts) if type(texts) is tuple else texts, "texts")
        answers = self._answer(inputs, self._model.tag(inputs))
        return answers[0] if inputs.is_lone else answers

    def _load(self, model: Source, settings: Settings) -> Tagging:
        return Tagging(find_checkpoint(model, Output.TAGS), settings)


class ZeroShot(_Encoder[ZeroShotTask | ImageTextEmbedding]):
    """An NLI checkpoint, CLIP, SigLIP, or a UTC export, for which `backend` names a runtime."""

    def __init__(
        self, model: Source, *, backend: str | None = None, **settings: Unpack[_Keywords]
    ) -> None:
        self._backend = backend
        super().__init__(model, **settings)

    @overload
    def classify(
        self, texts: Input | Image, labels: Sequence[str], **options: Unpack[_Choosing]
    ) -> list[Label]: ...
    @overload
    def classify(
        self, texts: _Many | Sequence[Image], labels: Sequence[str], **options: Unpack[_Choosing]
    ) -> list[list[Label]]: ...
    def classify(self, texts: Any, labels: Sequence[str], **options: Any) -> Any:
        """The labels, best first: for one text or pair, or for each in a list.

        Args:
            multi_label: Scores each label by itself, rather than as shares of 1. By default true
                for UTC, and false for NLI.
            threshold: Keeps only the labels that score above it.
            max_length: Truncates the text, so that with its labels it has at most so many tokens.
            truncate: Whether a text that is too long is cut, rather than refused.
            hypothesis_template: For NLI, a sentence with {} where the label goes.
        """
        if isinstance(self._model, ImageTextEmbedding):
            _refuse_for_images(**{x: options.pop(x, None) for x in ("max_length", "truncate")})
            images = Images.of(texts, "images")
            answers = self._model.run(self._model.choose(images, labels, **options))
            return answers[0] if images.is_lone else answers
        inputs = Inputs.of(texts, "texts", allows_blank_half=True)
        answers = self._answer(inputs, self._model.choose(inputs, labels, **options))
        return answers[0] if inputs.is_lone else answers

    def _load(self, model: Source, settings: Settings) -> ZeroShotTask | ImageTextEmbedding:
        if graph := find_export(user_path(model)):
            return Utc(graph, settings, self._backend)
        if self._backend is not None:
            raise LoadError("backend is for a UTC export: a folder with vocab.txt and a graph.")

        def vet(checkpoint: Checkpoint) -> None:
            if has_text_tower(checkpoint.config):
                return
            if output_of_checkpoint(checkpoint) is not Output.CLASSES:
                raise wrong_output(checkpoint, Output.CLASSES)
            _check_kind(model, Entailment, "An NLI model has 'entailment'.", checkpoint)

        checkpoint = find_checkpoint(model, vet=vet)
        kind = ImageTextEmbedding if has_text_tower(checkpoint.config) else Entailment
        return kind(checkpoint, settings)


_Many = list[str] | list[list[int]] | list[tuple[str, str]] | list[Input]


def _refuse_for_images(**options: object) -> None:
    for name in (name for name, value in options.items() if value):
        raise InvalidRequestError(f"{name} is of no use to a model that reads images.", param=name)


def _check_kind(
    model: Source, kind: type[Classification], needs: str, checkpoint: Checkpoint
) -> None:
    if takes_images(checkpoint.config):
        raise LoadError(f"{model} classifies images. In Python, load it with inferry.Classifier.")
    if not issubclass(classifier_kind(checkpoint), kind):
        raise LoadError(f"{model} has the labels {quote(checkpoint.config.labels())}. {needs}")
