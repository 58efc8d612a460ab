"""Pictures in a prompt. A picture is cut into square tiles, and each becomes a run of tokens."""

from collections.abc import Callable
from typing import NamedTuple

from inferry.engine.executors.base import Executor, Feed, Floats, Step
from inferry.engine.graph import Graph
from inferry.engine.image_processing import ImageProcessing, Pixels


class Vision(NamedTuple):
    """The part of a language model that sees."""

    tower: Graph  # has a row for each patch of a tile
    # Makes one row of each square of neighbouring patches: [tokens, patches, width].
    merge: Callable[[Floats], Floats]
    projector: Graph  # from those rows to embeddings. Its context is a tile's tokens
    processing: ImageProcessing
    is_causal: bool  # if not, a tile's tokens all see one another, so they must share a step


class Tile:
    """Requests may share one. Only the engine's thread changes it."""

    def __init__(self, digest: bytes, pixels: Pixels, vision: Vision) -> None:
        self.digest = digest
        self.pixels: Pixels | None = pixels  # until it is encoded
        self.embeddings: Floats | None = None
        self.num_tokens, self.num_patches = vision.projector.context, vision.tower.context
        self.is_causal = vision.is_causal
        self._encoded_bytes = 4 * self.num_tokens * vision.projector.output.width

    @property
    def num_bytes(self) -> int:
        """The most that it will hold from now on."""
        pixels = self.pixels
        return max(self._encoded_bytes, 0 if pixels is None else pixels.nbytes)


class PlacedTile(NamedTuple):
    start: int  # the position of its first token
    tile: Tile

    @property
    def end(self) -> int:
        return self.start + self.tile.num_tokens


class TileEncoder:
    def __init__(self, vision: Vision, tower: Executor, projector: Executor) -> None:
        self._vision, self._tower, self._projector = vision, tower, projector
        self.weight_bytes = tower.weight_bytes + projector.weight_bytes
        self.num_encoded = 0

    def encode(self, tile: Tile) -> None:
        vision = self._vision
        assert tile.pixels is not None
        states = _run(self._tower, vision.processing.patches(tile.pixels, vision.tower.patch_side))
        across = round(tile.num_tokens**0.5)
        side = round(tile.num_patches**0.5) // across
        squares = states.reshape(across, side, across, side, -1).swapaxes(1, 2)
        merged = vision.merge(squares.reshape(tile.num_tokens, side**2, -1))
        tile.embeddings, tile.pixels = _run(self._projector, merged).copy(), None
        self.num_encoded += 1

    def close(self) -> None:
        self._tower.close()
        self._projector.close()


def _run(executor: Executor, rows: Floats) -> Floats:
    return executor.run(Step([Feed([0] * len(rows), 0, (), 0, inputs=rows)]))
