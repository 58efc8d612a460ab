"""`generate` and `generate_stream`: a flat JSON object in, and the same out."""

import math
from typing import Any

import msgspec

from inferry.core.errors import InferryError, InvalidRequestError, quote
from inferry.core.inference import NO_MORE, Request, Response, TensorModel
from inferry.core.tensors import Array, TensorSpec, strings, tensor_error
from inferry.protocols.json_documents import decode_document, decode_value, encode_document
from inferry.protocols.json_tensors import decode_input, plain
from inferry.protocols.kserve.calls import new_request
from inferry.transport.asgi import EVENT_STREAM, STREAM_HEADERS, Exchange, by_size

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


async def generate(exchange: Exchange, model: TensorModel, body: bytes) -> None:
    request = await by_size(len(body), _parse, model, body)
    response = await exchange.unless_left(model.sole_response(request))
    await exchange.respond(200, await _render(model, request, response), "application/json")


async def generate_stream(exchange: Exchange, model: TensorModel, body: bytes) -> None:
    request = await by_size(len(body), _parse, model, body)
    request.prefers_pieces = True
    with model.stream(request) as stream, exchange.on_leaving(stream.fail):
        async for response in stream:
            try:
                event = None if response is NO_MORE else await _render(model, request, response)
            except InferryError as error:
                if exchange.status is None:
                    raise
                event = encode_document({"error": str(error)})
            if exchange.status is None:  # the first response decides it
                await exchange.begin(200, EVENT_STREAM, STREAM_HEADERS)
            await exchange.write(b"data: %b\n\n" % event if event else b"", last=response.is_last)


def _parse(model: TensorModel, body: bytes) -> Request:
    try:
        fields = decode_document(body, _FIELDS)
        if "parameters" in fields and "parameters" not in model.inputs:
            fields = decode_document(bytes(fields.pop("parameters")), _FIELDS) | fields
    except msgspec.ValidationError:
        raise InvalidRequestError("The body and its parameters must be JSON objects.") from None
    inputs, parameters = {}, {}
    for name, value in fields.items():
        if name in model.inputs:
            inputs[name] = _tensor(model.inputs[name], value)
            continue
        try:
            parameters[name] = decode_value(bytes(value))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"The parameter {quote(name)} is wrong. {error}") from None
    return new_request(inputs, (), str(parameters.pop("id", "")), parameters)


def _tensor(spec: TensorSpec, value: msgspec.Raw) -> Array:
    """Unless its nesting gives its shape, the last free dimension takes all that there is."""
    if spec.datatype == "BYTES" and bytes(value).startswith(b"{"):
        array = strings([bytes(value)], [])
    else:
        array = decode_input(spec, value)
    if spec.fits(array.shape):
        return array
    shape = list(map(abs, spec.shape))
    if free := [axis for axis, size in enumerate(spec.shape) if size == -1]:
        shape[free[-1]] = array.size // math.prod(shape)
    if math.prod(shape) != array.size:
        raise tensor_error(
            spec.name, f"has {array.size} values, which don't fill {list(spec.shape)}"
        )
    return array.reshape(shape)


async def _render(model: TensorModel, request: Request, response: Response) -> bytes:
    if response.error:
        raise response.error
    size = sum(array.nbytes for array in response.outputs.values())
    return await by_size(size, _document, model, request, response)


def _document(model: TensorModel, request: Request, response: Response) -> bytes:
    document: dict[str, Any] = {"id": request.id} if request.id else {}
    document |= {"model_name": model.name, "model_version": model.version, **response.parameters}
    for name, array in response.outputs.items():
        values = plain(name, array.ravel())
        document[name] = values[0] if array.size == 1 else values
    return encode_document(document)
