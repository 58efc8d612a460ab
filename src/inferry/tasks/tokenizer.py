"""Text to token ids, and token ids to bytes."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

from inferry.core.errors import InvalidRequestError, LoadError, quote
from inferry.engine.config import read_json

_SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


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

    @classmethod
    def load(cls, folder: Path, model_type: str) -> "Tokenizer | None":
        """The folder's tokenizer, if it has one."""
        settings = read_json(folder / "special_tokens_map.json", optional=True)
        settings |= read_json(folder / "tokenizer_config.json", optional=True)
        try:
            specials = {
                name: _text(settings[name]) for name in _SPECIAL_NAMES if settings.get(name)
            }
            if (file := folder / "tokenizer.json").exists():
                inner = tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig"))
            elif (folder / "vocab.json").exists() or (folder / "merges.txt").exists():
                inner = _from_vocabulary(folder, model_type, settings, specials)
            else:
                return None
            return cls(inner, specials)
        except LoadError:
            raise
        except Exception as error:  # the library raises plain Exception
            raise LoadError(f"Can't read the tokenizer in {folder}: {error}") from error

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


def _ids_of(inner: tokenizers.Tokenizer, name: str) -> list[int]:
    token = inner.token_to_id(name)
    return [] if token is None else [token]


def _text(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


@cache
def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write a printable byte as itself, and the others from U+0100 on."""
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    letters = {byte: chr(256 + i) for i, byte in enumerate(hidden)}
    return {letters.get(byte, chr(byte)): byte for byte in range(256)}


def _from_vocabulary(
    folder: Path, model_type: str, settings: dict[str, Any], specials: dict[str, str]
) -> tokenizers.Tokenizer:
    """Assembles the tokenizer that `vocab.json` and `merges.txt` imply. Completes `specials`."""
    kind = settings.get("tokenizer_class") or ("Qwen2" if "qwen" in model_type else "GPT2")
    if not kind.startswith(("GPT2", "Qwen2")):
        raise LoadError(f"The tokenizer_class {quote(kind)} needs a tokenizer.json in {folder}.")
    lines = (folder / "merges.txt").read_text("utf-8-sig").split("\n")
    pairs = (line.split(" ") for line in lines if line and not line.startswith("#version"))
    merges = [(left, right) for left, right in pairs]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(read_json(folder / "vocab.json"), merges))
    inner.decoder = decoders.ByteLevel()
    prefix_space = bool(settings.get("add_prefix_space"))
    if kind.startswith("Qwen2"):
        inner.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
        letters = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
        inner.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    else:
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
        specials.setdefault("bos_token", "<|endoftext|>")
    specials.setdefault("eos_token", "<|endoftext|>")

    listed = read_json(folder / "added_tokens.json", optional=True)
    added = {token: {"content": text} for text, token in listed.items()}
    added |= {
        int(token): entry for token, entry in settings.get("added_tokens_decoder", {}).items()
    }
    inner.add_tokens([AddedToken(**added[token]) for token in sorted(added)])
    inner.add_special_tokens(
        [*specials.values(), *map(_text, settings.get("additional_special_tokens") or [])]
    )
    if settings.get("add_bos_token"):
        bos = specials["bos_token"]
        inner.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, inner.token_to_id(bos))]
        )
    return inner
