"""`ModelInferRequest` and `ModelInferResponse`."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from inferry.core.errors import InvalidRequestError
from inferry.core.inference import Request, Response, TensorModel
from inferry.core.tensors import (
    DTYPES,
    Array,
    Buffer,
    Shape,
    Tensors,
    datatype_of,
    from_bytes,
    strings,
    tensor_error,
    to_bytes,
)
from inferry.protocols.kserve import calls
from inferry.protocols.kserve.calls import Wanted
from inferry.protocols.kserve.grpc.decoding import decode, decode_around, field_head
from inferry.protocols.kserve.service import Service
from inferry.repository import protos
from inferry.transport.grpc import COPIED_BYTES

_RAW_INPUTS, _RAW_OUTPUTS = 7, 6  # their fields' numbers
_CONTENTS = {
    "BOOL": "bool_contents",
    "BYTES": "bytes_contents",
    **{f"INT{bits}": "int_contents" for bits in (8, 16, 32)},
    **{f"UINT{bits}": "uint_contents" for bits in (8, 16, 32)},
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64")},
}
_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_PLAINLY = Wanted()


class ParsedMessage(NamedTuple):
    model: TensorModel
    request: Request
    wanted: dict[str, Wanted]
    wants_empty_final: bool


def decode_request(content: Buffer, service: Service) -> tuple[Any, Sequence[Buffer]]:
    """The message, and its raw_input_contents. Large ones stay where they are."""
    kind, most = protos.ModelInferRequest, service.options.max_body_bytes
    if len(content) > COPIED_BYTES:
        return decode_around(kind, _RAW_INPUTS, memoryview(content), most)
    message = decode(kind, bytes(content), most)
    return message, message.raw_input_contents


def read_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    if not parameters:
        return {}
    fields = {name: parameters[name].ListFields() for name in parameters}
    return {name: given[0][1] for name, given in fields.items() if given}


def parse(message: Any, raw_contents: Sequence[Buffer], service: Service) -> ParsedMessage:
    """Repeated fields are sliced, since protobuf ends each iteration with a costly exception."""
    model = service.model(message.model_name, message.model_version)
    inputs: Tensors = {}
    raw = list(raw_contents[::-1])
    is_raw = bool(raw)
    for each in message.inputs[:]:
        name, datatype, shape = each.name, each.datatype, tuple(each.shape[:])
        count = calls.check_input(model, inputs, name, datatype, shape)
        given = each.parameters
        if given and (span := service.memory.span(name, read_parameters(given))):
            inputs[name] = calls.read_span(span, datatype, shape, count)
        elif not is_raw:
            inputs[name] = _read_contents(name, datatype, shape, count, each.contents)
        elif raw and not (each.HasField("contents") and each.contents.ListFields()):
            inputs[name] = from_bytes(name, datatype, shape, raw.pop())
        else:
            raise tensor_error(name, "needs an entry in raw_input_contents, and then no contents")
    if raw:
        raise InvalidRequestError(f"raw_input_contents has {len(raw)} more entries than inputs.")
    wanted = {
        each.name: calls.read_wanted(
            model, each.name, read_parameters(each.parameters), service.memory
        )
        for each in message.outputs[:]
    }
    parameters = read_parameters(message.parameters)
    request = calls.new_request(inputs, wanted, message.id, parameters)
    return ParsedMessage(model, request, wanted, parameters.get(calls.WANTS_EMPTY_FINAL, False))


def encode(parsed: ParsedMessage, response: Response) -> list[Buffer]:
    """The parts of a `ModelInferResponse`. Large outputs aren't copied, and are parts of their own.

    Messages that follow one another are read as one, so what requests share is encoded only once.
    """
    model, request, wanted, _ = parsed
    head = bytearray(_identity(model.name, model.version))
    if request.id or response.parameters:
        message = protos.ModelInferResponse(id=request.id)
        _write_parameters(message, response.parameters)
        head += message.SerializeToString()
    tail: list[Buffer] = []
    for name, array, way in calls.outputs_to_send(model, response, wanted, _PLAINLY):
        content: Buffer = b""
        place: Mapping[str, Any] = {}
        if way.span:
            place = way.span.write(to_bytes(array))
        elif array.nbytes > COPIED_BYTES and array.dtype.kind not in "OSUT":
            content = array.ravel().view(np.uint8).data
        else:
            content = to_bytes(array)
        head += _output(name, datatype_of(array), array.shape, *place.items())
        if tail or len(content) > COPIED_BYTES:
            tail += field_head(_RAW_OUTPUTS, len(content)), content
        else:
            head += field_head(_RAW_OUTPUTS, len(content)) + content
    return [head, *tail]


@lru_cache(256)
def _identity(model: str, version: str) -> bytes:
    message = protos.ModelInferResponse(model_name=model, model_version=version)
    return bytes(message.SerializeToString())


@lru_cache(1024)
def _output(name: str, datatype: str, shape: Shape, *parameters: tuple[str, Any]) -> bytes:
    message = protos.ModelInferResponse()
    output = message.outputs.add(name=name, datatype=datatype, shape=shape)
    _write_parameters(output, dict(parameters))
    return bytes(message.SerializeToString())


def _write_parameters(message: Any, parameters: Mapping[str, Any]) -> None:
    for name, value in parameters.items():
        setattr(message.parameters[name], _FIELDS[type(value)], value)


def _read_contents(name: str, datatype: str, shape: Shape, count: int, contents: Any) -> Array:
    if datatype not in _CONTENTS:
        raise tensor_error(name, f"is {datatype}, which can only go in raw_input_contents")
    values = getattr(contents, _CONTENTS[datatype])
    if len(values) != count:
        fault = f"has {len(values)} values in {_CONTENTS[datatype]}, and its shape needs {count}"
        raise tensor_error(name, fault)
    if datatype == "BYTES":
        return strings(list(values), shape)
    dtype = DTYPES[datatype]
    if dtype.kind in "iu" and dtype.itemsize < 4 and count:
        span = np.iinfo(dtype)
        if min(values) < span.min or max(values) > span.max:
            raise tensor_error(name, f"holds a number that is out of the range of {datatype}")
    return np.fromiter(values, dtype, count).reshape(shape)
