"""`/v1/chat/completions`."""

from collections.abc import Iterator

from inferry.core.bodies import Json
from inferry.core.conversation import CallArguments, CallStart, Reasoning, Text
from inferry.core.generation import Alternatives, Completion, TokenLogprob
from inferry.protocols.endpoints import Endpoint
from inferry.protocols.openai import fields
from inferry.protocols.openai.choices import ChoicesTranslator
from inferry.protocols.openai.fields import MaxTokens, StreamOptions
from inferry.protocols.text_fields import alternatives, logprobs_json
from inferry.tasks.chat.openai_shapes import Chat
from inferry.tasks.generation import TextGeneration
from inferry.tasks.job import Delta


class ChatRequest(Chat, kw_only=True):
    aliases = {**fields.ALIASES, "max_completion_tokens": "max_tokens"}
    hints = fields.HINTS
    unsupported = {
        **fields.UNSUPPORTED,
        **dict.fromkeys(["echo", "add_special_tokens", "reasoning_control"], (False,)),
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    include_reasoning: bool = True

    @classmethod
    def adapt(cls, given: Json) -> Json:
        return fields.adapted(given)


class ChatTranslator(ChoicesTranslator):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest, model: TextGeneration, name: str) -> None:
        options = fields.options_of(request)
        options["logprobs"] = alternatives(request.logprobs, request.top_logprobs)
        prompt, sampling = model.encode_chat(request.conversation(), options)
        stream = (request.stream_options or StreamOptions()) if request.stream else None
        super().__init__(name, [prompt], sampling, stream)
        self._tokenizer, self._shows_reasoning = model.tokenizer, request.include_reasoning

    def opening(self) -> Iterator[Json]:
        for index in range(self.sampling.n):
            role = {"role": "assistant", "content": ""}
            yield self._chunk(index, {"delta": role, "logprobs": None}, None)

    def _whole_choice(self, index: int, completion: Completion) -> Json:
        message = {**completion.message, "refusal": None}
        message.pop("reasoning_content", None)
        message |= self._reasoning(completion.reasoning)
        return {"message": message, "logprobs": self._logprobs(completion.logprobs)}

    def _choice_delta(self, delta: Delta) -> Json:
        content: Json = {}
        calls: dict[int, Json] = {}
        for event in delta.events:
            match event:
                case Text(text):
                    content["content"] = text
                case Reasoning(text):
                    content |= self._reasoning(text)
                case CallStart(index, call_id, name):
                    function = {"name": name, "arguments": ""}
                    calls[index] = {"id": call_id, "type": "function", "function": function}
                case CallArguments(index, text):
                    calls.setdefault(index, {"function": {}})["function"]["arguments"] = text
        if calls:
            content["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        return {"delta": content, "logprobs": self._logprobs(delta.logprobs)}

    def _reasoning(self, text: str) -> Json:
        """OpenAI has no field for it, and clients know one or the other of these."""
        is_shown = text and self._shows_reasoning
        return {"reasoning_content": text, "reasoning": text} if is_shown else {}

    def _logprobs(self, logprobs: list[TokenLogprob] | None) -> Json | None:
        if self.sampling.logprobs is None:
            return None
        return {"content": logprobs_json(self._tokenizer, logprobs), "refusal": None}


CHAT = Endpoint(
    "/v1/chat/completions",
    "Reply to messages",
    ChatRequest,
    TextGeneration,
    ChatTranslator,
    {
        "max_tokens": 40,
        "temperature": 0,
        "messages": [{"role": "user", "content": "What is a ferry?"}],
    },
)
