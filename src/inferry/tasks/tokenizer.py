"""Text to token ids, and token ids to bytes."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from inferry.core.background import stop_if_cancelled
from inferry.core.errors import InvalidRequestError, quote
from inferry.tasks.sample_text import SAMPLE_TEXT

_GROUP_CHARACTERS = 1 << 17
_CHARACTERS_PER_TOKEN = 8  # more than most texts have
_SAFE_WORDS = 64  # more than the spelling of any special token falls into
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

Offsets = NDArray[np.int32]


class Frame(NamedTuple):
    """The special tokens around one text, or around two."""

    # For each token its id and type. Where a text goes, the id is -1, or -2 for the second.
    places: list[tuple[int, int]]
    num_specials: int

    @property
    def num_leading(self) -> int:
        """Before the first text."""
        return [token for token, _ in self.places].index(-1)

    def fill(self, texts: list[list[int]]) -> tuple[list[int], list[int]]:
        """The ids and types of the whole."""
        ids: list[int] = []
        types: list[int] = []
        for token, kind in self.places:
            part = [token] if token >= 0 else texts[~token]
            ids += part
            types += [kind] * len(part)
        return ids, types


class Tokenizer:
    closes_gaps = False  # whether its texts lose the spaces before punctuation
    keeps_end = False  # of a text that is too long

    def __init__(self, inner: tokenizers.Tokenizer, specials: dict[str, str]) -> None:
        inner.no_padding()
        inner.no_truncation()
        if isinstance(model := inner.model, tokenizers.models.BPE):
            # Each thread would keep up to 4 MB of words, and go on keeping them after an unload.
            model._resize_cache(0)
        self._inner = inner
        self.specials = specials  # such as "eos_token", with its text
        self._added = inner.get_added_tokens_decoder()
        self._is_byte_level = inner.decode(_ids_of(inner, "Ġ")) == " "
        # Any word will do: it stands before a token to show how that reads in mid-text.
        self._anchor = inner.encode("a", add_special_tokens=False).ids
        self._pieces: dict[int, bytes] = {}
        self._ids: dict[int, int] = {}
        self._frames: dict[int, Frame] = {}

    def encode(self, text: str, *, add_specials: bool) -> list[int]:
        return self.encode_all([check_unicode(text, "The text")], add_specials=add_specials)[0]

    def encode_all(self, texts: list[str], *, add_specials: bool) -> list[list[int]]:
        """The texts must be valid Unicode."""
        stop_if_cancelled()
        # Unlike the library's `encode`, this lets other threads run meanwhile.
        encodings = self._inner.encode_batch_fast(texts, add_special_tokens=add_specials)
        return [encoding.ids for encoding in encodings]

    def encode_starts(self, texts: Iterable[str], count: int) -> Iterator[list[int]]:
        """The first `count` tokens of each text, or its last if it `keeps_end`, with no specials.

        The library takes hundreds of bytes for a token, so it is given little at a time.
        """
        group: list[str] = []
        size = 0
        for text in texts:
            is_long = len(text) > _CHARACTERS_PER_TOKEN * count and not self.keeps_end
            if group and (is_long or size + len(text) > _GROUP_CHARACTERS):
                yield from self._encode_group(group, count)
                group, size = [], 0
            if is_long:
                yield self._shared(self._encode_start(text, count))
            else:
                group.append(text)
                size += len(text)
        if group:
            yield from self._encode_group(group, count)

    def has_far_more_tokens(self, text: str, count: int) -> bool:
        """Than `count`, so that a part of it is enough to tell."""
        size = max(_CHARACTERS_PER_TOKEN * count, _GROUP_CHARACTERS // 2)
        while size < len(text):
            if len(self.encode(text[:size], add_specials=False)) > 2 * count + _SAFE_WORDS:
                return True
            size *= 2
        return False

    def _encode_group(self, texts: list[str], count: int) -> Iterator[list[int]]:
        for ids in self.encode_all(texts, add_specials=False):
            yield self._shared(ids[-count:] if self.keeps_end else ids[:count])

    def _encode_start(self, text: str, count: int) -> list[int]:
        """Words are tokenized apart, so a cut changes no token that lies some words before it."""
        size = 2 * count
        while size < len(text):
            stop_if_cancelled()
            [start] = self._inner.encode_batch([text[:size]], add_special_tokens=False)
            words = [word or 0 for word in start.word_ids]
            if len(words) > count and words[-1] - words[count] > _SAFE_WORDS:
                return list(start.ids[:count])
            size *= 2
        return self.encode_all([text], add_specials=False)[0][:count]

    def _shared(self, ids: list[int]) -> list[int]:
        """With one object for each id, a token that waits in a queue takes 8 bytes and not 40."""
        return list(map(self._ids.setdefault, ids, ids))

    def frame(self, num_texts: int) -> Frame:
        """Lets a text be tokenized once, then cut to fit and paired with many others."""
        if num_texts not in self._frames:
            self.encode("a", add_specials=False)  # refused, if the model takes no text
            probe = self._inner.encode("a", "a" if num_texts == 2 else None)
            places: list[tuple[int, int]] = []
            for token, kind, text in zip(
                probe.ids, probe.type_ids, probe.sequence_ids, strict=True
            ):
                if text is None or (~text, kind) not in places:
                    places.append((token if text is None else ~text, kind))
            self._frames[num_texts] = Frame(places, len(places) - num_texts)
        return self._frames[num_texts]

    def is_framed(self, tokens: list[int]) -> bool:
        """Whether they have the special tokens that this tokenizer puts around every text."""
        frame = [token for token, _ in self.frame(1).places]
        before, after = frame[: frame.index(-1)], frame[frame.index(-1) + 1 :]
        return tokens[: len(before)] == before and tokens[len(tokens) - len(after) :] == after

    def sample(self) -> list[int]:
        """The tokens of some ordinary text."""
        ids: list[int] = self._inner.encode(SAMPLE_TEXT).ids
        return ids

    def decode(self, tokens: list[int]) -> str:
        text: str = self._inner.decode(tokens, skip_special_tokens=False)
        return text

    def id_of(self, special: str) -> int | None:
        """The id of "eos_token", for example."""
        ids = _ids_of(self._inner, self.specials.get(special, ""))
        return ids[0] if ids else None

    def token_names(self) -> dict[int, str]:
        """By their ids, apart from those that were added to the vocabulary."""
        names = self._inner.get_vocab(with_added_tokens=False)
        return {token: name for name, token in names.items() if token not in self._added}

    def is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    def has_token(self, text: str) -> bool:
        """Whether the text is one of the tokens that were added to the vocabulary."""
        return any(token.content == text for token in self._added.values())

    def specials_in(self, text: str) -> frozenset[int]:
        return frozenset(i for i, x in self._added.items() if x.special and x.content in text)

    def text_pieces(self, count: int, spelled: Collection[int]) -> list[bytes]:
        """What each token adds to an answer's text. Only the special ones named add any."""
        hidden = {token for token in self._added if self.is_special(token)}.difference(spelled)
        return [b"" if token in hidden else self._find_piece(token) for token in range(count)]

    def spans(self, text: str, *, add_specials: bool) -> list[tuple[int, int, int]]:
        """Each token of a text, with the characters at which it begins and ends."""
        self.encode("a", add_specials=False)  # refused, if the model takes no text
        [encoding] = self._inner.encode_batch([text], add_special_tokens=add_specials)
        return [(token, *span) for token, span in zip(encoding.ids, encoding.offsets, strict=True)]

    def encode_with_offsets(self, text: str) -> tuple[list[int], Offsets]:
        """With no special tokens. The characters at which each begins and ends are a row."""
        stop_if_cancelled()
        spans = np.array(self.spans(text, add_specials=False), np.int32).reshape(-1, 3)
        return self._shared(spans[:, 0].tolist()), spans[:, 1:]

    def piece(self, token: int) -> bytes:
        """What a token stands for in mid-text, which may be part of a character."""
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._find_piece(token)
        return piece

    def opening_piece(self, token: int) -> bytes:
        """The same at the start of a text, where SentencePiece drops a space."""
        piece = self.piece(token)
        drops_space = piece.startswith(b" ") and not self._inner.decode([token]).startswith(" ")
        return piece[1:] if drops_space else piece

    def _find_piece(self, token: int) -> bytes:
        name: str | None = self._inner.id_to_token(token)
        if name is None:  # a model's vocabulary may be padded beyond its tokenizer's
            return b""
        if self._is_byte_level and _byte_alphabet().keys() >= {*name}:
            if token not in self._added:
                return bytes(map(_byte_alphabet().__getitem__, name))
        elif match := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(match[1])
        if token in self._added:
            return name.encode()
        text: str = self._inner.decode([*self._anchor, token])
        return text.removeprefix(self._inner.decode(self._anchor)).encode()


class NumberTokenizer(Tokenizer):
    """For a model with no tokenizer: prompts are token ids, and text is their numbers."""

    def __init__(self) -> None:
        super().__init__(tokenizers.Tokenizer(tokenizers.models.BPE()), {})

    def encode_all(self, texts: list[str], *, add_specials: bool) -> list[list[int]]:
        raise InvalidRequestError(
            "This model takes token ids only: its folder has no tokenizer.json, no vocab.txt, nor "
            "vocab.json with merges.txt."
        )

    def is_framed(self, tokens: list[int]) -> bool:
        return True

    def decode(self, tokens: list[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode()

    def _find_piece(self, token: int) -> bytes:
        return b" %d" % token


def check_unicode(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"{name} is not valid Unicode at character {error.start}."
        ) from error
    return text


def check_ids(tokens: Sequence[Any], vocabulary: int, name: str) -> list[int]:
    if {*map(type, tokens)} == {int} and min(tokens) >= 0 and max(tokens) < vocabulary:
        return list(tokens)  # the usual case, several times faster than the loop
    for token in tokens:
        if not (type(token) is int or isinstance(token, np.integer)) or not 0 <= token < vocabulary:
            raise InvalidRequestError(
                f"{name} holds {quote(token)}, but token ids run from 0 to {vocabulary - 1}.",
                param=name,
            )
    return list(map(int, tokens))


def _ids_of(inner: tokenizers.Tokenizer, name: str) -> list[int]:
    token = inner.token_to_id(name)
    return [] if token is None else [token]


@cache
def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write a printable byte as itself, and the others from U+0100 on."""
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    letters = {byte: chr(256 + i) for i, byte in enumerate(hidden)}
    return {letters.get(byte, chr(byte)): byte for byte in range(256)}
