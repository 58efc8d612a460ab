"""The APIs for text. Their requests' schemas come from the Structs that read them."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec

from inferry.core.bodies import Body
from inferry.protocols.endpoints import Api
from inferry.protocols.openai import audio
from inferry.protocols.openapi.vocabulary import (
    ANYTHING,
    BOOLEAN,
    EVENTS,
    INTEGER,
    NULL,
    NUMBER,
    OBJECT,
    STRING,
    ApiOperation,
    Schema,
    array,
    either,
    named,
    one_of,
    record,
)

_USAGE = record({"prompt_tokens": INTEGER, "total_tokens": INTEGER}, completion_tokens=INTEGER)


def _completion(**content: Schema) -> Schema:
    ending = {
        "finish_reason": one_of("stop", "length", "tool_calls"),
        "logprobs": either(OBJECT, NULL),
    }
    choices = array(record({"index": INTEGER, **content, **ending}))
    head = {"id": STRING, "object": STRING, "created": INTEGER, "model": STRING}
    return record({**head, "choices": choices, "usage": _USAGE})


def _listing(key: str, **fields: Schema) -> Schema:
    entries = array(record({"index": INTEGER, **fields, "truncated": BOOLEAN}))
    return record({key: entries, "model": STRING, "usage": _USAGE})


_SPAN = {"label": STRING, "score": NUMBER, "start": INTEGER, "end": INTEGER, "text": STRING}
_OR_NULL = either(STRING, NULL)
_SCHEMAS = {
    "Error": record(
        {"error": record({"message": STRING, "type": STRING, "param": _OR_NULL, "code": _OR_NULL})}
    ),
    "Model": record({"id": STRING, "object": STRING, "created": INTEGER, "state": STRING}),
    "ChatCompletion": _completion(message=named("ChatMessage")),
    "Completion": _completion(text=STRING),
    "Embeddings": _listing("data", embedding=either(array(NUMBER), STRING)),
    "Labels": _listing("data", labels=array(record({"label": STRING, "score": NUMBER}))),
    "Spans": _listing("data", spans=array(record(_SPAN))),
    "Ranking": _listing("results", relevance_score=NUMBER),
}
_VECTORS, _LINES = array(array(NUMBER)), "application/x-ndjson"
# What a path answers, if not just some object, and the type of its stream.
_ANSWERS: dict[str, tuple[Any, ...]] = {
    "/v1/chat/completions": (named("ChatCompletion"), EVENTS),
    "/v1/completions": (named("Completion"), EVENTS),
    "/v1/responses": (record({"id": STRING, "status": STRING, "output": array(OBJECT)}), EVENTS),
    "/v1/messages": (
        record({"id": STRING, "content": array(OBJECT), "stop_reason": STRING}),
        EVENTS,
    ),
    "/v1/messages/count_tokens": (record({"input_tokens": INTEGER}),),
    "/v1/embeddings": (named("Embeddings"),),
    **dict.fromkeys(["/v1/rerank", "/v2/rerank"], (named("Ranking"),)),
    **dict.fromkeys(["/v1/zero-shot", "/v1/classify"], (named("Labels"),)),
    "/v1/tag": (named("Spans"),),
    "/api/chat": (record({"message": OBJECT, "done": BOOLEAN}), _LINES),
    "/api/generate": (record({"response": STRING, "done": BOOLEAN}), _LINES),
    "/api/embed": (record({"embeddings": _VECTORS}),),
    "/embed": (_VECTORS,),
    **dict.fromkeys(["/predict", "/"], (array(ANYTHING),)),
    **dict.fromkeys(["/rerank", "/tokenize"], (either(array(ANYTHING), OBJECT),)),
}
_MODELS = record({"models": array(OBJECT)})
_OTHERS = {
    "OpenAI": [
        ApiOperation(
            "GET", "/v1/models", "List the models", None, record({"data": array(named("Model"))})
        ),
        ApiOperation("GET", "/v1/models/{model}", "Describe a model", None, named("Model")),
        ApiOperation("GET", "/v1/responses/{id}", "Fetch a response", None, OBJECT),
        ApiOperation("DELETE", "/v1/responses/{id}", "Forget a response", None, OBJECT),
        *(
            ApiOperation(
                "POST",
                path,
                f"{task.title()} speech",
                record({"file": STRING}, model=STRING, language=STRING, prompt=STRING),
                record({"text": STRING}),
                other_bodies=("multipart/form-data",),
                other_answers=(EVENTS, "text/plain", "text/vtt"),
            )
            for task, path in audio.PATHS.items()
        ),
    ],
    "Ollama": [
        ApiOperation("GET", "/api/tags", "List the models", None, _MODELS),
        ApiOperation("GET", "/api/ps", "List the loaded models", None, _MODELS),
        ApiOperation("GET", "/api/version", "The version of the API", None, OBJECT),
    ],
    "Text Embeddings Inference": [
        ApiOperation("GET", "/info", "Describe an encoder", None, OBJECT)
    ],
}


def error_of(api: Api) -> Schema:
    is_openai = api.name in ("OpenAI", "Tokens")
    return named("Error") if is_openai else record({"error": either(STRING, OBJECT)})


def schemas(apis: Sequence[Api]) -> dict[str, Schema]:
    requests: list[type[Body]] = [each.request for api in apis for each in api.endpoints]
    _, found = msgspec.json.schema_components(requests, ref_template=named("{name}")["$ref"])
    for request in requests:
        fields: dict[str, Any] = found[request.__name__]["properties"]
        fields |= {name: fields[own] for name, own in request.aliases.items()}
        others: dict[str, Schema] = {name: {"description": "A hint"} for name in request.hints}
        others |= {name: {"enum": [*off]} for name, off in request.unsupported.items()}
        fields |= {name: each for name, each in others.items() if name not in fields}
    return found | _SCHEMAS


def operations(api: Api) -> Iterator[ApiOperation]:
    for path, run in groupby(api.endpoints, lambda each: each.path):
        first, *others = run
        body = named(first.request.__name__)
        body = either(body, *(named(x.request.__name__) for x in others)) if others else body
        answer, *streams = _ANSWERS.get(path, (OBJECT,))
        example = {"examples": [first.example]} if first.example else {}
        yield ApiOperation(
            "POST", path, first.summary, body | example, answer, other_answers=(*streams,)
        )
    yield from _OTHERS.get(api.name, ())
