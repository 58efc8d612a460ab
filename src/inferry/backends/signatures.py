"""A SavedModel's other signatures, which share its weights and its process."""

import copy
from collections.abc import Sequence

from inferry.backends.base import Backend
from inferry.backends.runtime import Runtime
from inferry.core.tensors import Tensors


class _OtherSignature(Backend):
    def __init__(self, whole: Backend, name: str) -> None:
        self._whole, self._name, self.signature = whole, name, name
        self.inputs, self.outputs = whole.other_signatures[name]

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        return self._whole.run_signature(self._name, inputs, outputs)

    def close(self) -> None:
        self._whole.close()


def other_signatures(runtime: Runtime) -> dict[str, Runtime]:
    """Those that it wasn't loaded for, each as a runtime of its own."""
    others = {}
    for name in runtime._backend.other_signatures:
        other = others[name] = copy.copy(runtime)
        other._backend = backend = _OtherSignature(runtime._backend, name)
        other.inputs, other.outputs, other._ranges = backend.inputs, backend.outputs, {}
        other._inputs = {spec.name: spec for spec in backend.inputs}
        other._required, other._outputs = {*other._inputs}, [spec.name for spec in backend.outputs]
    return others
