"""PyTorch: TorchScript, and the programs that `torch.export` saves."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree

from inferry.backends.base import UNSTATED, Backend, Options, as_text, load_op_libraries, unservable
from inferry.backends.formats import Format, ModelFile
from inferry.backends.naming import bind
from inferry.core.errors import LoadError, ResultError, quote
from inferry.core.tensors import DTYPES, Array, Tensors, TensorSpec, datatype_of, filled, strings

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_DATATYPES = {f"torch.{dtype}": name for name, dtype in DTYPES.items()}
_TRIAL_SIZES = ((2, 32), (3, 64))  # of a free first axis, and of any other free axis
_CONVOLUTION_ARGUMENTS = 13  # a trace from before TF32 has one fewer


class _Model(NamedTuple):
    call: Callable[[dict[str, Any]], Any]
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]  # none, if only running it will tell


class Torch(Backend):
    def __init__(self, file: ModelFile, options: Options) -> None:
        if options.kind == "cuda" and not torch.cuda.is_available():
            raise LoadError(
                f"This PyTorch, {torch.__version__}, has no CUDA. Install one that has."
            )
        if options.kind == "cuda":
            _configure_cudnn()
        self._device = torch.device(options.device)
        self._threads = options.threads or min(torch.get_num_threads(), options.num_threads)
        self._half = _HALVES.get(options.lowered or "")
        self._mode = (
            torch.inference_mode if options.switch("inference_mode", True) else torch.no_grad
        )
        self._optimizes = options.switch("optimized_execution", True)
        load_op_libraries(options, torch.ops.load_library)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that TorchScript is deprecated
            load = _load_script if file.format is Format.TORCHSCRIPT else _load_program
            model = load(file, options)
        self._call = model.call
        self._arguments, self.inputs = _declare("input", options.inputs, model.inputs)
        if needed := {x.name for x in model.inputs if not x.optional} - {*self._arguments.values()}:
            raise LoadError(f"The model also takes {quote(min(needed))}. Add it to the inputs.")
        is_described = all(spec.datatype for spec in self.inputs)
        if is_described and not options.outputs and file.format is Format.TORCHSCRIPT:
            model = model._replace(outputs=self._try_out())
        self._results, self.outputs = _declare("output", options.outputs, model.outputs)

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        results = self._compute(inputs)
        names = self._results or bind(outputs or list(results), list(results))
        if not names:
            raise ResultError(f"The model gave {list(results)}, and not {quote(outputs)}.")
        return {name: self._to_array(name, results[names[name]]) for name in outputs or names}

    def _compute(self, inputs: Tensors) -> dict[str, Any]:
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        with (
            self._mode(),
            torch.jit.optimized_execution(self._optimizes),  # type: ignore[attr-defined]
            torch.autocast(self._device.type, self._half, enabled=bool(self._half)),
        ):
            given = {self._arguments[x]: self._to_tensor(x, array) for x, array in inputs.items()}
            return _by_name(self._call(given))

    def _try_out(self) -> list[TensorSpec]:
        """Two runs on zeros show the outputs' types, and which of their sizes are free."""
        trials = []
        for rows, other in _TRIAL_SIZES:
            inputs = {}
            for spec in self.inputs:
                sizes = enumerate(spec.shape)
                shape = [size if size >= 0 else other if axis else rows for axis, size in sizes]
                inputs[spec.name] = filled(shape, spec.datatype)
            trials.append({x: self._to_array(x, y) for x, y in self._compute(inputs).items()})
        specs = []
        for name, array in trials[0].items():
            pairs = zip(array.shape, trials[1][name].shape, strict=True)
            shape = [first if first == second else -1 for first, second in pairs]
            specs.append(TensorSpec(name, datatype_of(array), tuple(shape)))
        return specs

    def _to_tensor(self, name: str, array: Array) -> Any:
        """A copy, since a model may change its arguments."""
        if array.dtype.hasobject:
            return as_text(name, array).tolist()
        if array.dtype == DTYPES["BF16"]:
            return self._to_tensor(name, array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array.copy()).to(self._device)

    def _to_array(self, name: str, value: Any) -> Array:
        """A copy, since a model may return a buffer of its own."""
        if _is_text(value):
            return strings(value, [len(value)])
        if not isinstance(value, torch.Tensor | int | float):
            raise ResultError(f"The model's {name} is a {type(value).__name__}, and no tensor.")
        tensor = torch.as_tensor(value).detach().cpu()
        if tensor.dtype == self._half:
            tensor = tensor.float()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().copy().view(DTYPES["BF16"])
        return tensor.numpy().copy()


def _configure_cudnn() -> None:
    """PyTorch has these switches only for the whole process."""
    torch.backends.cudnn.allow_tf32 = False  # or fp32 convolutions and RNNs keep 10 bits
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new shape


def _forbid_traced_tf32(module: Any) -> None:
    """A trace records `allow_tf32` as each convolution's last argument, which beats the switch."""
    for each in module.modules():
        for graph in (getattr(each, name).graph for name in each._c._method_names()):
            for node in graph.findAllNodes("aten::_convolution"):
                if node.inputsSize() == _CONVOLUTION_ARGUMENTS:
                    with graph.insert_point_guard(node):
                        node.replaceInput(_CONVOLUTION_ARGUMENTS - 1, graph.insertConstant(False))


def _load_script(file: ModelFile, options: Options) -> _Model:
    module = torch.jit.load(file.path, options.device).eval()  # type: ignore[no-untyped-call]
    if options.kind == "cuda":
        _forbid_traced_tf32(module)
    schema = module.forward.schema
    arguments, result = schema.arguments[1:], schema.returns[0].type
    count = (
        len(result.elements()) if result.kind() == "TupleType" else result.kind() == "TensorType"
    )
    is_flat = all(each.kind() == "TensorType" for each in result.containedTypes())
    outputs = [TensorSpec(f"OUTPUT__{index}", UNSTATED, ()) for index in range(count * is_flat)]
    if [each.type.kind() for each in arguments] == ["DictType"]:
        if not options.inputs:
            raise LoadError(f"{file.path} takes a dict, and doesn't say of what. List its inputs.")
        return _Model(module, list(options.inputs), outputs)
    inputs = [TensorSpec(x.name, UNSTATED, (), x.has_default_value()) for x in arguments]
    return _Model(lambda given: module(**given), inputs, outputs)


def _load_program(file: ModelFile, options: Options) -> _Model:
    from torch.export.passes import move_to_device_pass

    with file.path.open("rb") as stream:  # by name, it insists on the suffix
        program = move_to_device_pass(torch.export.load(stream), options.device)
    module, signature, layout = program.module(), program.graph_signature, program.call_spec
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    slots = signature.user_inputs  # the names of tensors, and constants as they are
    inputs = [_spec(slot, values[slot]) for slot in slots if slot in values]
    results = [values.get(name, name) for name in signature.user_outputs]
    named = _by_name(_pytree.tree_unflatten(results, layout.out_spec))

    def call(given: dict[str, Any]) -> Any:
        flat = [given[slot] if slot in values else slot for slot in slots]
        arguments, keywords = _pytree.tree_unflatten(flat, layout.in_spec)
        return module(*arguments, **keywords)

    return _Model(call, inputs, [_spec(name, value) for name, value in named.items()])


def _spec(name: str, value: Any) -> TensorSpec:
    kind = str(getattr(value, "dtype", type(value).__name__))
    if kind not in _DATATYPES:
        raise unservable(name, kind)
    shape = tuple(size if isinstance(size, int) else -1 for size in value.shape)
    return TensorSpec(name, _DATATYPES[kind], shape)


def _declare(
    role: str, declared: Sequence[TensorSpec], own: list[TensorSpec]
) -> tuple[dict[str, str], list[TensorSpec]]:
    """The model's name for each of the user's, and the specs under the user's names."""
    if not own:
        return {}, list(declared)
    specs, names = {spec.name: spec for spec in own}, [spec.name for spec in declared or own]
    if (slots := bind(names, list(specs))) is None:
        raise LoadError(
            f"The model's {role}s are {list(specs)}, which {names} don't match. Use those names, "
            f"or {role.upper()}__0 and so on."
        )
    return slots, [
        stated._replace(name=spec.name) if (stated := specs[slots[spec.name]]).datatype else spec
        for spec in declared or own
    ]


def _by_name(result: Any) -> dict[str, Any]:
    if isinstance(result, Mapping):
        return {str(name): value for name, value in result.items()}
    leaves = _pytree.tree_leaves(result, is_leaf=_is_text)
    return {f"OUTPUT__{index}": value for index, value in enumerate(leaves)}


def _is_text(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)
