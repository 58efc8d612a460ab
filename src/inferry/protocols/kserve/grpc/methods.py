"""Every method but inference."""

from typing import Any

from google.protobuf.json_format import ParseDict

from inferry.core.errors import UnsupportedError, quote
from inferry.protocols.kserve.grpc.decoding import decode
from inferry.protocols.kserve.grpc.messages import read_parameters
from inferry.protocols.kserve.service import NO_CUDA_MEMORY, NO_SETTINGS, Json, Service
from inferry.protocols.tfserving_grpc import methods as tfserving
from inferry.repository import protos

SERVICE = "/inference.GRPCInferenceService/"

# A `grpc.health.v1.HealthCheckResponse`, whose one field is its status.
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"


async def answer(service: Service, path: str, content: bytes) -> bytes:
    if path == "/grpc.health.v1.Health/Check":
        return _SERVING if service.is_ready() else _NOT_SERVING
    if path.startswith(tfserving.PACKAGE):
        return await tfserving.answer(service, path, content)
    method = path.removeprefix(SERVICE)
    if method not in protos.METHODS:
        raise UnsupportedError(f"There is no method {quote(path)}.")
    request = decode(protos.message_class(f"{method}Request"), content)
    response = protos.message_class(f"{method}Response")()
    ParseDict(await _fields(service, method, request) or {}, response)
    return bytes(response.SerializeToString())


async def _fields(service: Service, method: str, request: Any) -> Json | None:
    match method:
        case "ServerLive":
            return {"live": True}
        case "ServerReady":
            return {"ready": service.is_ready()}
        case "ServerMetadata":
            return service.server_metadata()
        case "ModelReady":
            return {"ready": service.is_model_ready(request.name, request.version)}
        case "ModelMetadata":
            return await service.model_metadata(request.name, request.version)
        case "ModelConfig":
            return {"config": await service.model_config(request.name, request.version)}
        case "ModelStatistics":
            return service.statistics(request.name, request.version)
        case "RepositoryIndex":
            return {"models": await service.index(only_ready=request.ready)}
        case "RepositoryModelLoad":
            await service.load(request.model_name, read_parameters(request.parameters))
        case "RepositoryModelUnload":
            await service.unload(request.model_name, read_parameters(request.parameters))
        case "SystemSharedMemoryStatus":
            return {"regions": {each["name"]: each for each in service.memory.status(request.name)}}
        case "SystemSharedMemoryRegister":
            service.memory.register(request.name, request.key, request.offset, request.byte_size)
        case "SystemSharedMemoryUnregister":
            service.memory.unregister(request.name)
        case "CudaSharedMemoryRegister":
            raise UnsupportedError(NO_CUDA_MEMORY)
        case "TraceSetting" | "LogSettings":
            raise UnsupportedError(NO_SETTINGS)
    return None
