"""Labels or a vector for each picture."""

from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import numpy as np

from inferry.core import limits
from inferry.core.checks import check_number
from inferry.core.errors import InvalidRequestError, missing_extra
from inferry.core.lru import LruCache
from inferry.core.memory import current_account
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.executors.base import Floats
from inferry.engine.image_processing import Pixels
from inferry.engine.loading import Settings
from inferry.engine.models.outputs import Output
from inferry.tasks.classification import scoring_of
from inferry.tasks.embedding import as_vectors
from inferry.tasks.queueing import BatchedTask, Work
from inferry.tasks.scores import Label, best_first

_ENTRY_BYTES = 400  # what a remembered row costs, besides its numbers


class Images(NamedTuple):
    """A call's pictures, and the name that its errors know them by."""

    items: Sequence[object]
    name: str
    is_lone: bool

    @classmethod
    def of(cls, given: object, name: str) -> "Images":
        if not isinstance(given, list | tuple):
            return cls([given], name, is_lone=True)
        if len(given) > limits.IMAGES:
            raise InvalidRequestError(
                f"{name} has {len(given)} images, and the limit is {limits.IMAGES}.", param=name
            )
        return cls(given, name, is_lone=False)

    def name_of(self, index: int) -> str:
        return self.name if self.is_lone else f"{self.name}[{index}]"


class _Picture(NamedTuple):
    """It waits as bytes, which take a quarter of the memory of floats."""

    ids: list[int]
    pixels: Pixels
    digest: bytes


class ImageTask(BatchedTask):
    """It remembers what the latest pictures gave, so that they needn't run again."""

    output: ClassVar[Output]
    reads_text = False  # beside pictures

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        try:
            from inferry.tasks.image_models import load_image_model
        except ImportError as error:
            raise missing_extra("A model that reads images", "images") from error
        self._model = load_image_model(checkpoint, settings, self.output)
        self._ids, self._width = [0] * self._model.graph.context, self._model.graph.output.width
        current_account().charge("cache", limits.IMAGE_RESULT_BYTES)
        self._latest = LruCache[Floats](limits.IMAGE_RESULT_BYTES)
        self._runs_anywhere = settings.device == "cpu"  # PyTorch has state for each thread
        self._start_queue(self._run, settings, self._model.step_tokens)

    def describe(self) -> dict[str, str | int]:
        return self._model.describe()

    def close(self) -> None:
        super().close()
        self._model.executor.close()

    def _read(self, images: Images) -> Work[list[Floats]]:
        sequences, held = [], 0
        for index, item in enumerate(images.items):
            sequences.append(sequence := self._sequence(item, images.name_of(index)))
            held += sequence.pixels.nbytes if isinstance(sequence, _Picture) else 0
            if held > limits.PIXEL_BYTES:
                raise InvalidRequestError(
                    f"The pixels up to {images.name_of(index)} are over the limit of "
                    f"{limits.PIXEL_BYTES} bytes. Send fewer pictures, or smaller ones.",
                    param=images.name,
                )
        return Work(sequences, [False] * len(sequences), list, held)

    def _sequence(self, item: object, name: str) -> object:
        pixels = np.ascontiguousarray(self._model.read(item, name))
        digest = sha256(pixels.data).digest() + b"%d" % len(pixels)
        return _Picture(self._ids, pixels, digest)

    def _run(self, pictures: list[Any]) -> list[Floats]:
        known = {x.digest: row for x in pictures if (row := self._latest.get(x.digest)) is not None}
        if new := {each.digest: each.pixels for each in pictures if each.digest not in known}:
            for digest, row in zip(new, self._model.run(list(new.values())), strict=True):
                known[digest] = row.copy()
                self._latest.put(digest, known[digest], row.nbytes + _ENTRY_BYTES)
        return [known[each.digest].copy() for each in pictures]


class ImageClassification(ImageTask):
    action, output = "classify images", Output.CLASSES

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.labels, self._score = checkpoint.config.labels(), scoring_of(checkpoint.config)
        super().__init__(checkpoint, settings)

    def classify(self, images: Images) -> Work[list[list[Label]]]:
        work = self._read(images)
        return work.then(lambda rows: [best_first(self.labels, self._score(x)) for x in rows])


class ImageEmbedding(ImageTask):
    """A picture's vector is the last state of its class token."""

    action, output = "embed images", Output.STATES
    _normalizes = False

    def describe(self) -> dict[str, str | int]:
        return {**super().describe(), "dimensions": self._width}

    def embed(
        self, images: Images, *, dimensions: object = None, normalize: bool | None = None
    ) -> Work[Floats]:
        width = self._width if dimensions is None else dimensions
        width = check_number("dimensions", width, Integral, 1, self._width)
        normalizes = self._normalizes if normalize is None else normalize
        return self._read(images).then(partial(as_vectors, width, normalizes))
