"""The routes to encoders: OpenAI's embeddings, Cohere's and Jina's rerank, and two of our own."""

import base64
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec import Raw, json

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, quote
from inferry.engine.executors.base import Floats
from inferry.protocols.http import Exchange
from inferry.protocols.openai.replies import Json
from inferry.tasks.classification import Classification, Reranking
from inferry.tasks.embedding import Embedding
from inferry.tasks.encoding import QueuedTask, Work, check_flag
from inferry.tasks.inputs import Inputs
from inferry.tasks.scores import Label, Ranked
from inferry.tasks.zero_shot import Entailment, ZeroShotTask


@dataclass(frozen=True)
class Endpoint:
    path: str
    task: type[Any]  # the capability that it needs
    required: tuple[str, ...]
    optional: tuple[str, ...]
    # Given the task and the fields by name, returns work that finishes with the answer's fields.
    parse: Callable[..., Work[Json]]
    example: Json

    def read(self, body: Json, task: QueuedTask) -> Work[Json]:
        fields = {k: v for k, v in body.items() if v is not None and k not in ("model", "user")}
        known = (*self.required, *self.optional)
        if (name := next((name for name in fields if name not in known), None)) is not None:
            raise InvalidRequestError(
                f"{quote(name)} is not a supported parameter. There are: {', '.join(known)}.",
                param=name,
            )
        if name := next((name for name in self.required if name not in fields), None):
            raise InvalidRequestError(f"{name} is required.", param=name)
        return self.parse(task, **fields)


async def answer(exchange: Exchange, result: Json, work: Work[Json], model: str) -> None:
    tokens = work.num_tokens
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    await exchange.respond_json({**result, "model": model, "usage": usage})


def _embeddings(
    task: Embedding,
    input: object,
    encoding_format: object = "float",
    add_special_tokens: object = None,
    **options: object,
) -> Work[Json]:
    if encoding_format not in ("float", "base64"):
        raise InvalidRequestError(
            f"encoding_format must be float or base64, not {quote(encoding_format)}.",
            param="encoding_format",
        )

    def entry(vector: Floats) -> Json:
        if encoding_format == "base64":
            return {"object": "embedding", "embedding": _base64(vector)}
        # As Python's floats, many vectors would take four times the memory of their JSON.
        return {"object": "embedding", "embedding": Raw(json.encode(vector.tolist()))}

    return _listed(task.embed(_texts_or_ids(input, add_special_tokens), **options), entry)


def _classify(
    task: Classification, input: object, add_special_tokens: object = None, **options: object
) -> Work[Json]:
    return _listed(task.classify(_texts_or_ids(input, add_special_tokens), **options), _labelled)


def _zero_shot(task: ZeroShotTask, input: object, labels: object, **options: object) -> Work[Json]:
    inputs = _inputs(input, "input", allows_blank_half=True)
    if isinstance(task, Entailment) and isinstance(labels, list):
        _check_count(len(inputs.items) * len(labels), "pairs of a text and a label", "input")
    return _listed(task.choose(inputs, labels, **options), _labelled)


def _rerank(
    task: Reranking,
    query: object,
    documents: object,
    return_documents: object = None,
    **options: object,
) -> Work[Json]:
    echoes = check_flag("return_documents", return_documents, False)
    if "truncation" in options:  # Jina's name for it
        options.setdefault("truncate", options.pop("truncation"))
    texts = documents
    if isinstance(documents, list):
        texts = [each.get("text", each) if isinstance(each, dict) else each for each in documents]
    inputs = _inputs(texts, "documents")
    work = task.rank(query, inputs, **options)

    def result(ranked: Ranked) -> Json:
        index = ranked.index
        entry = {
            "index": index,
            "relevance_score": ranked.score,
            "truncated": work.truncated[index],
        }
        return {**entry, "document": {"text": inputs.items[index]}} if echoes else entry

    return work.then(
        lambda ranking: {"id": secrets.token_hex(12), "results": [*map(result, ranking)]}
    )


def _texts_or_ids(given: object, add_special_tokens: object) -> Inputs:
    specials = check_flag("add_special_tokens", add_special_tokens, True)
    return _inputs(given, "input")._replace(specials=specials)


def _inputs(given: object, name: str, *, allows_blank_half: bool = False) -> Inputs:
    if given == []:
        raise InvalidRequestError(f"{name} is empty.", param=name)
    if isinstance(given, list) and not isinstance(given[0], int):
        _check_count(len(given), "texts", name)
    return Inputs.of(given, name, allows_blank_half=allows_blank_half)


def _check_count(count: int, what: str, name: str) -> None:
    if count > limits.TEXTS:
        raise InvalidRequestError(
            f"The request has {count} {what}, and the limit is {limits.TEXTS}.", param=name
        )


def _listed(work: Work[Any], entry: Callable[[Any], Json]) -> Work[Json]:
    def listing(results: Any) -> Json:
        data = [
            {"index": index, **entry(result), "truncated": work.truncated[index]}
            for index, result in enumerate(results)
        ]
        return {"object": "list", "data": data}

    return work.then(listing)


def _labelled(labels: list[Label]) -> Json:
    return {"labels": [each._asdict() for each in labels]}


def _base64(vector: Floats) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


_TEXT = "The ferry left on time."
# A model's example is that of the first which it can answer.
ENDPOINTS = (
    Endpoint(
        "/v1/embeddings",
        Embedding,
        ("input",),
        ("encoding_format", "dimensions", "truncate", "add_special_tokens"),
        _embeddings,
        {"input": _TEXT},
    ),
    *(
        Endpoint(
            path,
            Reranking,
            ("query", "documents"),
            ("top_n", "return_documents", "truncate", "truncation"),
            _rerank,
            {"query": "What is a ferry?", "documents": ["A small bird.", "A boat for passengers."]},
        )
        for path in ("/v1/rerank", "/v2/rerank")
    ),
    Endpoint(
        "/v1/zero-shot",
        ZeroShotTask,
        ("input", "labels"),
        ("multi_label", "threshold", "max_length", "truncate", "hypothesis_template"),
        _zero_shot,
        {"input": _TEXT, "labels": ["travel", "cooking"]},
    ),
    Endpoint(
        "/v1/classify",
        Classification,
        ("input",),
        ("truncate", "add_special_tokens"),
        _classify,
        {"input": _TEXT},
    ),
)
