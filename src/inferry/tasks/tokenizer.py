"""Text to token ids, and token ids to bytes."""

import re
from functools import cache

import tokenizers

from inferry.core.errors import InvalidRequestError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    def __init__(self, inner: tokenizers.Tokenizer, specials: dict[str, str]) -> None:
        inner.no_padding()
        inner.no_truncation()
        self._inner = inner
        self.specials = specials  # such as "eos_token", with its text
        self._added = inner.get_added_tokens_decoder()
        self._is_byte_level = inner.decode(_ids_of(inner, "Ġ")) == " "
        # Any word will do: it stands before a token to show how that reads in mid-text.
        self._anchor = inner.encode("a", add_special_tokens=False).ids
        self._pieces: dict[int, bytes] = {}

    def encode(self, text: str, *, add_specials: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(
                f"The text is not valid Unicode at character {error.start}."
            ) from error
        # Unlike `encode`, this lets other threads run meanwhile.
        encoding = self._inner.encode_batch_fast([text], add_special_tokens=add_specials)[0]
        ids: list[int] = encoding.ids
        return ids

    def decode(self, tokens: list[int]) -> str:
        text: str = self._inner.decode(tokens, skip_special_tokens=False)
        return text

    def id_of(self, special: str) -> int | None:
        """The id of "eos_token", for example."""
        ids = _ids_of(self._inner, self.specials.get(special, ""))
        return ids[0] if ids else None

    def is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special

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
        if self._is_byte_level and all(letter in _byte_alphabet() for letter in name):
            if token not in self._added:
                return bytes(_byte_alphabet()[letter] for letter in name)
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

    def encode(self, text: str, *, add_specials: bool) -> list[int]:
        raise InvalidRequestError(
            "This model takes token ids only: its folder has no tokenizer.json, nor vocab.json "
            "with merges.txt."
        )

    def decode(self, tokens: list[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode()

    def piece(self, token: int) -> bytes:
        return b" %d" % token


def _ids_of(inner: tokenizers.Tokenizer, name: str) -> list[int]:
    token = inner.token_to_id(name)
    return [] if token is None else [token]


@cache
def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write a printable byte as itself, and the others from U+0100 on."""
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    letters = {byte: chr(256 + i) for i, byte in enumerate(hidden)}
    return {letters.get(byte, chr(byte)): byte for byte in range(256)}
