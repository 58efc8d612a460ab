"""`pb_utils.Tensor`, and the conversions between Triton's types and numpy's."""

from typing import Any

import numpy as np

from inferry.core.tensors import (
    DTYPES,
    Array,
    datatype_of,
    from_bytes,
    split_strings,
    strings,
    to_bytes,
)
from inferry.repository.python.wire import Packed, pack
from inferry.repository.python.worker.server import TritonModelException, plain_text

# Triton's C interface numbers its types in this order, from 1.
_NUMBERED = [*(name for name in DTYPES if name not in ("BYTES", "BF16")), "BYTES", "BF16"]

TRITON_STRING_TO_NUMPY: dict[str, type] = {
    f"TYPE_{name.replace('BYTES', 'STRING')}": dtype.type for name, dtype in DTYPES.items()
}


class Tensor:
    __slots__ = ("_array", "_name")

    def __init__(self, name: str, array: Array) -> None:
        if isinstance(array, np.generic):
            array = np.asarray(array)
        if not (name and isinstance(name, str) and isinstance(array, np.ndarray)):
            kinds = f"{type(name).__name__} and {type(array).__name__}"
            raise TritonModelException(f"A Tensor takes a name and a numpy array, not {kinds}.")
        if datatype_of(array) not in DTYPES:
            raise TritonModelException(f"The tensor {name!r} can't be of type {array.dtype}.")
        self._name, self._array = name, array

    @classmethod
    def received(cls, sent: Packed) -> "Tensor":
        """The server has checked it."""
        tensor = cls.__new__(cls)
        tensor._name, tensor._array = sent[0], from_bytes(*sent)
        return tensor

    @staticmethod
    def from_dlpack(name: str, source: Any) -> "Tensor":
        shared: Any = source if hasattr(source, "__dlpack__") else _Capsule(source)
        try:
            return Tensor(name, np.from_dlpack(shared))
        except (BufferError, RuntimeError) as error:
            raise TritonModelException(
                f"The tensor {name!r} must be on the CPU, and of a type that numpy has: {error}"
            ) from error

    def packed(self) -> Packed:
        return pack(plain_text(self._name), self._array)

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def is_cpu(self) -> bool:
        return True

    def triton_dtype(self) -> int:
        return _NUMBERED.index(datatype_of(self._array)) + 1

    def to_dlpack(self) -> object:
        return self._array.__dlpack__()

    def __dlpack__(self, **options: Any) -> object:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


class _Capsule:
    """numpy takes a DLPack capsule only from an object that offers one."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> object:
        return self._capsule


def triton_string_to_numpy(name: str) -> type:
    return TRITON_STRING_TO_NUMPY[name]


def triton_to_numpy_type(number: int) -> type | None:
    return DTYPES[_NUMBERED[number - 1]].type if 0 < number <= len(_NUMBERED) else None


def numpy_to_triton_type(kind: Any) -> int | None:
    datatype = datatype_of(np.empty(0, kind))
    return _NUMBERED.index(datatype) + 1 if datatype in DTYPES else None


def serialize_byte_tensor(array: Array) -> bytes:
    return to_bytes(array)


def deserialize_bytes_tensor(content: bytes) -> Array:
    return strings(split_strings("tensor", content), [-1])
