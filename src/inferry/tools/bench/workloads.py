"""Finding out what a server serves, and making requests that it will take."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import msgspec
import numpy as np

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, quote
from inferry.core.tensors import DTYPES, Array, Shape, strings, to_bytes
from inferry.tools.bench.client import ClientConnection, RefusedError

# Each is one token to most models.
_WORDS = (
    "the a of and to in is was for on with at by from water river boat ship port island morning "
    "people cars long slow old new small large white blue green north south left right time day"
)
_GENERATING = ("/v1/chat/completions", "/v1/completions")
_VARIETY, _VARIETY_BYTES = 64, 64 << 20  # of tensor requests, which are made beforehand


@dataclass(frozen=True)
class Wishes:
    model: str | None = None
    protocol: str | None = None
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    prompt_words: int = 32
    max_tokens: int = 32


class Workload(NamedTuple):
    model: str
    route: str
    description: str
    next_request: Callable[[], bytes]

    @property
    def streams(self) -> bool:
        return self.route in _GENERATING


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]


async def discover(server: ClientConnection, wishes: Wishes) -> Workload:
    """A model that answers by both protocols is taken by OpenAI's."""
    refusals: list[str] = []
    if wishes.protocol != "v2" and not wishes.shapes:
        names = _names(_listed(await server.json("/v1/models"), "data"), "id")
        if names:
            name = _choose(names, wishes.model)
            if workload := await _probe(server, name, wishes, refusals):
                return workload
    if wishes.protocol != "openai":
        names = [] if wishes.model else _names(await server.json("/v2/repository/index", b"{}"))
        if names or wishes.model:
            name = _choose(names, wishes.model)
            if isinstance(metadata := await server.json(f"/v2/models/{name}"), dict):
                return await _tensors(server, name, metadata, wishes)
            refusals.append(f"/v2/models/{name} tells nothing of it")
    raise InvalidRequestError(
        "Found no model to load. "
        + ("; ".join(dict.fromkeys(refusals)) or "If the server lists none, name one with --model.")
    )


def _listed(document: object, key: str) -> list[object]:
    """Another's server may answer anything."""
    value = document.get(key) if isinstance(document, dict) else None
    return value if isinstance(value, list) else []


def _names(listing: object, key: str = "name") -> list[str]:
    entries = listing if isinstance(listing, list) else []
    return list({str(each[key]): 0 for each in entries if isinstance(each, dict) and key in each})


def _choose(names: list[str], wanted: str | None) -> str:
    if wanted is None and len(names) > 1:
        raise InvalidRequestError(f"Choose a --model. The server has: {', '.join(names)}.")
    return wanted or names[0]


async def _probe(
    server: ClientConnection, name: str, wishes: Wishes, refusals: list[str]
) -> Workload | None:
    """OpenAI's list doesn't say what a model does, so each route is tried in turn."""
    rng, words = random.Random(), _WORDS.split()

    def text() -> str:  # never the same twice, or a cache of prefixes would be what is measured
        return " ".join(rng.choices(words, k=wishes.prompt_words))

    options: dict[str, Any] = {"max_tokens": wishes.max_tokens, "temperature": 0, "stream": True}
    options["stream_options"] = {"include_usage": True}
    bodies: list[tuple[str, Callable[[], dict[str, Any]]]] = []
    for extra in ({**options, "ignore_eos": True}, options):  # not every server knows that one
        bodies += [
            (_GENERATING[0], partial(_chat, text, extra)),
            (_GENERATING[1], partial(_completion, text, extra)),
        ]
    bodies += [
        ("/v1/embeddings", lambda: {"input": text()}),
        ("/v1/rerank", lambda: {"query": "a boat", "documents": [text()]}),
        ("/v1/zero-shot", lambda: {"input": text(), "labels": ["travel", "cooking"]}),
        ("/v1/classify", lambda: {"input": text()}),
    ]

    def request(route: str, body: Callable[[], dict[str, Any]]) -> bytes:
        return server.address.request(route, msgspec.json.encode({"model": name, **body()}))

    for route, body in bodies:
        try:
            await server.send(request(route, body))
        except RefusedError as error:
            if error.status not in (400, 404, 405, 422, 501):
                raise
            refusals.append(str(error))
            continue
        description = f"{wishes.prompt_words} words in"
        if route in _GENERATING:
            description += (
                f", {'up to ' * ('ignore_eos' not in body())}{wishes.max_tokens} tokens out"
            )
        return Workload(name, route, description, partial(request, route, body))
    return None


def _chat(text: Callable[[], str], options: dict[str, Any]) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text()}], **options}


def _completion(text: Callable[[], str], options: dict[str, Any]) -> dict[str, Any]:
    return {"prompt": text(), **options}


async def _tensors(
    server: ClientConnection, name: str, metadata: dict[str, Any], wishes: Wishes
) -> Workload:
    try:
        specs = msgspec.convert(metadata.get("inputs"), list[_Input])
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"The model's metadata has no usable inputs: {error}.") from None
    if unknown := wishes.shapes.keys() - {spec.name for spec in specs}:
        known = ", ".join(spec.name for spec in specs)
        raise InvalidRequestError(f"There is no input {quote(min(unknown))}. There are: {known}.")
    declared = _listed(await server.json(f"/v2/models/{name}/config"), "input")
    optional = _names([x for x in declared if isinstance(x, dict) and x.get("optional")])
    needed = [spec for spec in specs if spec.name not in optional or spec.name in wishes.shapes]
    specs = needed or specs
    for spec in specs:
        spec.shape = list(wishes.shapes.get(spec.name) or map(abs, spec.shape))
        if spec.datatype not in DTYPES or math.prod(spec.shape) > limits.TENSOR_BODY_BYTES:
            raise InvalidRequestError(f"Can't make {spec.shape} of {quote(spec.datatype)}.")
    is_binary = "binary_tensor_data" in _listed(await server.json("/v2"), "extensions")
    route, rng = f"/v2/models/{name}/infer", np.random.default_rng(0)

    def request() -> bytes:
        arrays = [_random(spec, rng) for spec in specs]
        return server.address.request(route, *_infer_body(specs, arrays, is_binary=is_binary))

    requests = [request()]
    requests += [request() for _ in range(1, min(_VARIETY, _VARIETY_BYTES // len(requests[0])))]
    description = ", ".join(f"{spec.name} {spec.datatype} {spec.shape}" for spec in specs)
    description += ", as raw bytes" if is_binary else ", as JSON"
    try:
        await server.send(requests[0])
    except RefusedError as error:
        raise RefusedError(f"Sent {description}, and got {error} See --shape.") from None
    return Workload(name, route, description, cycle(requests).__next__)


def _random(spec: _Input, rng: np.random.Generator) -> Array:
    """Integers are 1, which is in range for any table and leaves no mask empty."""
    if spec.datatype == "BYTES":
        return strings(rng.choice(_WORDS.split(), math.prod(spec.shape)).tolist(), spec.shape)
    dtype = DTYPES[spec.datatype]
    values = np.ones(spec.shape) if dtype.kind in "biu" else rng.random(spec.shape)
    return np.asarray(values).astype(dtype)


def _infer_body(
    specs: list[_Input], arrays: list[Array], *, is_binary: bool
) -> tuple[bytes, int | None]:
    heads = map(msgspec.structs.asdict, specs)
    if not is_binary:
        inputs = [{**h, "data": a.ravel().tolist()} for h, a in zip(heads, arrays, strict=True)]
        return msgspec.json.encode({"inputs": inputs}), None
    raw = list(map(to_bytes, arrays))
    sizes = ({"parameters": {"binary_data_size": len(each)}} for each in raw)
    inputs = [head | size for head, size in zip(heads, sizes, strict=True)]
    document = msgspec.json.encode({"inputs": inputs, "parameters": {"binary_data_output": True}})
    return b"".join([document, *raw]), len(document)
