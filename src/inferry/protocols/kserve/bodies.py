"""The body of an HTTP `infer`: JSON, which raw tensors may follow."""

import math
import re
from contextlib import suppress
from typing import Any

import msgspec

from inferry.core.errors import InvalidRequestError, quote
from inferry.core.inference import Request, Response, TensorModel
from inferry.core.tensors import (
    DTYPES,
    Shape,
    Tensors,
    datatype_of,
    from_bytes,
    strings,
    tensor_error,
    to_bytes,
)
from inferry.protocols.json_documents import decode_document, encode_document
from inferry.protocols.json_tensors import PIECE_VALUES, decode_input, plain
from inferry.protocols.kserve import calls
from inferry.protocols.kserve.calls import Wanted
from inferry.protocols.kserve.shared_memory import SharedMemory

_Parameters = dict[str, str | bool | int | float] | None
_AS_JSON, _AS_BINARY = Wanted(), Wanted(is_binary=True)


class _InferInput(msgspec.Struct, gc=False):
    name: str
    datatype: str
    shape: Shape
    data: msgspec.Raw = msgspec.Raw()
    parameters: _Parameters = None


class _InferOutput(msgspec.Struct, gc=False):
    name: str
    parameters: _Parameters = None


class _InferBody(msgspec.Struct, gc=False):
    inputs: list[_InferInput]
    outputs: list[_InferOutput] | None = None
    id: str | None = None
    parameters: _Parameters = None


class _Named(msgspec.Struct, gc=False):
    name: str | None = None


class _Names(msgspec.Struct):
    inputs: list[_Named]


_BODY, _NAMES = msgspec.json.Decoder(_InferBody), msgspec.json.Decoder(_Names)


class ParsedBody(msgspec.Struct):
    model: TensorModel
    request: Request
    wanted: dict[str, Wanted]
    default: Wanted  # for the outputs of a request that lists none


def parse(
    model: TensorModel, body: bytes, json_bytes: int | None, memory: SharedMemory
) -> ParsedBody:
    """`json_bytes` is the Inference-Header-Content-Length."""
    if json_bytes == 0:
        return ParsedBody(model, Request(_lone_tensor(model, body)), {}, _AS_BINARY)
    if json_bytes is None:
        json_bytes = len(body)
    elif json_bytes > len(body):
        raise InvalidRequestError(
            f"Inference-Header-Content-Length is {json_bytes}, and the body has {len(body)} bytes."
        )
    head = _decode_head(body[:json_bytes])
    inputs: Tensors = {}
    end = json_bytes
    for each in head.inputs:
        name, datatype, shape = each.name, each.datatype, each.shape
        count = calls.check_input(model, inputs, name, datatype, shape)
        size = span = None
        if each.parameters:
            size, span = each.parameters.get("binary_data_size"), memory.span(name, each.parameters)
        if (size is not None) + (span is not None) + bool(each.data) != 1:
            raise tensor_error(name, "needs one of data, binary_data_size and shared_memory_region")
        if span:
            inputs[name] = calls.read_span(span, datatype, shape, count)
        elif size is None:
            inputs[name] = decode_input(model.inputs[name], each.data, datatype, count).reshape(
                shape
            )
        elif type(size) is int and 0 <= size <= len(body) - end:
            inputs[name] = from_bytes(name, datatype, shape, memoryview(body)[end : end + size])
            end += size
        else:
            raise tensor_error(
                name,
                f"has a binary_data_size of {quote(size)}, and {len(body) - end} bytes are left "
                "of the body, after the Inference-Header-Content-Length",
            )
    if end < len(body):
        last = f"the input {quote(head.inputs[-1].name)}" if head.inputs else "the JSON"
        raise InvalidRequestError(
            f"{len(body) - end} bytes of the body are left over after {last}."
        )
    if not (head.outputs or head.parameters):
        return ParsedBody(model, Request(inputs, (), head.id or ""), {}, _AS_JSON)
    wanted = {
        each.name: calls.read_wanted(model, each.name, each.parameters or {}, memory)
        for each in head.outputs or ()
    }
    parameters = head.parameters or {}
    request = calls.new_request(inputs, wanted, head.id or "", parameters)
    default = _AS_BINARY if parameters.get("binary_data_output") else _AS_JSON
    return ParsedBody(model, request, wanted, default)


def is_slow_to_render(parsed: ParsedBody, response: Response) -> bool:
    for name, array in response.outputs.items():
        if array.size > PIECE_VALUES:
            way = parsed.wanted.get(name, parsed.default)
            if way.classes or array.dtype.hasobject or not (way.is_binary or way.span):
                return True
    return False


def render(parsed: ParsedBody, response: Response) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if raw tensors follow."""
    model, request = parsed.model, parsed.request
    outputs, raw = [], []
    for name, array, way in calls.outputs_to_send(model, response, parsed.wanted, parsed.default):
        output: dict[str, Any] = {
            "name": name,
            "datatype": datatype_of(array),
            "shape": array.shape,
        }
        if way.span:
            output["parameters"] = way.span.write(to_bytes(array))
        elif way.is_binary:
            raw.append(to_bytes(array))
            output["parameters"] = {"binary_data_size": len(raw[-1])}
        else:
            output["data"] = plain(name, array.ravel())
        outputs.append(output)
    document: dict[str, Any] = {"id": request.id} if request.id else {}
    document["model_name"], document["model_version"] = model.name, model.version
    if response.parameters:
        document["parameters"] = response.parameters
    document["outputs"] = outputs
    head = encode_document(document)
    return (b"".join([head, *raw]), len(head)) if raw else (head, None)


def _decode_head(head: bytes) -> _InferBody:
    try:
        return decode_document(head, _BODY)  # type: ignore[no-any-return]
    except msgspec.ValidationError as error:
        subject = "The request"
        if place := re.search(r"\$\.inputs\[(\d+)\]", str(error)):
            with suppress(ValueError):
                culprit = decode_document(head, _NAMES).inputs[int(place[1])]
                subject = f"The input {quote(culprit.name)}"
        raise InvalidRequestError(f"{subject} is malformed: {error}.") from None


def _lone_tensor(model: TensorModel, body: bytes) -> Tensors:
    """The whole body is the model's one input, in a batch of one."""
    required = [spec for spec in model.inputs.values() if not spec.optional]
    shape = list(required[0].shape) if required else []
    if model.max_batch_size:
        shape[:1] = [1]
    if len(required) != 1 or shape.count(-1) > 1:
        raise InvalidRequestError(
            "With an Inference-Header-Content-Length of 0, the model must have one input, with at "
            "most one free dimension."
        )
    (spec,) = required
    name, datatype = spec.name, spec.datatype
    if datatype == "BYTES":
        return {name: strings([body], [1] * len(shape))}
    free = len(body) // (DTYPES[datatype].itemsize * abs(math.prod(shape)))
    shape = [free if size == -1 else size for size in shape]
    spec.check(datatype, tuple(shape))
    return {name: from_bytes(name, datatype, shape, body)}
