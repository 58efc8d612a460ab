"""What answers each method."""

from typing import Any

from inferry.core.errors import InvalidRequestError, TooLargeError, UnsupportedError, quote
from inferry.core.inference import Request, TensorModel
from inferry.core.tensors import Tensors, size_in_bytes, tensor_error
from inferry.protocols import instances
from inferry.protocols.kserve.grpc.decoding import decode
from inferry.protocols.kserve.service import Service
from inferry.protocols.tfserving import (
    METHOD_NAME,
    SIGNATURE,
    signature_named,
    signatures,
    version_statuses,
)
from inferry.protocols.tfserving_grpc.tensors import TYPES, read_tensor, shape_message, write_tensor
from inferry.repository.tfserving.protos import message_class
from inferry.transport.asgi import by_size

PACKAGE = "/tensorflow.serving."
PREDICT = f"{PACKAGE}PredictionService/Predict"

_STATES = {"LOADING": 20, "AVAILABLE": 30, "END": 50}
_CODES = {"OK": 0, "UNKNOWN": 2}


async def answer(service: Service, path: str, content: bytes) -> bytes:
    if path == PREDICT:
        return await _predict(service, content)
    if path == f"{PACKAGE}PredictionService/GetModelMetadata":
        response = await _metadata(service, _read("GetModelMetadataRequest", content))
    elif path == f"{PACKAGE}ModelService/GetModelStatus":
        response = _status(service, _read("GetModelStatusRequest", content).model_spec)
    else:
        raise UnsupportedError(
            f"{quote(path)} isn't served. Predict, GetModelMetadata and GetModelStatus are."
        )
    return bytes(response.SerializeToString())


async def _predict(service: Service, content: bytes) -> bytes:
    if len(content) > (most := service.options.max_body_bytes):
        raise TooLargeError(f"The limit for messages is {most} bytes. See --http-max-input-size.")
    with service.models.ledger.holding(len(content)):
        request = await by_size(
            len(content), decode, message_class("PredictRequest"), content, most
        )
        spec = request.model_spec
        async with service.models.lease(*_which(spec)) as leased:
            model = signature_named(leased.require(TensorModel), spec.signature_name)
            inputs = await by_size(len(content), _inputs, model, request, most)
            response = await model.sole_response(Request(inputs, list(request.output_filter)))
    outputs = instances.unwrapped(model, response.outputs)
    return await by_size(size_in_bytes(outputs), _prediction, model, outputs)


def _inputs(model: TensorModel, request: Any, most_bytes: int) -> Tensors:
    inputs: Tensors = {}
    for each in request.inputs:
        if each.name in inputs:
            raise tensor_error(each.name, "is given twice")
        array = read_tensor(model.input_named(each.name), each.contents, most_bytes)
        inputs[each.name] = instances.fitted(model, each.name, array)
        most_bytes -= array.nbytes
    return inputs


def _prediction(model: TensorModel, outputs: Tensors) -> bytes:
    response = message_class("PredictResponse")(model_spec=_spec(model))
    response.model_spec.signature_name = model.signature_name or SIGNATURE
    for name, array in outputs.items():
        write_tensor(array, response.outputs[name])
    return bytes(response.SerializeToString())


async def _metadata(service: Service, request: Any) -> Any:
    if set(request.metadata_field) != {"signature_def"}:
        raise InvalidRequestError('metadata_field must be ["signature_def"].')
    model = (await service.loaded(*_which(request.model_spec))).require(TensorModel)
    definitions = message_class("SignatureDefMap")()
    for name, signature in signatures(model).items():
        definition = definitions.signature_def[name]
        definition.method_name = METHOD_NAME
        for role in ("inputs", "outputs"):
            for spec in getattr(signature, role).values():
                info = getattr(definition, role)[spec.name]
                info.name, info.dtype = f"{spec.name}:0", TYPES[spec.datatype][0]
                info.tensor_shape.CopyFrom(shape_message(spec.shape))
    packed = {
        "type_url": "type.googleapis.com/tensorflow.serving.SignatureDefMap",
        "value": definitions.SerializeToString(),
    }
    kind = message_class("GetModelMetadataResponse")
    return kind(model_spec=_spec(model), metadata={"signature_def": packed})


def _status(service: Service, spec: Any) -> Any:
    response = message_class("GetModelStatusResponse")()
    for each in version_statuses(service.models, *_which(spec)):
        status = {**each["status"], "error_code": _CODES[each["status"]["error_code"]]}
        response.model_version_status.add(
            version=int(each["version"]), state=_STATES[each["state"]], status=status
        )
    return response


def _read(kind: str, content: bytes) -> Any:
    return decode(message_class(kind), content)


def _which(spec: Any) -> tuple[str, str]:
    """The name, and the version or its label."""
    if not spec.name:
        raise InvalidRequestError("Name a model in model_spec.name.")
    return spec.name, str(spec.version.value) if spec.HasField("version") else spec.version_label


def _spec(model: TensorModel) -> dict[str, Any]:
    return {"name": model.name, "version": {"value": int(model.version)}}
