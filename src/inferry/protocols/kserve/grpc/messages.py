"""`ModelInferRequest` and `ModelInferResponse`."""

from collections.abc import Mapping, Sequence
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
from inferry.protocols.kserve.grpc.decoding import decode, decode_around, delimited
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
    """The parts of a `ModelInferResponse`."""
    tail = render(parsed, response, message := protos.ModelInferResponse())
    return [message.SerializeToString(), *tail]


def render(parsed: ParsedMessage, response: Response, message: Any) -> list[Buffer]:
    """Fills in the message. Large outputs aren't copied into it, and are returned to follow it."""
    model, request, wanted, _ = parsed
    message.model_name, message.model_version, message.id = model.name, model.version, request.id
    if response.parameters:
        _write_parameters(message, response.parameters)
    tail: list[Buffer] = []
    for name, array, way in calls.outputs_to_send(model, response, wanted, _PLAINLY):
        output = message.outputs.add(name=name, datatype=datatype_of(array), shape=array.shape)
        if way.span:
            _write_parameters(output, way.span.write(to_bytes(array)))
        is_large = array.nbytes > COPIED_BYTES and array.dtype.kind not in "OSUT"
        if is_large and not way.span:
            tail += delimited(_RAW_OUTPUTS, [array.ravel().view(np.uint8).data])
        elif tail:
            tail += delimited(_RAW_OUTPUTS, [b"" if way.span else to_bytes(array)])
        else:
            message.raw_output_contents.append(b"" if way.span else to_bytes(array))
    return tail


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
