"""TorchServe's inference API. A request is one instance, and its answer has no envelope."""

import asyncio
import uuid
from typing import Any

import msgspec

from inferry.batching.capability import ItemBatching
from inferry.core.data_urls import data_address
from inferry.core.errors import (
    InferryError,
    InvalidRequestError,
    NotFoundError,
    UnknownModelError,
    quote,
)
from inferry.core.inference import TensorModel
from inferry.core.model import Model
from inferry.core.statistics import Duration
from inferry.core.tensors import Array, Tensors, strings
from inferry.protocols import instances
from inferry.protocols.endpoints import model_named
from inferry.protocols.forms import Fields, read_fields
from inferry.protocols.json_documents import (
    decode_document,
    decode_value,
    encode_document,
    encode_result,
)
from inferry.protocols.json_tensors import decode_input, plain
from inferry.protocols.kserve.service import Service
from inferry.tasks.vision import ImageTask
from inferry.transport.asgi import Exchange, HttpReply, by_size
from inferry.transport.routing import Route

_NAMED = msgspec.json.Decoder(dict[str, msgspec.Raw])
_RAW = msgspec.json.Decoder(msgspec.Raw)
_JSON = "application/json"
_USUAL_FIELDS = ("data", "body")
_EXCEPTIONS = {
    400: "BadRequestException",
    404: "ModelNotFoundException",
    405: "MethodNotAllowedException",
    413: "BadRequestException",
    429: "ServiceUnavailableException",
    503: "ServiceUnavailableException",
}


class TorchServeProtocol:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes = [
            Route("GET", "/ping", self._ping, _refusal),
            Route("POST, PUT", "/predictions/{name:path}/", self._predict, _refusal),
            Route("POST, PUT", "/predictions/{name:path}", self._predict, _refusal),
            Route("POST, PUT", "/invocations", self._predict, _refusal),
            Route("POST, PUT", "/models/{name:segments}/invoke", self._predict, _refusal),
            Route("*", "/models/{rest:path}", _refuse_management, _refusal),
        ]

    async def _ping(self, exchange: Exchange) -> None:
        if self._service.is_ready():
            await exchange.respond_json({"status": "Healthy"})
        else:
            await exchange.respond_json({"status": "Unhealthy"}, 500)

    async def _predict(self, exchange: Exchange, name: str = "") -> None:
        name = name or exchange.query.get("model_name", "")
        name, version = self._find(name or model_named(self._service.models, None).name)
        body = await exchange.read_body(self._service.options.max_body_bytes)
        content_type = exchange.headers.get(b"content-type", b"").decode("latin-1")
        tally = self._service.item_requests
        async with self._service.models.lease(name, version, wait=exchange.unless_left) as model:
            result = await exchange.unless_left(_answer(model, body, content_type, tally))
        if isinstance(result, bytes):
            content, kind = result, "application/octet-stream"
        elif isinstance(result, str):
            content, kind = result.encode(errors="replace"), "text/plain; charset=utf-8"
        else:
            content, kind = bytes(result), _JSON
        headers = [
            (b"x-request-id", str(uuid.uuid4()).encode()),
            (b"x-content-type-options", b"nosniff"),
        ]
        await exchange.respond(200, content, kind, headers)

    def _find(self, path: str) -> tuple[str, str]:
        """Its name, which may hold a slash, and its version or label. TorchServe's 1.0 is our 1."""
        models, (name, _, version) = self._service.models, path.rpartition("/")
        try:
            return models.resolve(path).name, ""
        except UnknownModelError:
            if not (name and (version[:1].isdecimal() or name in models)):
                raise
        version = version.removesuffix(".0")
        return models.resolve(name, version).name, version


async def _refuse_management(_: Exchange, rest: str) -> None:
    raise NotFoundError("Under /models/ there is only NAME/invoke. /v2 manages models.")


def _refusal(error: InferryError) -> HttpReply:
    """As there, a full queue and a model's own failure are both 503."""
    status = 503 if error.status in (429, 500) else error.status
    kind = _EXCEPTIONS.get(error.status, "InternalServerException")
    return HttpReply.json({"code": status, "type": kind, "message": str(error)}, status)


async def _answer(model: Model, body: bytes, content_type: str, tally: Duration) -> Any:
    fields = await asyncio.to_thread(read_fields, body, content_type)
    if tensors := model.offer(TensorModel):
        return await _infer(tensors, await by_size(len(body), _tensors, tensors, fields))
    item = await by_size(len(body), _item, model, fields)
    result = (await instances.answer_items(model, [item], tally))[0]
    if isinstance(result, bytes | str):
        return result
    return msgspec.Raw(encode_result(result, keeps_specials=True))


def _item(model: Model, fields: Fields) -> Any:
    values = {name: _value(*field) for name, field in fields.items()}
    item = values.popitem()[1] if _is_unnamed(fields) else values
    if isinstance(item, bytes) and model.offer(ImageTask):
        return data_address(item)
    if isinstance(item, bytes) and not model.offer(ItemBatching):
        return _value(item, "text/plain")
    return item


def _is_unnamed(fields: Fields) -> bool:
    return len(fields) == 1 and next(iter(fields)) in _USUAL_FIELDS


def _value(content: bytes, media: str) -> Any:
    try:
        if media == _JSON:
            return decode_value(content)
        return content.decode() if media.startswith("text") else content
    except UnicodeDecodeError as error:
        raise InvalidRequestError(
            f"The body is not the {quote(media)} that it must be: {error}."
        ) from None


async def _infer(model: TensorModel, given: Tensors) -> Any:
    """An instance that comes without the batch dimension is answered without it."""
    rows = {name: instances.fitted(model, name, array[None]) for name, array in given.items()}
    is_one = all(model.inputs[name].fits(array.shape) for name, array in rows.items())
    inputs = (
        rows if is_one else {x: instances.fitted(model, x, array) for x, array in given.items()}
    )
    outputs = instances.unwrapped(model, await instances.infer(model, inputs))
    if is_one:
        outputs = {name: x[0, ...] if x.shape[:1] == (1,) else x for name, x in outputs.items()}
    return await by_size(sum(array.nbytes for array in outputs.values()), _result, outputs)


def _result(outputs: Tensors) -> Any:
    """A sole output loses its name, and a sole string its quotes."""
    if len(outputs) != 1:
        return msgspec.Raw(encode_document({x: plain(x, array) for x, array in outputs.items()}))
    name, array = outputs.popitem()
    if array.dtype.hasobject and array.size == 1 and isinstance(array.item(), bytes | str):
        return array.item()
    return msgspec.Raw(encode_document(plain(name, array)))


def _tensors(model: TensorModel, fields: Fields) -> Tensors:
    content, media = fields.get("body", (b"", ""))
    takes_strings = any(spec.datatype == "BYTES" for spec in model.inputs.values())
    if len(fields) == 1 and content.lstrip()[:1] == b"{" and (media == _JSON or not takes_strings):
        fields = {x: (bytes(data), _JSON) for x, data in decode_document(content, _NAMED).items()}
    if _is_unnamed(fields) and not fields.keys() <= model.inputs.keys():
        fields = {instances.sole_input(model): fields.popitem()[1]}
    return {name: _tensor(model, name, *field) for name, field in fields.items()}


def _tensor(model: TensorModel, name: str, content: bytes, media: str) -> Array:
    datatype = model.input_named(name).datatype
    if datatype == "BYTES" and media != _JSON:
        return strings([content], [])
    return decode_input(model.inputs[name], decode_document(content, _RAW))
