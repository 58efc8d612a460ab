"""The routes to encoders: OpenAI's embeddings, Cohere's and Jina's rerank, and three of our own."""

import base64
import secrets
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from inferry.core.bodies import Json
from inferry.core.generation import Priority
from inferry.engine.executors.base import Floats
from inferry.protocols.endpoints import Endpoint
from inferry.protocols.media_fields import SAMPLE_IMAGE, images_of
from inferry.protocols.text_fields import (
    ModelRequest,
    Text,
    Texts,
    check_count,
    inputs_of,
    vector_json,
)
from inferry.tasks.classification import Classification
from inferry.tasks.embedding import Embedding
from inferry.tasks.image_text import ImageTextEmbedding
from inferry.tasks.inputs import Inputs
from inferry.tasks.queueing import Work
from inferry.tasks.reranking import Reranking
from inferry.tasks.scores import Label, Ranked
from inferry.tasks.spans import Span
from inferry.tasks.tagging import Tagging
from inferry.tasks.vision import ImageClassification, ImageEmbedding
from inferry.tasks.zero_shot import Entailment, ZeroShotTask


class EncoderRequest(ModelRequest, kw_only=True):
    aliases = {"truncation": "truncate"}  # Jina's
    hints = ("user", "request_id", "keep_alive")
    unsupported = {
        "truncation_side": ("right",),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "use_activation": (True,),
        "rank_fields": (["text"],),
        "max_chunks_per_doc": (1,),
    }

    truncate: bool | None = None
    priority: Priority = 0


class CuttingRequest(EncoderRequest, kw_only=True):
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] = 0  # -1 is the model's context

    def cut(self, inputs: Inputs) -> tuple[Inputs, bool | None]:
        """The inputs with their limit, and whether to truncate."""
        if not self.truncate_prompt_tokens:
            return inputs, self.truncate
        return inputs._replace(max_tokens=max(0, self.truncate_prompt_tokens)), True


class ClassifyRequest(CuttingRequest, kw_only=True):
    input: Texts
    add_special_tokens: bool = True

    def inputs(self) -> tuple[Inputs, bool | None]:
        return self.cut(inputs_of(self.input, "input")._replace(specials=self.add_special_tokens))


class EmbeddingRequest(ClassifyRequest, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    prompt_name: str | None = None


class ImageRequest(ModelRequest, kw_only=True):
    hints = EncoderRequest.hints

    input: str | list[str]  # each a data: address
    priority: Priority = 0


class ImageEmbeddingRequest(ImageRequest, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None


class ImageZeroShotRequest(ImageRequest, kw_only=True):
    labels: list[str]
    multi_label: bool | None = None
    threshold: float | None = None
    hypothesis_template: str | None = None


class Document(Struct):
    text: Text


class RerankRequest(CuttingRequest, kw_only=True):
    query: Text
    documents: list[Text | Document]
    top_n: int | None = None
    return_documents: bool = False
    max_tokens_per_doc: Annotated[int, Meta(ge=1)] | None = None
    instruction: str | None = None


class TagRequest(ModelRequest, kw_only=True):
    hints = EncoderRequest.hints

    input: str | list[str]
    priority: Priority = 0


class ZeroShotRequest(EncoderRequest, kw_only=True):
    input: Texts
    labels: list[str]
    multi_label: bool | None = None
    threshold: float | None = None
    max_length: int | None = None
    hypothesis_template: str | None = None


def _embed(request: EmbeddingRequest, task: Embedding, model: str) -> Work[Json]:
    entry = partial(_embedded, request.encoding_format)
    inputs, truncate = request.inputs()
    options = request.given(["dimensions", "normalize", "prompt_name"])
    return _listed(task.embed(inputs, truncate=truncate, **options), entry, model)


def _embed_images(request: ImageEmbeddingRequest, task: ImageEmbedding, model: str) -> Work[Json]:
    images = images_of(request.input, "input", allows_text=task.reads_text)
    work = task.embed(images, dimensions=request.dimensions, normalize=request.normalize)
    return _listed(work, partial(_embedded, request.encoding_format), model)


def _classify_images(request: ImageRequest, task: ImageClassification, model: str) -> Work[Json]:
    return _listed(task.classify(images_of(request.input, "input")), _labelled, model)


def _label_images(
    request: ImageZeroShotRequest, task: ImageTextEmbedding, model: str
) -> Work[Json]:
    options = request.given(["labels", "multi_label", "threshold", "hypothesis_template"])
    return _listed(task.choose(images_of(request.input, "input"), **options), _labelled, model)


def _classify(request: ClassifyRequest, task: Classification, model: str) -> Work[Json]:
    inputs, truncate = request.inputs()
    return _listed(task.classify(inputs, truncate=truncate), _labelled, model)


def _zero_shot(request: ZeroShotRequest, task: ZeroShotTask, model: str) -> Work[Json]:
    inputs = inputs_of(request.input, "input", allows_blank_half=True)
    if isinstance(task, Entailment):
        check_count(len(inputs.items) * len(request.labels), "pairs of a text and a label", "input")
    options = request.given({*request.__struct_fields__} - {"model", "input", "priority"})
    return _listed(task.choose(inputs, **options), _labelled, model)


def _tag(request: TagRequest, task: Tagging, model: str) -> Work[Json]:
    def entry(spans: list[Span]) -> Json:
        return {"spans": [each._asdict() for each in spans]}

    return _listed(task.tag(inputs_of(request.input, "input")), entry, model)


def _rerank(request: RerankRequest, task: Reranking, model: str) -> Work[Json]:
    texts = [each.text if isinstance(each, Document) else each for each in request.documents]
    inputs, truncate = request.cut(inputs_of(texts, "documents"))
    work = task.rank(
        request.query,
        inputs,
        top_n=request.top_n,
        truncate=truncate,
        instruction=request.instruction,
        document_tokens=request.max_tokens_per_doc,
    )

    def result(ranked: Ranked) -> Json:
        index, score = ranked
        entry = {"index": index, "relevance_score": score, "truncated": work.truncated[index]}
        return {**entry, "document": {"text": texts[index]}} if request.return_documents else entry

    head = {"id": secrets.token_hex(12), **_head(work, model)}
    return work.then(lambda ranking: {**head, "results": [*map(result, ranking)]})


def _listed(work: Work[Any], entry: Callable[[Any], Json], model: str) -> Work[Json]:
    def listing(results: Any) -> Json:
        data = [
            {"index": index, **entry(result), "truncated": work.truncated[index]}
            for index, result in enumerate(results)
        ]
        return {"object": "list", "data": data, **_head(work, model)}

    return work.then(listing)


def _head(work: Work[Any], model: str) -> Json:
    tokens = work.num_tokens
    return {"model": model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


def _embedded(encoding: str, vector: Floats) -> Json:
    encode = _base64 if encoding == "base64" else vector_json
    return {"object": "embedding", "embedding": encode(vector)}


def _labelled(labels: list[Label]) -> Json:
    return {"labels": [each._asdict() for each in labels]}


def _base64(vector: Floats) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def rerank_at(path: str) -> Endpoint[RerankRequest, Reranking]:
    summary = "Order documents by how well they answer a query"
    example = {
        "query": "What is a ferry?",
        "documents": ["A small bird.", "A boat for passengers."],
    }
    return Endpoint(path, summary, RerankRequest, Reranking, _rerank, example)


_INPUT = {"input": "The ferry left on time."}
# A model's example is that of the first which it can answer.
ENDPOINTS: tuple[Endpoint[Any, Any], ...] = (
    Endpoint("/v1/embeddings", "Embed texts", EmbeddingRequest, Embedding, _embed, _INPUT),
    Endpoint(
        "/v1/embeddings",
        "Embed images",
        ImageEmbeddingRequest,
        ImageEmbedding,
        _embed_images,
        {"input": SAMPLE_IMAGE},
        is_light=False,
    ),
    rerank_at("/v1/rerank"),
    rerank_at("/v2/rerank"),
    Endpoint(
        "/v1/zero-shot",
        "Classify texts by the labels given",
        ZeroShotRequest,
        ZeroShotTask,
        _zero_shot,
        {**_INPUT, "labels": ["travel", "cooking"]},
    ),
    Endpoint(
        "/v1/zero-shot",
        "Classify images by the labels given",
        ImageZeroShotRequest,
        ImageTextEmbedding,
        _label_images,
        is_light=False,
    ),
    Endpoint(
        "/v1/classify",
        "Classify texts by the model's own labels",
        ClassifyRequest,
        Classification,
        _classify,
        _INPUT,
    ),
    Endpoint(
        "/v1/classify",
        "Classify images by the model's own labels",
        ImageRequest,
        ImageClassification,
        _classify_images,
        {"input": SAMPLE_IMAGE},
        is_light=False,
    ),
    Endpoint(
        "/v1/tag",
        "Find spans in texts, such as names",
        TagRequest,
        Tagging,
        _tag,
        {"input": "The ferry leaves Dover for Calais."},
    ),
)
