"""The parts of TF Serving's protobuf messages that Inferry reads or writes.

Their own package imports all of TensorFlow. Only names, numbers and types matter on the wire, so
an enum is an int32 here.
"""

from typing import Any

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
)
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

# Each field is "TYPE NAME NUMBER". TYPE[] repeats, and TYPE{} is a map from strings.
_MESSAGES = {
    "Int64Value": "int64 value 1",
    "Any": "string type_url 1, bytes value 2",
    "Dim": "int64 size 1",
    "Shape": "Dim[] dim 2, bool unknown_rank 3",
    # Its shape is decoded by itself, so that the limit on a message's fields holds for that too.
    "Tensor": """int32 dtype 1, bytes tensor_shape 2, bytes tensor_content 4, float[] float_val 5,
        double[] double_val 6, int32[] int_val 7, bytes[] string_val 8, int64[] int64_val 10,
        bool[] bool_val 11, int32[] half_val 13, uint32[] uint32_val 16, uint64[] uint64_val 17""",
    # A map's entry. That limit doesn't count the values in a field that is called `contents`.
    "NamedTensor": "string name 1, Tensor contents 2",
    "ModelSpec": """string name 1, Int64Value version 2, string signature_name 3,
        string version_label 4""",
    "PredictRequest": "ModelSpec model_spec 1, NamedTensor[] inputs 2, string[] output_filter 3",
    "PredictResponse": "Tensor{} outputs 1, ModelSpec model_spec 2",
    "TensorInfo": "string name 1, int32 dtype 2, Shape tensor_shape 3",
    "SignatureDef": "TensorInfo{} inputs 1, TensorInfo{} outputs 2, string method_name 3",
    "SignatureDefMap": "SignatureDef{} signature_def 1",
    "GetModelMetadataRequest": "ModelSpec model_spec 1, string[] metadata_field 2",
    "GetModelMetadataResponse": "ModelSpec model_spec 1, Any{} metadata 2",
    "Status": "int32 error_code 1, string error_message 2",
    "ModelVersionStatus": "int64 version 1, int32 state 2, Status status 3",
    "GetModelStatusRequest": "ModelSpec model_spec 1",
    "GetModelStatusResponse": "ModelVersionStatus[] model_version_status 1",
    "Latest": "uint32 num_versions 1",
    "All": "",
    "Specific": "int64[] versions 1",
    "VersionPolicy": "Latest latest 100, All all 101, Specific specific 102",
    "ModelConfig": """string name 1, string base_path 2, string model_platform 4,
        VersionPolicy model_version_policy 7, int64{} version_labels 8""",
    "ModelConfigList": "ModelConfig[] config 1",
    "ModelServerConfig": "ModelConfigList model_config_list 1",
}


def message_class(name: str) -> Any:
    return GetMessageClass(_POOL.FindMessageTypeByName(name))


def _add_field(message: DescriptorProto, kind: str, name: str, number: str) -> None:
    field = message.field.add(name=name, number=int(number), label="LABEL_OPTIONAL")
    if kind.endswith(("[]", "{}")):
        field.label = FieldDescriptorProto.LABEL_REPEATED
    if kind.endswith("{}"):
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
        entry.options.map_entry = True
        _add_field(entry, "string", "key", "1")
        _add_field(entry, kind.removesuffix("{}"), "value", "2")
        field.type, field.type_name = field.TYPE_MESSAGE, f".{message.name}.{entry.name}"
    elif (kind := kind.removesuffix("[]")) in _MESSAGES:
        field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
    else:
        field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")


def _pool() -> DescriptorPool:
    file, pool = FileDescriptorProto(name="tfserving.proto", syntax="proto3"), DescriptorPool()
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field in filter(None, fields.split(",")):
            _add_field(message, *field.split())
    pool.Add(file)
    return pool


_POOL = _pool()
