"""TensorFlow Serving's REST API: a model's status and metadata, and `:predict`."""

import base64
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain, product
from typing import Any

import msgspec
import numpy as np

from inferry.core import limits
from inferry.core.errors import (
    InferryError,
    InvalidRequestError,
    UnsupportedError,
    WrongMethodError,
    quote,
)
from inferry.core.inference import TensorModel
from inferry.core.model import Model, State
from inferry.core.registry import Registry
from inferry.core.statistics import Duration
from inferry.core.tensors import Array, Tensors, TensorSpec, as_bytes, strings, tensor_error
from inferry.protocols import instances
from inferry.protocols.json_documents import (
    decode_document,
    decode_value,
    encode_document,
    encode_result,
)
from inferry.protocols.json_tensors import decode_input, plain, runs_of_rows
from inferry.protocols.kserve.service import Service
from inferry.protocols.openai.errors import error_json
from inferry.protocols.openai.routes import model_card
from inferry.transport.asgi import Exchange, HttpReply, by_size
from inferry.transport.routing import Handler, Route

Json = dict[str, Any]

SIGNATURE, METHOD_NAME = "serving_default", "tensorflow/serving/predict"

_WHICH_VERSION = ("/versions/{version}", "/version/{version}", "/labels/{version}", "")
_STATES = {State.LOADING: "LOADING", State.READY: "AVAILABLE", State.UNLOADED: "AVAILABLE"}
_TYPES = {"FP16": "HALF", "FP32": "FLOAT", "FP64": "DOUBLE", "BF16": "BFLOAT16", "BYTES": "STRING"}


class _PredictBody(msgspec.Struct):
    signature_name: str = ""
    instances: msgspec.Raw = msgspec.Raw()
    inputs: msgspec.Raw = msgspec.Raw()


_BODY = msgspec.json.Decoder(_PredictBody)
_ROWS, _NAMED = map(msgspec.json.Decoder, (list[msgspec.Raw], dict[str, msgspec.Raw]))


class TFServingProtocol:
    def __init__(self, service: Service) -> None:
        self._service = service
        actions: list[tuple[str, str, Handler]] = [
            ("POST", ":predict", self._predict),
            ("GET", "/metadata", self._show_metadata),
            ("*", ":classify", _refuse_unserved),
            ("*", ":regress", _refuse_unserved),
            ("GET", "", self._show_status),
        ]
        self.routes = [Route("GET", "/v1/models/", _ask_for_name)]
        for root in ("/v1/models/", "/v1/model/"):
            self.routes.append(Route("*", root, _ask_for_name, _refusal))
            for which, (methods, action, handler) in product(_WHICH_VERSION, actions):
                path = root + "{name:segments}" + which + action
                is_shared = path == "/v1/models/{name:segments}"
                self.routes.append(
                    Route(methods, path, handler, _shared_refusal if is_shared else _refusal)
                )

    async def _predict(self, exchange: Exchange, name: str, version: str = "") -> None:
        models, tally = self._service.models, self._service.item_requests
        models.resolve(name, version)  # an unknown model is refused before its body is read
        body = await exchange.read_body(self._service.options.max_body_bytes)
        async with models.lease(name, version, wait=exchange.unless_left) as model:
            answer = await exchange.unless_left(_predict(model, body, tally))
        await exchange.respond(200, answer, "application/json")

    async def _show_metadata(self, exchange: Exchange, name: str, version: str = "") -> None:
        await exchange.respond_json(_metadata(await self._service.loaded(name, version)))

    async def _show_status(self, exchange: Exchange, name: str, version: str = "") -> None:
        card = model_card(self._service.models.resolve(name, version))
        statuses = version_statuses(self._service.models, name, version)
        await exchange.respond_json({**card, "model_version_status": statuses})


def version_statuses(models: Registry, name: str, version: str) -> list[Json]:
    versions = [models.resolve(name, version)] if version else models.versions(name)
    return [_status(each) for each in reversed(versions)]


def signatures(model: TensorModel) -> dict[str, TensorModel]:
    return {model.signature_name or SIGNATURE: model, **model.other_signatures()}


def signature_named(model: TensorModel, name: str) -> TensorModel:
    """The default one is that which was loaded, whatever its name."""
    if name in ("", SIGNATURE):
        return model
    if name not in (known := signatures(model)):
        raise _no_signature(name, known)
    return known[name]


def _no_signature(name: str, known: Iterable[str]) -> InvalidRequestError:
    return InvalidRequestError(
        f"There is no signature {quote(name)}. There are: {', '.join(known)}."
    )


async def _ask_for_name(exchange: Exchange) -> None:
    raise InvalidRequestError(f"Name a model after {quote(exchange.path)}.")


async def _refuse_unserved(_: Exchange, **names: str) -> None:
    raise UnsupportedError(":classify and :regress aren't served. Use :predict.")


def _refusal(error: InferryError) -> HttpReply:
    return HttpReply.json({"error": str(error)}, error.status)


def _shared_refusal(error: InferryError) -> HttpReply:
    """OpenAI's clients also GET a model by its bare name, so there an error has their shape."""
    if isinstance(error, WrongMethodError):
        return _refusal(error)
    return HttpReply.json(error_json(error), error.status)


def _status(model: Model) -> Json:
    status = {"error_code": "UNKNOWN" if model.failure else "OK", "error_message": model.failure}
    return {"version": model.version, "state": _STATES.get(model.state, "END"), "status": status}


def _metadata(model: Model) -> Json:
    def described(specs: Mapping[str, TensorSpec]) -> Json:
        return {
            name: {
                "dtype": f"DT_{_TYPES.get(spec.datatype, spec.datatype)}",
                "tensor_shape": {
                    "dim": [{"size": str(size), "name": ""} for size in spec.shape],
                    "unknown_rank": False,
                },
                "name": f"{name}:0",
            }
            for name, spec in specs.items()
        }

    def defined(tensors: TensorModel | None) -> Json:
        return {
            "inputs": described(tensors.inputs if tensors else {}),
            "outputs": described(tensors.outputs if tensors else {}),
            "method_name": METHOD_NAME,
            "defaults": {},
        }

    tensors = model.offer(TensorModel) if model.capabilities else model.require(TensorModel)
    known = signatures(tensors).items() if tensors else [(SIGNATURE, None)]
    return {
        "model_spec": {"name": model.name, "signature_name": "", "version": model.version},
        "metadata": {"signature_def": {"signature_def": {x: defined(each) for x, each in known}}},
    }


async def _predict(model: Model, content: bytes, tally: Duration) -> bytes:
    body = await by_size(len(content), _read_body, content)
    key = "predictions" if body.instances else "outputs"
    if not (tensors := model.offer(TensorModel)):
        if body.signature_name not in ("", SIGNATURE):
            raise _no_signature(body.signature_name, [SIGNATURE])
        items = await by_size(len(content), _items, body.instances or body.inputs)
        answers = await instances.answer_items(model, items, tally)
        return encode_result({key: answers}, keeps_specials=True)
    tensors = signature_named(tensors, body.signature_name)
    inputs = await by_size(len(content), _read, tensors, body)
    if body.instances and tensors.platform == "inferry":
        outputs = await instances.infer_each(tensors, inputs)
    else:
        outputs = instances.unwrapped(tensors, await instances.infer(tensors, inputs))
    return await by_size(sum(array.nbytes for array in outputs.values()), _write, key, outputs)


def _read_body(content: bytes) -> _PredictBody:
    body: _PredictBody = _decode(
        content, _BODY, "The body must be an object with instances or inputs"
    )
    if bool(body.instances) == bool(body.inputs):
        raise InvalidRequestError("Give either instances or inputs.")
    return body


def _items(text: msgspec.Raw) -> list[Any]:
    with suppress(msgspec.ValidationError):
        if bytes(text).count(b",") >= limits.TEXTS and _one_too_many().decode(text):
            raise instances.too_many()
    return [_value(bytes(row)) for row in _rows(text)]


@cache
def _one_too_many() -> msgspec.json.Decoder[Any]:
    """It takes only a list that is over the limit, and skips the rest of it, building nothing."""
    places = [(f"place_{number}", msgspec.Raw) for number in range(limits.TEXTS + 1)]
    return msgspec.json.Decoder(msgspec.defstruct("Instances", places, array_like=True))


def _read(model: TensorModel, body: _PredictBody) -> Tensors:
    given = bytes(body.instances or body.inputs)
    if body.instances and _is_named(given.removeprefix(b"[").lstrip()):
        fault = "Every instance must be an object of inputs, or none"
        rows = [_decode(bytes(row), _NAMED, fault) for row in _rows(body.instances)]
        if any(row.keys() != rows[0].keys() for row in rows):
            raise InvalidRequestError(f"Every instance must have the inputs {quote([*rows[0]])}.")
        columns = {name: b"[%b]" % b",".join(row[name] for row in rows) for name in rows[0]}
    elif body.inputs and _is_named(given):
        named = _decode(given, _NAMED, "The inputs must be an object")
        columns = {name: bytes(data) for name, data in named.items()}
    elif body.instances and not re.match(rb"\[\s*[^\s\]]", given):
        raise InvalidRequestError("instances must be a list that isn't empty.")
    else:
        columns = {instances.sole_input(model): given}
    return {
        name: instances.fitted(model, name, _tensor(model.input_named(name), data))
        for name, data in columns.items()
    }


def _is_named(text: bytes) -> bool:
    return text.startswith(b"{") and not re.match(rb'\{\s*"b64"\s*:\s*"[^"]*"\s*\}', text)


def _rows(text: msgspec.Raw) -> list[msgspec.Raw]:
    rows: list[msgspec.Raw] = _decode(bytes(text), _ROWS, "The instances must be a list")
    if not rows:
        raise InvalidRequestError("instances must be a list that isn't empty.")
    return rows


def _tensor(spec: TensorSpec, data: bytes) -> Array:
    if spec.datatype != "BYTES" or b'"b64"' not in data:
        return decode_input(spec, msgspec.Raw(data))
    try:
        array = np.array(_value(data), dtype=object)
    except ValueError as error:
        raise tensor_error(spec.name, f"can't be read: {str(error).rstrip('.')}") from None
    elements = array.ravel().tolist()
    if not all(isinstance(each, str | bytes) for each in elements):
        raise tensor_error(spec.name, "must hold strings, in rows of one length")
    return strings(elements, array.shape)


def _value(text: bytes) -> Any:
    """With bytes for each `{"b64": ...}`."""

    def decoded(value: Any) -> Any:
        if isinstance(value, list):
            return [decoded(each) for each in value]
        if not isinstance(value, dict):
            return value
        if value.keys() != {"b64"}:
            return {name: decoded(each) for name, each in value.items()}
        try:
            return base64.b64decode("".join(value["b64"].split()), b"-_", validate=True)
        except (AttributeError, ValueError):
            raise InvalidRequestError(f"{quote(value['b64'])} is not base64.") from None

    value = decode_value(text)
    return decoded(value) if b'"b64"' in text else value


def _decode(text: bytes, decoder: msgspec.json.Decoder[Any], fault: str) -> Any:
    try:
        return decode_document(text, decoder)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"{fault}: {error}.") from None


def _write(key: str, outputs: Tensors) -> bytes:
    """A sole output loses its name."""
    lengths = {name: array.shape[:1] for name, array in outputs.items()}
    if key == "predictions" and (len(set(lengths.values())) > 1 or () in lengths.values()):
        raise InvalidRequestError(
            "The outputs don't share a first dimension, so they can't be rows. Send inputs, in "
            "place of instances."
        )
    if key == "predictions" and len(outputs) != 1:
        rows = zip(*(_rows_of(name, array) for name, array in outputs.items()), strict=True)
        return encode_document({key: [dict(zip(outputs, row, strict=True)) for row in rows]})
    columns = {name: _plain(name, array) for name, array in outputs.items()}
    return encode_document({key: columns.popitem()[1] if len(columns) == 1 else columns})


def _rows_of(name: str, array: Array) -> Iterable[Any]:
    if _is_binary(name, array):
        return list(_plain(name, array))
    return chain.from_iterable(runs_of_rows(name, array))


def _is_binary(name: str, array: Array) -> bool:
    return name.endswith("_bytes") and array.dtype.hasobject


def _plain(name: str, array: Array) -> Any:
    if not _is_binary(name, array):
        return plain(name, array)
    wrapped = [{"b64": base64.b64encode(as_bytes(each)).decode()} for each in array.flat]
    return np.array(wrapped, dtype=object).reshape(array.shape).tolist()
