"""Pickling between a parent and a worker, which can import only what the parent could again."""

import io
import pickle
import sys
from collections.abc import Callable, Iterable
from functools import cache, reduce
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import FunctionType
from typing import Any

import cloudpickle

Classes = dict[int, type]  # by their ids in the parent


class Codec:
    """One end of a conversation.

    Code from a script, a notebook or a file loaded by its path travels whole. Such a class does so
    once, and after that by number: coming back whole, it would overwrite the parent's original.
    """

    def __init__(self, *, is_parent: bool) -> None:
        self.is_parent = is_parent
        self.shares_main = False  # whether the worker has run the parent's script itself
        self._classes: Classes = {}
        self.numbers: dict[int, int] = {}  # of the classes that the other end has, by id here

    def dumps(
        self, value: object, on_buffer: Callable[[pickle.PickleBuffer], object] | None = None
    ) -> tuple[bytes, Classes]:
        """Also returns the classes sent whole, to be confirmed when they have arrived."""
        file = io.BytesIO()
        pickler = _Pickler(self, file, on_buffer)
        pickler.dump((value, pickler.lent))  # which fills as the value is pickled
        self._classes |= pickler.lent
        return file.getvalue(), pickler.lent

    def loads(self, pickled: bytes | bytearray, buffers: Iterable[bytearray] = ()) -> Any:
        value, lent = _Unpickler(self._classes, pickled, buffers).load()
        self._classes |= lent
        self.confirm(lent)
        return value

    def confirm(self, classes: Classes) -> None:
        self.numbers |= {id(each): number for number, each in classes.items()}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, codec: Codec, file: io.BytesIO, on_buffer: object) -> None:
        super().__init__(file, 5, on_buffer)
        self._codec = codec
        self.lent: Classes = {}

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type | FunctionType):
            torch = sys.modules.get("torch")  # which another thread may still be importing
            if type(value) is getattr(torch, "Tensor", None):
                return _reduce_tensor(torch, value)
            return NotImplemented
        if id(value) in self._codec.numbers:
            return _class_numbered, (self._codec.numbers[id(value)],)

        name, path = value.__module__, value.__qualname__
        module, is_main = sys.modules.get(name), name in ("__main__", "__mp_main__")
        if module and (self._codec.shares_main if is_main else _is_importable(name)):
            # What was decorated has lost its name to the decorator.
            if getattr(_lookup(module, path), "__wrapped__", None) is value:
                return _unwrap, (name, path)
            if is_main and _lookup(module, path) is value:
                return _find_in_main, (path,)
        elif module and not is_main and str(getattr(module, "__file__", "")).endswith(".py"):
            cloudpickle.register_pickle_by_value(module)

        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type) and self._codec.is_parent:
            self.lent[id(value)] = value
        return reduced


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, classes: Classes, pickled: bytes | bytearray, buffers: Iterable[bytearray]
    ) -> None:
        super().__init__(io.BytesIO(pickled), buffers=buffers)
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._classes.__getitem__ if found is _class_numbered else found


def _class_numbered(number: int) -> type:
    raise pickle.UnpicklingError("only a Codec knows its classes")


@cache
def _is_importable(module: str) -> bool:
    """A stranger may have its package's name: some wheels install a `tests` of their own."""
    package, *inner = module.split(".")
    spec = _find_spec(package, None)
    if spec and inner and spec.submodule_search_locations:
        spec = _find_spec(f"{package}.{inner[0]}", list(spec.submodule_search_locations))
    return spec is not None


def _find_spec(name: str, path: list[str] | None) -> ModuleSpec | None:
    return next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path)), None)


def _lookup(module: object, name: str) -> Any:
    return reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)


def _unwrap(module: str, name: str) -> Any:
    return _lookup(import_module(module), name).__wrapped__


def _find_in_main(name: str) -> Any:
    return _lookup(sys.modules["__main__"], name)


def _reduce_tensor(torch: Any, tensor: Any) -> Any:
    """As an array of bytes. Left to itself, a row of a tensor takes the whole tensor along."""
    if (
        not tensor.is_cpu
        or tensor.layout != torch.strided
        or tensor.is_quantized
        or tensor.is_nested
    ):
        return NotImplemented
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return _rebuild_tensor, (flat.view(torch.uint8).numpy(), tensor.dtype, tuple(tensor.shape))


def _rebuild_tensor(array: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    import torch

    flat = torch.from_numpy(array).view(dtype) if array.size else torch.empty(0, dtype=dtype)
    return flat.reshape(shape)
