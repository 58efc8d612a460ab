"""`TensorProto`, to an array and from one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferry.core import limits
from inferry.core.errors import TooLargeError, quote
from inferry.core.tensors import (
    DTYPES,
    Array,
    TensorSpec,
    as_bytes,
    datatype_of,
    filled,
    from_bytes,
    tensor_error,
)
from inferry.protocols.kserve.grpc.decoding import decode
from inferry.repository.tfserving.protos import message_class

# Each type's number in TensorFlow, and the field for its values. `half_val` has their bits.
TYPES = {
    "FP32": (1, "float_val"),
    "FP64": (2, "double_val"),
    "INT32": (3, "int_val"),
    "UINT8": (4, "int_val"),
    "INT16": (5, "int_val"),
    "INT8": (6, "int_val"),
    "BYTES": (7, "string_val"),
    "INT64": (9, "int64_val"),
    "BOOL": (10, "bool_val"),
    "BF16": (14, "half_val"),
    "UINT16": (17, "int_val"),
    "FP16": (19, "half_val"),
    "UINT32": (22, "uint32_val"),
    "UINT64": (23, "uint64_val"),
}
_DATATYPES = {number: name for name, (number, _) in TYPES.items()}
_SHAPE = message_class("Shape")


def shape_message(shape: Sequence[int]) -> Any:
    return _SHAPE(dim=[{"size": size} for size in shape])


def read_tensor(spec: TensorSpec, tensor: Any, most_bytes: int) -> Array:
    """As in TensorFlow, values that are too few are padded with the last, or else with zeros."""
    shape = tuple(each.size for each in decode(_SHAPE, tensor.tensor_shape).dim)
    if len(shape) > limits.TENSOR_DEPTH:
        raise tensor_error(spec.name, f"has more dimensions than {limits.TENSOR_DEPTH}")
    datatype = _DATATYPES.get(tensor.dtype, f"TensorFlow's type {tensor.dtype}")
    count = spec._replace(shape=(-1,) * len(shape)).check(datatype, shape)
    if content := tensor.tensor_content:
        if datatype == "BYTES":
            raise tensor_error(spec.name, "has strings, which go in string_val")
        return from_bytes(spec.name, datatype, shape, content)
    field = TYPES[datatype][1]
    if len(values := getattr(tensor, field)) > count:
        fault = f"has {len(values)} values in {field}, and its shape takes {count}"
        raise tensor_error(spec.name, fault)
    width = DTYPES[datatype].itemsize + (len(values[-1]) if values and datatype == "BYTES" else 0)
    if (count - len(values)) * width > most_bytes:
        raise TooLargeError(
            f"The input {quote(spec.name)} would be padded to {list(shape)}, which is over the "
            "limit of --http-max-input-size."
        )
    array = filled([count], datatype)
    array[: len(values)] = given = _values(spec.name, datatype, values)
    if values:
        array[len(values) :] = given[-1]
    return array.reshape(shape)


def write_tensor(array: Array, tensor: Any) -> None:
    """In the field of its type, where TF Serving's clients look for it."""
    tensor.dtype, field = TYPES[datatype_of(array)]
    tensor.tensor_shape = shape_message(array.shape).SerializeToString()
    values = (array.ravel().view(np.uint16) if field == "half_val" else array.ravel()).tolist()
    getattr(tensor, field).extend(map(as_bytes, values) if field == "string_val" else values)


def _values(name: str, datatype: str, values: Any) -> Array:
    """In the type that was sent, which for a table's column may not be the model's."""
    dtype, field = DTYPES[datatype], TYPES[datatype][1]
    if field not in ("int_val", "half_val"):
        return np.fromiter(values, dtype, len(values))
    wide = np.fromiter(values, np.int32, len(values))
    narrow = wide.astype(np.uint16 if field == "half_val" else dtype)
    if not np.array_equal(wide, narrow):
        raise tensor_error(name, f"holds a number that is out of the range of {datatype}")
    return narrow.view(dtype)
