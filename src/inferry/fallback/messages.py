"""What the server and its worker tell each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from inferry.engine.models.outputs import Output
from inferry.engine.operations import Operation


@dataclass(frozen=True)
class LoadRequest:
    folder: Path
    output: Output
    tokens: Sequence[int]  # as `record` takes them
    trust_remote_code: bool
    reads_images: bool = False


class ModelSizes(NamedTuple):
    vocabulary: int
    types: int
    context: int
    width: int  # of an output
    cached_values: int  # for each token, roughly
    start_token: int | None  # of an encoder-decoder


@dataclass(frozen=True)
class WholeModel(Operation):
    """All that transformers computes."""


class Continuation(NamedTuple):
    source: tuple[int, ...]
    tokens: tuple[int, ...]  # all so far
    wanted: int  # for how many of the last
