"""The pictures of a conversation, as tiles and as the tokens that stand for those."""

import logging
from collections.abc import Sequence
from functools import partial
from hashlib import blake2b
from typing import NamedTuple

from inferry.core import limits
from inferry.core.background import stop_if_cancelled
from inferry.core.conversation import Picture
from inferry.core.errors import (
    ContextLengthError,
    InferryError,
    InvalidRequestError,
    LoadError,
    missing_extra,
)
from inferry.core.lru import LruCache
from inferry.core.memory import current_account
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.graph import Graph
from inferry.engine.loading import ForeignGraph
from inferry.engine.recording import record_vision
from inferry.engine.tiles import PlacedTile, Tile, Vision
from inferry.tasks.tokenizer import Tokenizer

log = logging.getLogger("inferry")

_TEXT_ONLY = (
    "This model takes text alone. SmolVLM, Idefics3 and Gemma 3 take pictures, if they are saved "
    "as safetensors, with their processors."
)
_SEPARATOR = "<fake_token_around_image>"


class _Tiles(NamedTuple):
    """One picture's. The last shows all of it, and any others are its parts, row by row."""

    tiles: list[Tile]
    across: int


class PictureReader:
    """Remembers the latest pictures, so that they are neither decoded nor encoded again."""

    def __init__(self, checkpoint: Checkpoint, graph: Graph, tokenizer: Tokenizer) -> None:
        """A model whose pictures can't be read still takes text."""
        self.vision: Vision | None = None
        self._refusal = _TEXT_ONLY
        try:
            vision = None if isinstance(graph, ForeignGraph) else record_vision(checkpoint)
            if vision:
                self._prepare(vision, tokenizer)
                graph.accept_embeddings()
        except InferryError as error:
            self._refusal = f"This model takes text alone. {error}"
            log.warning("%s", self._refusal)

    def _prepare(self, vision: Vision, tokenizer: Tokenizer) -> None:
        try:
            from inferry.tasks.images import read_tiles
        except ImportError as error:
            raise missing_extra("Reading pictures", "images") from error
        self._read_tiles = partial(read_tiles, processing=vision.processing)
        self._is_tiled = vision.processing.tiling is not None
        # What a template writes for a picture, and the token that is repeated for a tile.
        self._placeholder = "<image>" if self._is_tiled else "<start_of_image>"
        self._token_text = "<image>" if self._is_tiled else "<image_soft_token>"
        if not tokenizer.has_token(self._token_text):
            raise LoadError(f"Its tokenizer lacks {self._token_text}.")
        [self._token] = tokenizer.encode(self._token_text, add_specials=False)
        current_account().charge("cache", limits.TILE_CACHE_BYTES)
        self.vision, self._latest = vision, LruCache[_Tiles](limits.TILE_CACHE_BYTES)

    def check(self, pictures: Sequence[Picture]) -> None:
        if pictures and not self.vision:
            name = pictures[0].name
            raise InvalidRequestError(f"{name} is a picture. {self._refusal}", param=name)
        if len(pictures) > limits.CHAT_IMAGES:
            raise InvalidRequestError(
                f"messages has {len(pictures)} pictures, and the limit is {limits.CHAT_IMAGES}.",
                param="messages",
            )

    def check_earlier(self, tokens: Sequence[int]) -> None:
        if self.vision and self._token in tokens:
            raise InvalidRequestError(
                "context holds the tokens of a picture, but not the picture. Send the whole "
                "conversation to /api/chat.",
                param="context",
            )

    def expand(self, text: str, pictures: Sequence[Picture], room: int) -> tuple[str, list[Tile]]:
        """Writes each picture's tokens where a template has put it. They must be within `room`."""
        tiles: list[Tile] = []
        for picture in sorted(pictures, key=lambda each: text.find(each.mark)):
            if (written := self._placeholder + picture.mark) not in text:
                raise InvalidRequestError(
                    f"The model's chat template has no place for the picture {picture.name}. Put "
                    "it in a user's message.",
                    param=picture.name,
                )
            own = self._read(picture)
            tiles += own.tiles
            if (count := len(tiles) * tiles[0].num_tokens) > room:
                raise ContextLengthError(
                    f"The pictures up to {picture.name} take {count} tokens, but this model's "
                    f"maximum context length is {room} tokens.",
                    param=picture.name,
                )
            text = text.replace(written, self._tokens_of(own))
        return text, tiles

    def place(self, tokens: Sequence[int], tiles: Sequence[Tile]) -> list[PlacedTile]:
        positions = [i for i, token in enumerate(tokens) if token == self._token]
        if len(positions) != len(tiles) * tiles[0].num_tokens:
            raise InvalidRequestError(
                f"Beside pictures, no text may hold {self._token_text}, which stands for them.",
                param="messages",
            )
        return list(map(PlacedTile, positions[:: tiles[0].num_tokens], tiles))

    def _read(self, picture: Picture) -> _Tiles:
        assert self.vision
        stop_if_cancelled()
        key = blake2b(picture.content).digest()
        if not (own := self._latest.get(key)):
            squares, across = self._read_tiles(picture.content, picture.name)
            digests = (blake2b(b"%b%d" % (key, i)).digest() for i in range(len(squares)))
            tiles = [Tile(*each, self.vision) for each in zip(digests, squares, strict=True)]
            own = _Tiles(tiles, across)
        self._latest.put(key, own, sum(tile.num_bytes for tile in own.tiles))
        return own

    def _tokens_of(self, picture: _Tiles) -> str:
        run = self._token_text * picture.tiles[0].num_tokens
        if not self._is_tiled:
            return f"\n\n<start_of_image>{run}<end_of_image>\n\n"
        text, across = "", picture.across
        for row in range((len(picture.tiles) - 1) // across):
            cells = (f"{_SEPARATOR}<row_{row + 1}_col_{i + 1}>{run}" for i in range(across))
            text += "".join(cells) + "\n"
        return (text and text + "\n") + f"{_SEPARATOR}<global-img>{run}{_SEPARATOR}"
