"""TensorFlow: a SavedModel's signature, or a frozen graph. It has a process to itself."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from inferry.backends.base import Backend, Options, Specs, gist, load_op_libraries, unservable
from inferry.backends.formats import Format, ModelFile, damaged
from inferry.core.errors import InvalidRequestError, LoadError, quote
from inferry.core.tensors import DTYPES, Tensors, TensorSpec

_DATATYPES = {dtype.name: name for name, dtype in DTYPES.items()} | {"string": "BYTES"}

_Named = dict[str, Any]
_Graph = tuple[Callable[[_Named], _Named], _Named, _Named]  # a function, its inputs, its outputs


class TensorFlow(Backend):
    def __init__(self, file: ModelFile, options: Options) -> None:
        _configure(options)
        load_op_libraries(options, tf.load_op_library)
        others: dict[str, _Graph] = {}
        if file.format is Format.SAVED_MODEL:
            self.signature, graph, others = _load_signatures(file, options)
        else:
            graph = _load_graph(file, options)
        self.inputs, self.outputs = _specs(graph)
        self._calls = {name: each[0] for name, each in [(self.signature, graph), *others.items()]}
        self.other_signatures = {}
        for name, other in others.items():
            with suppress(LoadError):  # one that can't be served doesn't hold the rest back
                self.other_signatures[name] = _specs(other)

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        return self.run_signature(self.signature, inputs, outputs)

    def run_signature(self, name: str | None, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        try:
            results = self._calls[name]({key: tf.constant(x) for key, x in inputs.items()})
        except tf.errors.InvalidArgumentError as error:
            cause = gist(error.message.rpartition("\n\n")[2])
            raise InvalidRequestError(f"The model refused its input: {cause}") from None
        return {
            key: np.asarray(results[key].numpy(), results[key].dtype.as_numpy_dtype)
            for key in outputs
        }


def _configure(options: Options) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(options.num_threads)
    tf.config.threading.set_inter_op_parallelism_threads(options.number("inter_op_thread_count", 1))
    tf.config.experimental.enable_tensor_float_32_execution(False)
    gpus = []
    if options.kind == "cuda":
        gpus = tf.config.list_physical_devices("GPU")[options.index :][:1]
        if not gpus:
            raise LoadError(
                f"This TensorFlow can't use {options.device}. Run: "
                "pip uninstall tensorflow-cpu && pip install 'tensorflow[and-cuda]'"
            )
        tf.config.experimental.set_memory_growth(gpus[0], True)
    tf.config.set_visible_devices(gpus, "GPU")


def _load_signatures(file: ModelFile, options: Options) -> tuple[str, _Graph, dict[str, _Graph]]:
    """The main one, and the others, unless the settings have chosen one."""
    model = tf.saved_model.load(str(file.path), options.settings.get("tag"))
    names = list(model.signatures)
    name = options.settings.get("signature", names[0] if len(names) == 1 else "serving_default")
    if name not in names:
        raise LoadError(
            f"{file.path} has no signature {quote(name)}. It has {names}. Name one in the setting "
            "signature, or save the model with one."
        )
    others = [] if "signature" in options.settings else [each for each in names if each != name]
    graphs = {each: _signature(model, each) for each in sorted(others)}
    return name, _signature(model, name), {key: each for key, each in graphs.items() if each[2]}


def _signature(model: Any, name: str) -> _Graph:
    function = model.signatures[name]
    inputs, outputs = function.structured_input_signature[1], function.structured_outputs
    # Called through the model, which must live for its variables to.
    return lambda given: model.signatures[name](**given), _sorted(inputs), _sorted(outputs)


def _load_graph(file: ModelFile, options: Options) -> _Graph:
    """Unless they are declared, the outputs are the nodes that nothing reads."""
    try:
        definition = tf.compat.v1.GraphDef.FromString(file.path.read_bytes())
    except DecodeError:
        raise damaged(file.path, "a GraphDef") from None
    whole = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(definition, name=""), [])
    nodes = whole.graph.get_operations()
    feeds = [node.name for node in nodes if node.type == "Placeholder"]
    ends = [
        node.name
        for node in nodes
        if node.inputs and node.outputs and not any(each.consumers() for each in node.outputs)
    ]

    def tensors(declared: Sequence[TensorSpec], found: list[str]) -> _Named:
        names = [spec.name for spec in declared] or found
        try:
            return {x: whole.graph.get_tensor_by_name(x if ":" in x else f"{x}:0") for x in names}
        except (KeyError, ValueError):
            raise LoadError(f"{file.path} lacks one of {names}. It has {found}.") from None

    inputs, outputs = tensors(options.inputs, feeds), tensors(options.outputs, ends)
    if not outputs:
        raise damaged(file.path, "a GraphDef")
    function = whole.prune(list(inputs.values()), outputs)
    return lambda given: function(*(given[name] for name in inputs)), inputs, outputs


def _sorted(tensors: _Named) -> _Named:
    """A signature's order changes from one load to the next."""
    return dict(sorted(tensors.items()))


def _specs(graph: _Graph) -> Specs:
    _, inputs, outputs = graph
    return [_spec(*each) for each in inputs.items()], [_spec(*each) for each in outputs.items()]


def _spec(name: str, tensor: Any) -> TensorSpec:
    if tensor.dtype.name not in _DATATYPES:
        raise unservable(name, tensor.dtype.name)
    sizes = tensor.shape.as_list() if tensor.shape.rank else ()
    return TensorSpec(
        name, _DATATYPES[tensor.dtype.name], tuple(-1 if x is None else x for x in sizes)
    )
