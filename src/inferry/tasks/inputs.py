"""From the texts, pairs and token ids that callers send to whole sequences that fit a model."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from numbers import Integral
from typing import NamedTuple

from inferry.core import limits
from inferry.core.errors import ContextLengthError, InvalidRequestError, quote
from inferry.engine.direct import Tokens
from inferry.tasks.tokenizer import Tokenizer, check_ids, check_unicode

Text = str | list[int]
Pair = tuple[Text, Text]
Input = Text | Pair

# How many tokens to keep of each of two texts, given their lengths and the room for both.
Sharing = Callable[[int, int, int], tuple[int, int]]


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """As transformers cuts a pair. An odd place goes to the longer text, or else to the second."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


class Inputs(NamedTuple):
    """A call's inputs, and the name that its errors know them by."""

    items: list[Input]
    name: str
    is_lone: bool  # it gave one input, rather than a list
    # True: texts get the model's special tokens, and ids must have them. False: neither.
    # None: texts get them, and ids are used as given.
    specials: bool | None = None
    max_tokens: int | None = None  # of each sequence, if that is less than the model's context

    @classmethod
    def of(cls, given: object, name: str, *, allows_blank_half: bool = False) -> "Inputs":
        """A tuple is a pair. Inside a list, so is a list of two texts, for JSON has no tuples."""
        given = _plain(given)
        is_list = isinstance(given, Sequence) and not isinstance(given, str | bytes)
        items = list(given) if isinstance(given, Sequence) and is_list else []
        is_pair = isinstance(given, tuple) and len(items) == 2 and not _is_pair(items[0])
        is_lone = not is_list or is_pair or (bool(items) and isinstance(items[0], Integral))
        inputs = cls([], name, is_lone)
        for index, item in enumerate([given] if is_lone else items):
            inputs.items.append(_check(_plain(item), inputs.name_of(index), allows_blank_half))
        return inputs

    def name_of(self, index: int) -> str:
        return self.name if self.is_lone else f"{self.name}[{index}]"

    def too_long(self, index: int, tokens: int, limit: int, beside: str = "") -> ContextLengthError:
        count = f"at least {tokens}" if tokens >= _counted(limit) else tokens
        return ContextLengthError(
            f"{self.name_of(index)} has {count} tokens{beside}, and this model's maximum context "
            f"length is {limit}. Shorten it, or set truncate to true.",
            param=self.name,
        )


def _counted(limit: int) -> int:
    """How many of a text's tokens are found. They are enough to say by how much it is too long."""
    return max(4 * limit, 2048)


def check_text(text: object, name: str, *, may_be_blank: bool = False) -> Text:
    text = _plain(text)
    if isinstance(text, bytes) or not isinstance(text, Sequence):
        raise InvalidRequestError(
            f"{name} must be text or a list of token ids, not {quote(text)}.", param=name
        )
    if not text and not may_be_blank:
        raise InvalidRequestError(f"{name} is empty.", param=name)
    if len(text) > limits.PROMPT_CHARACTERS:
        raise ContextLengthError(
            f"{name} has a length of {len(text)}, and the limit is {limits.PROMPT_CHARACTERS}, "
            "even with truncation.",
            param=name,
        )
    return check_unicode(text, name) if isinstance(text, str) else list(text)


def _plain(value: object) -> object:
    """Arrays, tensors and pandas' series become lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_pair(item: object) -> bool:
    is_two = isinstance(item, tuple | list) and len(item) == 2
    return is_two and not any(isinstance(half, Integral | float) for half in item)  # type: ignore[attr-defined]


def _check(item: object, name: str, allows_blank_half: bool) -> Input:
    if not isinstance(item, tuple | list) or not _is_pair(item):
        return check_text(item, name)
    first, second = (
        check_text(half, f"{name}[{i}]", may_be_blank=allows_blank_half)
        for i, half in enumerate(item)
    )
    if not first and not second:
        raise InvalidRequestError(f"{name} is empty.", param=name)
    return first, second


class Reader:
    """A model's tokenizer, and the sizes that its sequences must keep to."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, types: int, limit: int) -> None:
        self.tokenizer, self.vocabulary, self._has_types = tokenizer, vocabulary, types > 1
        self.limit = limit

    def split(self, inputs: Inputs, edit: Callable[[str], str] = str) -> Iterator[list[list[int]]]:
        """The tokens of each input's text, or of its two, with no special ones added."""
        parts = [item if isinstance(item, tuple) else (item,) for item in inputs.items]
        texts = (edit(text) for own in parts for text in own if isinstance(text, str))
        encoded = self.tokenizer.encode_starts(texts, _counted(self.limit))
        for index, own in enumerate(parts):
            name = inputs.name_of(index)
            if inputs.specials and isinstance(ids := inputs.items[index], list):
                self._check_framed(ids, name)
            given = (next(encoded) if isinstance(text, str) else text for text in own)
            yield [check_ids(ids, self.vocabulary, name) for ids in given]

    def _check_framed(self, ids: list[int], name: str) -> None:
        if not self.tokenizer.is_framed(ids):
            raise InvalidRequestError(
                f"{name} is token ids without the special ones that this model's tokenizer adds, "
                "so they may be another tokenizer's. Send text: in LangChain, set "
                "check_embedding_ctx_length=False. If they are meant, set add_special_tokens to "
                "false.",
                param=name,
            )

    def read(
        self, inputs: Inputs, truncate: bool, edit: Callable[[str], str] = str
    ) -> tuple[list[Tokens], list[bool]]:
        """A sequence for each input, and whether it was cut. Token ids are used as given."""
        limit = self.limit_for(inputs)
        sequences, cuts = [], []
        for index, parts in enumerate(self.split(inputs, edit)):
            if isinstance(inputs.items[index], list) or inputs.specials is False:
                ids = list(chain(*parts))
                sequence, length = Tokens(self._cut(ids, limit)), len(ids)
            else:
                sequence, length = self.join(parts, limit)
            if not length:
                raise InvalidRequestError(f"{inputs.name_of(index)} is empty.", param=inputs.name)
            if length > limit and not truncate:
                raise inputs.too_long(index, length, limit)
            sequences.append(sequence)
            cuts.append(length > limit)
        return sequences, cuts

    def limit_for(self, inputs: Inputs) -> int:
        return min(self.limit, inputs.max_tokens or self.limit)

    def room(self, num_parts: int, limit: int) -> int:
        """What the special tokens leave of `limit`."""
        return max(0, limit - self.tokenizer.frame(num_parts).num_specials)

    def join(
        self, parts: list[list[int]], limit: int, share: Sharing = longest_first
    ) -> tuple[Tokens, int]:
        """One text or two among their special tokens, cut to `limit`, and their length uncut."""
        frame, room = self.tokenizer.frame(len(parts)), self.room(len(parts), limit)
        length = sum(map(len, parts))
        if length > room:
            kept = share(len(parts[0]), len(parts[1]), room) if len(parts) == 2 else (room,)
            parts = list(map(self._cut, parts, kept))
        ids, types = frame.fill(parts)
        return Tokens(
            ids, types if self._has_types and any(types) else ()
        ), length + frame.num_specials

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids[max(0, len(ids) - count) :] if self.tokenizer.keeps_end else ids[:count]
