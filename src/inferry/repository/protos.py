"""Triton's protobuf messages: a model's config, and those of the gRPC service."""

from typing import Any

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

from inferry.repository._triton_schema import FILES

# Not the default pool, in which a user's tritonclient defines the same names.
_POOL = DescriptorPool()
for _file in FILES:
    _POOL.AddSerializedFile(_file)


def message_class(name: str) -> Any:
    return GetMessageClass(_POOL.FindMessageTypeByName(f"inference.{name}"))


METHODS = _POOL.FindServiceByName("inference.GRPCInferenceService").methods_by_name

ModelConfig = message_class("ModelConfig")
ModelInstanceGroup = message_class("ModelInstanceGroup")
ModelInferRequest = message_class("ModelInferRequest")
ModelInferResponse = message_class("ModelInferResponse")
ModelStreamInferResponse = message_class("ModelStreamInferResponse")
