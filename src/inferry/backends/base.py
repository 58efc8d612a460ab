"""What every backend is given, and what it offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from inferry.core.errors import LoadError, quote
from inferry.core.tensors import Tensors, TensorSpec


@dataclass(frozen=True)
class Options:
    """How to run a model. `Runtime` documents the fields."""

    device: str = "cpu"
    threads: int | None = None
    settings: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.threads is not None and not (type(self.threads) is int and self.threads > 0):
            raise LoadError(f"threads must be a positive integer, not {quote(self.threads)}.")


class Backend(ABC):
    """A loaded model. An empty shape is that of a scalar, or of a tensor of any rank."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    @abstractmethod
    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        """The inputs are contiguous, and fit their specs. Several threads may call at once."""
