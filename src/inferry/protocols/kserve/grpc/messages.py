"""`ModelInferRequest` and `ModelInferResponse`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from inferry.core.errors import InvalidRequestError
from inferry.core.inference import Request, Response, TensorModel
from inferry.core.tensors import (
    DTYPES,
    Array,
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
from inferry.protocols.kserve.grpc.decoding import decode
from inferry.protocols.kserve.service import Service
from inferry.repository import protos

_CONTENTS = {
    "BOOL": "bool_contents",
    "BYTES": "bytes_contents",
    **{f"INT{bits}": "int_contents" for bits in (8, 16, 32)},
    **{f"UINT{bits}": "uint_contents" for bits in (8, 16, 32)},
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64")},
}
_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_PLAINLY = Wanted()


class Asked(NamedTuple):
    model: TensorModel
    request: Request
    wanted: dict[str, Wanted]
    wants_empty_final: bool


def decode_request(content: bytes, service: Service) -> Any:
    return decode(protos.ModelInferRequest, content, service.rules.max_body_bytes)


def read_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    if not parameters:
        return {}
    fields = {name: parameters[name].ListFields() for name in parameters}
    return {name: given[0][1] for name, given in fields.items() if given}


def parse(message: Any, service: Service) -> Asked:
    model = service.model(message.model_name, message.model_version)
    inputs: Tensors = {}
    raw = list(message.raw_input_contents)[::-1]
    is_raw = bool(raw)
    for each in message.inputs:
        name, datatype, shape = each.name, each.datatype, tuple(each.shape)
        count = calls.check_input(model, inputs, name, datatype, shape)
        if span := service.memory.span(name, read_parameters(each.parameters)):
            inputs[name] = calls.read_span(span, datatype, shape, count)
        elif not is_raw:
            inputs[name] = _read_contents(name, datatype, shape, count, each.contents)
        elif raw and not each.contents.ListFields():
            inputs[name] = from_bytes(name, datatype, shape, raw.pop())
        else:
            raise tensor_error(name, "needs an entry in raw_input_contents, and then no contents")
    if raw:
        raise InvalidRequestError(f"raw_input_contents has {len(raw)} more entries than inputs.")
    wanted = {
        each.name: calls.read_wanted(
            model, each.name, read_parameters(each.parameters), service.memory
        )
        for each in message.outputs
    }
    parameters = read_parameters(message.parameters)
    request = calls.new_request(inputs, wanted, message.id, parameters)
    return Asked(model, request, wanted, parameters.get(calls.WANTS_EMPTY_FINAL, False))


def render(asked: Asked, response: Response, message: Any = None) -> Any:
    """Into `message`, if one is given."""
    model, request, wanted, _ = asked
    message = protos.ModelInferResponse() if message is None else message
    message.model_name, message.model_version, message.id = model.name, model.version, request.id
    _write_parameters(message, response.parameters)
    for name, array, way in calls.outputs_to_send(model, response, wanted, _PLAINLY):
        output = message.outputs.add(name=name, datatype=datatype_of(array), shape=array.shape)
        if way.span:
            _write_parameters(output, way.span.write(to_bytes(array)))
        message.raw_output_contents.append(b"" if way.span else to_bytes(array))
    return message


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
