"""`/v1/completions`."""

import codecs
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from inferry.core.bodies import Json
from inferry.core.generation import Completion, TokenLogprob
from inferry.protocols.endpoints import Endpoint
from inferry.protocols.openai import fields
from inferry.protocols.openai.choices import ChoicesTranslator
from inferry.protocols.openai.fields import MaxTokens, StreamOptions
from inferry.protocols.text_fields import Text, spell
from inferry.tasks.chat.openai_shapes import Generate
from inferry.tasks.generation import TextGeneration
from inferry.tasks.job import Delta

_USUAL_TOKENS = 16  # OpenAI's default


class CompletionRequest(Generate, kw_only=True):
    aliases = fields.ALIASES
    hints = (*fields.HINTS, "parallel_tool_calls")
    unsupported = {**fields.UNSUPPORTED, "tools": ([],), "tool_choice": ("none", "auto")}

    prompt: str | list[int | Text]
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: MaxTokens | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @classmethod
    def adapt(cls, given: Json) -> Json:
        return fields.adapted(given)


class CompletionTranslator(ChoicesTranslator):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, model: TextGeneration, name: str) -> None:
        # An encoder-decoder's answer is a whole summary or translation, with an end of its own.
        usual = None if model.has_encoder else _USUAL_TOKENS
        options, wanted = {"max_tokens": usual, **fields.options_of(request)}, request.format()
        sampling = model.sampling(options, has_grammar=wanted is not None)
        given: dict[str, object] = {"prompt": request.prompt}
        if (
            isinstance(request.prompt, list)
            and request.prompt
            and not isinstance(request.prompt[0], int)
        ):
            model.check_size(len(request.prompt) * sampling.width)
            given = {f"prompt[{index}]": each for index, each in enumerate(request.prompt)}
        encode = partial(model.encode, wanted=wanted, add_specials=request.add_special_tokens)
        prompts = [encode(each, sampling, where) for where, each in given.items()]
        stream = (request.stream_options or StreamOptions()) if request.stream else None
        super().__init__(name, prompts, sampling, stream)

        self.scores_prompt = request.echo and sampling.logprobs is not None
        self._tokenizer = model.tokenizer
        self._echoes = [
            each if isinstance(each, str) else model.tokenizer.decode(prompt.tokens)
            for each, prompt in zip(given.values(), prompts, strict=True)
            if request.echo
        ]
        self._begun: set[int] = set()
        self._offsets: defaultdict[int, _Offset] = defaultdict(_Offset)

    def _whole_choice(self, index: int, completion: Completion) -> Json:
        return self._content(index, completion.text, completion.logprobs or [])

    def _choice_delta(self, delta: Delta) -> Json:
        return self._content(delta.choice, delta.text, delta.logprobs)

    def _content(self, choice: int, text: str, logprobs: list[TokenLogprob]) -> Json:
        echo, prompt, index = "", [], choice // self.sampling.n
        if self._echoes and choice not in self._begun:
            self._begun.add(choice)
            echo, prompt = self._echoes[index], self.prompts[index].tokens
        scores = None
        if self.sampling.logprobs is not None:
            scores = self._scores(echo, prompt, logprobs, self._offsets[choice])
        return {"text": echo + text, "logprobs": scores}

    def _scores(
        self, echo: str, prompt: list[int], logprobs: list[TokenLogprob], offset: "_Offset"
    ) -> Json:
        unscored = prompt[:1]  # nothing predicts a prompt's first token
        tokens = unscored + [each.token_id for each in logprobs]
        blank, tokenizer = [None] * len(unscored), self._tokenizer
        pieces = list(_as_written(list(map(tokenizer.piece, prompt)), echo.encode()))
        pieces += [
            b"" if tokenizer.is_special(t) else tokenizer.piece(t) for t in tokens[len(prompt) :]
        ]
        return {
            "tokens": [spell(tokenizer, token) for token in tokens],
            "token_logprobs": [*blank, *(each.logprob for each in logprobs)],
            "top_logprobs": [*blank, *map(self._alternatives, logprobs)],
            "text_offset": list(map(offset.advance, pieces)),
        }

    def _alternatives(self, scored: TokenLogprob) -> dict[str, float]:
        listed = {**scored.top, scored.token_id: scored.logprob}
        return {spell(self._tokenizer, token): logprob for token, logprob in listed.items()}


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


COMPLETIONS = Endpoint(
    "/v1/completions",
    "Continue prompts",
    CompletionRequest,
    TextGeneration,
    CompletionTranslator,
    {"max_tokens": 40, "temperature": 0, "prompt": "A ferry is"},
)
