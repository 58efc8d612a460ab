"""What a request and its response mean, whether HTTP or gRPC carries them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, quote
from inferry.core.inference import Request, Response, TensorModel
from inferry.core.tensors import DTYPES, Array, Shape, Tensors, from_bytes, strings, tensor_error
from inferry.protocols.kserve.shared_memory import RegionSpan, SharedMemory

WANTS_EMPTY_FINAL = "triton_enable_empty_final_response"

# The parameters that are the server's, with their fields in a request and their types.
_RESERVED: dict[str, tuple[str, tuple[type, ...]]] = {
    "sequence_id": ("sequence_id", (int, str)),
    "sequence_start": ("sequence_start", (bool,)),
    "sequence_end": ("sequence_end", (bool,)),
    "priority": ("priority", (int,)),
    "timeout": ("timeout_us", (int,)),
    "binary_data_output": ("", (bool,)),
    WANTS_EMPTY_FINAL: ("", (bool,)),
}


class Wanted(NamedTuple):
    """How an output is to be sent."""

    is_binary: bool = False
    classes: int = 0
    span: RegionSpan | None = None


def new_request(
    inputs: Tensors, outputs: Iterable[str], identity: str, parameters: Mapping[str, Any]
) -> Request:
    request = Request(inputs, list(outputs), identity)
    for name, value in parameters.items():
        if name in _RESERVED:
            field, kinds = _RESERVED[name]
            if type(value) not in kinds or (type(value) is int and not 0 <= value < 2**64):
                expected = " or ".join(kind.__name__ for kind in kinds).replace("int", "uint64")
                raise InvalidRequestError(f"{name} must be a {expected}, not {quote(value)}.")
            if field:
                setattr(request, field, value)
        elif name.startswith("triton_"):
            raise InvalidRequestError(f"The parameter {quote(name)} has a reserved name.")
        else:
            request.parameters[name] = value
    if request.parameters:
        try:
            msgspec.msgpack.encode(request.parameters)
        except (OverflowError, RecursionError) as error:
            raise InvalidRequestError(f"The parameters can't reach a model: {error}.") from None
    return request


def check_input(model: TensorModel, seen: Tensors, name: str, datatype: str, shape: Shape) -> int:
    """Returns its number of elements."""
    if name in seen:
        raise tensor_error(name, "is given twice")
    return model.input_named(name).check(datatype, shape)


def read_span(span: RegionSpan, datatype: str, shape: Shape, count: int) -> Array:
    needed = span.size if datatype == "BYTES" else count * DTYPES[datatype].itemsize
    if span.size != needed or needed > limits.GRPC_MESSAGE_BYTES:
        raise tensor_error(
            span.tensor,
            f"has {span.size} bytes of shared memory. {list(shape)} of {datatype} needs {needed}, "
            f"and the limit is {limits.GRPC_MESSAGE_BYTES}",
        )
    return from_bytes(span.tensor, datatype, shape, span.read())


def read_wanted(
    model: TensorModel, name: str, parameters: Mapping[str, Any], memory: SharedMemory
) -> Wanted:
    spec = model.output_named(name)
    is_binary, classes = parameters.get("binary_data", False), parameters.get("classification", 0)
    span = memory.span(name, parameters)
    if type(is_binary) is not bool or type(classes) is not int or classes < 0:
        fault = "needs true or false as binary_data, and a count as classification"
    elif classes and span:
        fault = "can't be both classified and put in shared memory"
    elif classes and spec.datatype in ("BOOL", "BYTES"):
        fault = f"is {spec.datatype}, which can't be classified"
    else:
        return Wanted(is_binary, classes, span)
    raise InvalidRequestError(f"The output {quote(name)} {fault}.", param=name)


def outputs_to_send(
    model: TensorModel, response: Response, wanted: Mapping[str, Wanted], default: Wanted
) -> Iterator[tuple[str, Array, Wanted]]:
    for name, array in response.outputs.items():
        way = wanted.get(name, default)
        if way.classes:
            labels = model.labels_of(name)
            array = _classify(array, way.classes, labels, batches=model.max_batch_size > 0)
        yield name, array, way


def _classify(scores: Array, count: int, labels: Sequence[str], *, batches: bool) -> Array:
    rows = scores.reshape(len(scores) if batches and scores.ndim else 1, -1)
    is_real = rows.dtype.kind not in "iu"
    ranks = -rows.astype(np.float64) if is_real else ~rows
    best = np.argsort(ranks, axis=1, kind="stable")[:, :count]
    texts = [
        (f"{float(row[i]):f}:{i}" if is_real else f"{row[i]}:{i}")
        + (f":{labels[i]}" if i < len(labels) and labels[i] else "")
        for row, indices in zip(rows, best.tolist(), strict=True)
        for i in indices
    ]
    return strings(texts, best.shape if batches else best.shape[1:])
