"""What callers and workers put in Redis: MessagePack, with arrays as an extension. No pickles."""

import builtins
import re
import sys
import traceback
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from inferry.core import errors, limits
from inferry.core.process import RemoteTraceback

_ARRAY = 1  # the extension's code
_TEXT_CHARACTERS = 1 << 16


class Item(msgspec.Struct, array_like=True):
    caller: str
    number: int
    seconds: float  # for which it is wanted, from when Redis took it
    priority: int
    value: msgspec.Raw


class ItemAnswer(msgspec.Struct, array_like=True):
    number: int
    value: msgspec.Raw
    error: tuple[str, str, str] | None = None  # its type's name, its message and its traceback


NOTHING = msgspec.Raw(msgspec.msgpack.encode(None))


def encode(value: object, role: str) -> msgspec.Raw:
    try:
        content = msgspec.msgpack.encode(value, enc_hook=_encode_array)
    except (OverflowError, RecursionError, TypeError, ValueError) as error:
        raise errors.InvalidRequestError(f"The {role} can't go through Redis: {error}.") from None
    if len(content) > limits.REDIS_MESSAGE_BYTES:
        raise errors.TooLargeError(
            f"The {role} has {len(content)} bytes, and the limit is {limits.REDIS_MESSAGE_BYTES}."
        )
    return msgspec.Raw(content)


def decode(content: bytes | msgspec.Raw, kind: Any = Any) -> Any:
    try:
        return msgspec.msgpack.decode(content, type=kind, ext_hook=_decode_array)
    except (OverflowError, RecursionError, TypeError, ValueError) as error:
        raise errors.InvalidRequestError(f"A message in Redis is malformed: {error}.") from None


def describe(error: BaseException) -> tuple[str, str, str]:
    texts = type(error).__name__, str(error), "".join(traceback.format_exception(error))
    name, message, trace = (t[-_TEXT_CHARACTERS:].encode(errors="replace").decode() for t in texts)
    return name, message, trace


def rebuild(name: str, message: str, trace: str) -> Exception:
    """Python's and Inferry's own errors keep their types. Nothing is imported to find another."""
    kind = getattr(errors, name, None) or getattr(builtins, name, None)
    error: Exception = errors.WorkerError(f"{name}: {message}")
    # A future can't hold a StopIteration.
    if isinstance(kind, type) and issubclass(kind, Exception) and kind is not StopIteration:
        with suppress(TypeError):
            error = kind(message)
    error.__cause__ = RemoteTraceback(f"in a Redis worker\n{trace}")
    return error


def _encode_array(value: Any) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biufSU":
        return value.item()
    if not hasattr(value, "__array__"):
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype.kind not in "biufcSU":
        raise TypeError(f"it holds an array of {array.dtype}")
    parts = array.dtype.str, array.shape, array.tobytes()
    return msgspec.msgpack.Ext(_ARRAY, msgspec.msgpack.encode(parts))


def _decode_array(code: int, content: memoryview) -> Any:
    dtype, shape, data = msgspec.msgpack.decode(content, type=tuple[str, list[int], bytearray])
    if code != _ARRAY or not re.fullmatch(r"[<>|][biufcSU]\d{1,9}", dtype):
        raise ValueError(f"it holds an unknown extension, {code}, or type, {errors.quote(dtype)}")
    if dtype[1] == "U" and (np.frombuffer(data, f"{dtype[0]}u4") > sys.maxunicode).any():
        raise ValueError("it holds text that isn't Unicode")
    return np.frombuffer(data, dtype).reshape(shape)
