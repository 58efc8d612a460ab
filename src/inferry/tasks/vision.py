"""Labels or a vector for each picture."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import numpy as np

from inferry.core import limits
from inferry.core.checks import check_number
from inferry.core.errors import InvalidRequestError, missing_extra
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.direct import Encoder, Tokens
from inferry.engine.executors.base import Floats
from inferry.engine.image_processing import ImageProcessing, Pixels
from inferry.engine.loading import Settings
from inferry.engine.models.outputs import Output
from inferry.engine.recording import record
from inferry.tasks.classification import scoring_of
from inferry.tasks.embedding import as_vectors
from inferry.tasks.queueing import BatchedTask, Work
from inferry.tasks.scores import Label, best_first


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


class ImageTask(BatchedTask):
    output: ClassVar[Output]
    reads_text = False  # beside pictures

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        try:
            from inferry.tasks.images import read_image
        except ImportError as error:
            raise missing_extra("A model that reads images", "images") from error
        self._processing = ImageProcessing.of(checkpoint)
        self._read_image = partial(read_image, processing=self._processing)
        graph = record(checkpoint, self.output)
        self._ids, self._width = [0] * graph.context, graph.output.width
        self._side = graph.patch_side
        self._encoder = Encoder(checkpoint.path, graph, settings)
        self._runs_anywhere = settings.device == "cpu"  # PyTorch has state for each thread
        self._start_queue(self._run, settings, self._encoder.step_tokens)

    def describe(self) -> dict[str, str | int]:
        executor, size = self._encoder.executor, "{}x{}".format(*self._processing.size)
        return {**executor.describe(), "image_size": size, "weight_bytes": executor.weight_bytes}

    def close(self) -> None:
        super().close()
        self._encoder.executor.close()

    def _read(self, images: Images) -> Work[list[Floats]]:
        sequences = [self._sequence(each, images.name_of(i)) for i, each in enumerate(images.items)]
        held = sum(each.pixels.nbytes for each in sequences if isinstance(each, _Picture))
        return Work(sequences, [False] * len(sequences), list, held)

    def _sequence(self, item: object, name: str) -> object:
        return _Picture(self._ids, self._read_image(item, name))

    def _run(self, pictures: list[Any]) -> Floats | list[Floats]:
        patches = (self._processing.patches(each.pixels, self._side) for each in pictures)
        # A class token comes first, and has no pixels.
        rows = (np.pad(each, ((len(self._ids) - len(each), 0), (0, 0))) for each in patches)
        return self._encoder.run([Tokens(self._ids, inputs=each) for each in rows])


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
