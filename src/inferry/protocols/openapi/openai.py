"""OpenAI's routes, Cohere's rerank, and two in their style for classifiers."""

from inferry.core import limits
from inferry.core.generation import OPTION_NAMES
from inferry.protocols.openai.encoders import ENDPOINTS
from inferry.protocols.openapi.vocabulary import (
    BOOLEAN,
    EVENTS,
    INTEGER,
    NULL,
    NUMBER,
    OBJECT,
    STRING,
    Operation,
    Schema,
    array,
    either,
    named,
    one_of,
    record,
)

TAG, ERROR = "OpenAI", named("Error")

_TEXT = either(STRING, array(INTEGER))
# Of every field that a request may have. Which route has which is taken from their parsers.
_FIELDS: dict[str, Schema] = {
    **dict.fromkeys(["max_tokens", "min_tokens", "top_k", "seed", "n", "num_beams"], INTEGER),
    **dict.fromkeys(["logprobs", "no_repeat_ngram_size"], INTEGER),
    **dict.fromkeys(["dimensions", "top_n", "max_length"], INTEGER),
    **dict.fromkeys(["temperature", "top_p", "min_p", "threshold", "length_penalty"], NUMBER),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "repetition_penalty"], NUMBER),
    **dict.fromkeys(["ignore_eos", "truncate", "truncation"], BOOLEAN),
    **dict.fromkeys(["multi_label", "return_documents", "add_special_tokens"], BOOLEAN),
    "early_stopping": either(BOOLEAN, one_of("never")),
    "logit_bias": {**OBJECT, "additionalProperties": NUMBER},
    "stop": either(STRING, {**array(STRING), "maxItems": limits.STOP_STRINGS}),
    "input": either(_TEXT, array(either(_TEXT, {**array(_TEXT), "description": "A pair"}))),
    "encoding_format": one_of("float", "base64"),
    "query": _TEXT,
    "documents": array(either(_TEXT, record({"text": STRING}))),
    "labels": {**array(STRING), "minItems": 1, "maxItems": limits.LABELS},
    "hypothesis_template": STRING,
}
_MODEL = {**STRING, "description": "May be left out if the server has only one."}
_GENERATING = {name: _FIELDS[name] for name in OPTION_NAMES} | {
    "model": _MODEL,
    "stream": BOOLEAN,
    "stream_options": record({}, include_usage=BOOLEAN),
}
_USAGE = record({"prompt_tokens": INTEGER, "total_tokens": INTEGER}, completion_tokens=INTEGER)


def _completion(**content: Schema) -> Schema:
    ending = {"finish_reason": one_of("stop", "length"), "logprobs": either(OBJECT, NULL)}
    choices = array(record({"index": INTEGER, **content, **ending}))
    head = {"id": STRING, "object": STRING, "created": INTEGER, "model": STRING}
    return record({**head, "choices": choices, "usage": _USAGE})


def _listing(key: str, **fields: Schema) -> Schema:
    entries = array(record({"index": INTEGER, **fields, "truncated": BOOLEAN}))
    return record({key: entries, "model": STRING, "usage": _USAGE})


_OR_NULL = either(STRING, NULL)
SCHEMAS = {
    "Error": record(
        {"error": record({"message": STRING, "type": STRING, "param": _OR_NULL, "code": _OR_NULL})}
    ),
    "Message": record(
        {
            "role": one_of("system", "developer", "user", "assistant"),
            "content": either(STRING, array(record({"type": one_of("text"), "text": STRING}))),
        }
    ),
    "Model": record({"id": STRING, "object": STRING, "created": INTEGER, "state": STRING}),
    "ChatCompletion": _completion(message=named("Message")),
    "Completion": _completion(text=STRING),
    "Embeddings": _listing("data", embedding=either(array(NUMBER), STRING)),
    "Labels": _listing("data", labels=array(record({"label": STRING, "score": NUMBER}))),
    "Ranking": _listing("results", relevance_score=NUMBER),
}
_ENCODING = {
    "embeddings": ("Embed texts", "Embeddings"),
    "rerank": ("Order documents by how well they answer a query", "Ranking"),
    "zero-shot": ("Classify texts by the labels given", "Labels"),
    "classify": ("Classify texts by the model's own labels", "Labels"),
}
_CHAT = {"logprobs": BOOLEAN, "top_logprobs": INTEGER, "max_completion_tokens": INTEGER}

OPERATIONS = [
    Operation(
        "POST",
        "/v1/chat/completions",
        "Reply to messages",
        record({"messages": array(named("Message"))}, **_GENERATING | _CHAT),
        named("ChatCompletion"),
        other_answers=(EVENTS,),
    ),
    Operation(
        "POST",
        "/v1/completions",
        "Continue prompts",
        record({"prompt": either(_TEXT, array(_TEXT))}, **_GENERATING, echo=BOOLEAN),
        named("Completion"),
        other_answers=(EVENTS,),
    ),
    *(
        Operation(
            "POST",
            each.path,
            summary,
            record(
                {name: _FIELDS[name] for name in each.required},
                **{name: _FIELDS[name] for name in each.optional},
                model=_MODEL,
            )
            | {"examples": [each.example]},
            named(answer),
        )
        for each in ENDPOINTS
        for summary, answer in [_ENCODING[each.path.rpartition("/")[2]]]
    ),
    Operation(
        "GET", "/v1/models", "List the models", None, record({"data": array(named("Model"))})
    ),
    Operation("GET", "/v1/models/{model}", "Describe a model", None, named("Model")),
]
