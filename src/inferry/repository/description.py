"""What the server needs to know of a tensor model, whether a config or the model itself says it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from inferry.core.errors import LoadError
from inferry.core.tensors import ColumnSpec, Shape, TensorSpec


@dataclass(frozen=True)
class Description:
    name: str
    backend: str
    inputs: Sequence[TensorSpec]  # as clients see them, with the batch dimension
    outputs: Sequence[TensorSpec]
    max_batch_size: int = 0  # 0 if there is no batch dimension
    # The shapes that the model sees, where they differ from those.
    input_reshapes: Mapping[str, Shape] = field(default_factory=dict)
    output_reshapes: Mapping[str, Shape] = field(default_factory=dict)
    platform: str = ""
    device: str = ""  # of a lone file
    signature_name: str | None = None  # the one that was loaded, of a file that has several
    instances: int = 1
    queue_size: int = 0  # the requests that may wait, beyond the usual limit
    is_decoupled: bool = False
    has_sequences: bool = False
    padded: Collection[str] = ()  # inputs that are made equally long in a batch
    ragged: Collection[str] = ()  # inputs that are flattened, and joined end to end
    # Inputs that the server makes from a ragged one: a name, a kind, that source and a datatype.
    batch_inputs: Sequence[tuple[str, str, str, str]] = ()
    scattered: Mapping[str, str] = field(default_factory=dict)  # outputs shaped as an input is
    config: Any = None  # the one that it was read from, if any


def describe_tensors(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], max_batch_size: int
) -> Description:
    """Of a nameless model that has these. For clients, a scalar gets an axis of size 1."""
    # A table's whole rows and its named columns are both optional, and are listed all the same.
    inputs = [spec for spec in inputs if isinstance(spec, ColumnSpec) or not spec.optional]
    if not (outputs and all(spec.datatype for spec in (*inputs, *outputs))):
        raise LoadError(
            "TorchScript doesn't record its tensors' types and shapes. List them in a "
            "config.pbtxt, or give each input as in --input x:FP32:-1,3,224,224."
        )
    batch = (-1,) if max_batch_size else ()

    def served(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        return [x._replace(shape=batch + (x.shape[len(batch) :] or (1,))) for x in specs]

    def reshapes(specs: Sequence[TensorSpec]) -> dict[str, Shape]:
        return {spec.name: batch for spec in specs if batch and not spec.shape[1:]}

    return Description(
        "", "", served(inputs), served(outputs), max_batch_size, reshapes(inputs), reshapes(outputs)
    )
