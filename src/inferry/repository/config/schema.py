"""Triton's `ModelConfig` message, and the JSON that Triton makes of it."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor

from inferry.core.errors import InvalidRequestError
from inferry.core.tensors import Shape, TensorSpec
from inferry.repository import protos

Message: TypeAlias = Any  # the generated classes have no annotations

ModelConfig = protos.ModelConfig
Kind = protos.ModelInstanceGroup.Kind

_WIDE = (FieldDescriptor.TYPE_INT64, FieldDescriptor.TYPE_UINT64)


def enum_name(message: Message, field: str) -> str:
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    number = getattr(message, field)
    return str(values[number].name if number in values else number)


def datatype(message: Message) -> str:
    """Its `data_type`, as the protocol spells it."""
    return enum_name(message, "data_type").removeprefix("TYPE_").replace("STRING", "BYTES")


def data_type(datatype: str) -> str:
    return "TYPE_" + datatype.replace("BYTES", "STRING")


def batched(config: Message, dims: Sequence[int]) -> Shape:
    return (-1, *dims) if config.max_batch_size else tuple(dims)


def model_dims(tensor: Message) -> Shape:
    """What the model sees of an input or output, the batch dimension aside."""
    return tuple(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)


def client_spec(config: Message, tensor: Message) -> TensorSpec:
    optional = getattr(tensor, "optional", False)
    return TensorSpec(tensor.name, datatype(tensor), batched(config, tensor.dims), optional)


def parameters(config: Message) -> dict[str, str]:
    return {name: value.string_value for name, value in sorted(config.parameters.items())}


def to_json(message: Message) -> dict[str, Any]:
    """Unlike protobuf's own JSON, this has every default, and numbers for 64-bit integers."""
    fields = json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    return _with_numbers(fields, message.DESCRIPTOR)


def from_json(text: str) -> Message:
    try:
        return json_format.Parse(text, ModelConfig())
    except (json_format.ParseError, RecursionError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise InvalidRequestError(f"The config is not a model's config in JSON: {cause}") from None


def _with_numbers(fields: dict[str, Any], descriptor: Any) -> dict[str, Any]:
    def convert(value: Any, field: Any) -> Any:
        kind = field.message_type
        if isinstance(value, list):
            return [convert(each, field) for each in value]
        if kind and kind.GetOptions().map_entry:
            return {key: convert(each, kind.fields_by_name["value"]) for key, each in value.items()}
        if kind:
            return _with_numbers(value, kind)
        return int(value) if field.type in _WIDE else value

    return {name: convert(value, descriptor.fields_by_name[name]) for name, value in fields.items()}
