"""From a model's answers to OpenAI's JSON."""

import codecs
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar

from inferry.core.errors import InferryError
from inferry.core.generation import Completion, TokenLogprob
from inferry.protocols.openai.parsing import Call
from inferry.tasks.job import Delta
from inferry.tasks.tokenizer import Tokenizer

Json = dict[str, Any]


def error_json(error: InferryError) -> Json:
    if error.status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


class Reply(ABC):
    """The response to one call, whole or in chunks."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, call: Call, tokenizer: Tokenizer) -> None:
        self._call, self._tokenizer = call, tokenizer
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if call.streams else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, completions: list[Completion]) -> Json:
        choices = [
            self._choice(Delta(i, each.text, each.logprobs or [], each.finish_reason))
            for i, each in enumerate(completions)
        ]
        return {**self._head, "choices": choices, "usage": self._usage(completions)}

    def opening_chunks(self) -> Iterator[Json]:
        yield from ()

    def chunk(self, delta: Delta) -> Json:
        return self._chunk_of(self._choice(delta))

    def closing_chunks(self, completions: list[Completion]) -> Iterator[Json]:
        if self._call.streams_usage:
            yield {**self._head, "choices": [], "usage": self._usage(completions)}

    @abstractmethod
    def _content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...

    def _chunk_of(self, choice: Json) -> Json:
        chunk = {**self._head, "choices": [choice]}
        return {**chunk, "usage": None} if self._call.streams_usage else chunk

    def _choice(self, delta: Delta) -> Json:
        return {
            "index": delta.choice,
            **self._content(delta),
            "logprobs": None if self._call.sampling.logprobs is None else self._logprobs(delta),
            "finish_reason": delta.finish_reason,
        }

    def _usage(self, completions: list[Completion]) -> Json:
        firsts = completions[:: self._call.sampling.n]  # a prompt counts once, whatever n is
        prompt = sum(each.prompt_tokens for each in firsts)
        answer = sum(len(each.token_ids) for each in completions)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
        }

    def _spell(self, token: int) -> str:
        """A token's text. Part of a character is spelled in bytes, so that it stays distinct."""
        piece = self._tokenizer.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self) -> Iterator[Json]:
        for index in range(self._call.sampling.n):
            role = {"role": "assistant", "content": ""}
            yield self._chunk_of(
                {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
            )

    def _content(self, delta: Delta) -> Json:
        if self._call.streams:
            return {"delta": {"content": delta.text} if delta.text else {}}
        return {"message": {"role": "assistant", "content": delta.text, "refusal": None}}

    def _logprobs(self, delta: Delta) -> Json:
        def entry(token: int, logprob: float) -> Json:
            piece = self._tokenizer.piece(token)
            return {"token": self._spell(token), "logprob": logprob, "bytes": list(piece)}

        content = [
            {**entry(token, logprob), "top_logprobs": [entry(*other) for other in top.items()]}
            for token, logprob, top in delta.logprobs
        ]
        return {"content": content, "refusal": None}


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, call: Call, tokenizer: Tokenizer) -> None:
        super().__init__(model, call, tokenizer)
        self._begun: set[int] = set()
        self._offsets: defaultdict[int, _Offset] = defaultdict(_Offset)

    def _choice(self, delta: Delta) -> Json:
        choice = super()._choice(delta)
        self._begun.add(delta.choice)
        return choice

    def _echo(self, delta: Delta) -> tuple[str, list[int]]:
        """The prompt's text and tokens, if they go before this delta."""
        if self._call.echoes is None or delta.choice in self._begun:
            return "", []
        index = delta.choice // self._call.sampling.n
        return self._call.echoes[index], self._call.prompts[index]

    def _content(self, delta: Delta) -> Json:
        return {"text": self._echo(delta)[0] + delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        echo, prompt = self._echo(delta)
        unscored = prompt[:1]  # nothing predicts a prompt's first token
        tokens = unscored + [each.token_id for each in delta.logprobs]
        blank = [None] * len(unscored)
        tokenizer, offset = self._tokenizer, self._offsets[delta.choice]
        pieces = list(_as_written(list(map(tokenizer.piece, prompt)), echo.encode()))
        pieces += [
            b"" if tokenizer.is_special(t) else tokenizer.piece(t) for t in tokens[len(prompt) :]
        ]
        return {
            "tokens": [self._spell(token) for token in tokens],
            "token_logprobs": [*blank, *(each.logprob for each in delta.logprobs)],
            "top_logprobs": [*blank, *map(self._alternatives, delta.logprobs)],
            "text_offset": list(map(offset.advance, pieces)),
        }

    def _alternatives(self, scored: TokenLogprob) -> dict[str, float]:
        listed = {**scored.top, scored.token_id: scored.logprob}
        return {self._spell(token): logprob for token, logprob in listed.items()}


def _as_written(pieces: list[bytes], text: bytes) -> Iterator[bytes]:
    """Each piece's part of the text. A tokenizer may have added a token, or a space before one."""
    at = 0
    for count, piece in enumerate(pieces, 1):
        part = next(each for each in (piece, piece.lstrip(b" "), b"") if text.startswith(each, at))
        yield part if count < len(pieces) else text[at:]
        at += len(part)


class _Offset:
    """Counts the characters in a run of tokens."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._count = 0

    def advance(self, piece: bytes) -> int:
        """Returns where the piece begins."""
        start = self._count
        self._count += len(self._decoder.decode(piece))
        return start
