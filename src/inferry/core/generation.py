"""What is asked of a language model, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

from msgspec import Meta

from inferry.core import limits
from inferry.core.bodies import Body, Json
from inferry.core.conversation import ToolCall
from inferry.core.errors import InvalidRequestError, quote

FinishReason = Literal["stop", "length", "tool_calls"]
Count = Annotated[int, Meta(ge=0)]
Alternatives = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
Temperature = Annotated[float, Meta(ge=0, le=100)]
Share = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Biases = dict[int, Annotated[float, Meta(ge=-100, le=100)]]
_Stop = Annotated[str, Meta(min_length=1, max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[tuple[_Stop, ...], Meta(max_length=limits.STOP_STRINGS)]


class SamplingOptions(TypedDict, total=False):
    """The keyword arguments of a generating call. `None` takes the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    ignore_eos: bool | None
    min_tokens: int | None
    no_repeat_ngram_size: int | None
    num_beams: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    repeat_last_n: int | None
    stop_token_ids: Sequence[int] | None
    priority: int | None
    response_format: Mapping[str, Any] | type | None
    structured_outputs: Mapping[str, Any] | None


class ChatOptions(SamplingOptions, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    reasoning_format: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None


class Sampling(Body, kw_only=True):
    """How an answer's tokens are picked, and when it ends."""

    max_tokens: Count | None = None  # None runs to the end of the context
    temperature: Temperature = 1.0
    top_k: TopK = 0
    top_p: Share = 1.0
    min_p: Share = 0.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    repeat_last_n: Annotated[int, Meta(ge=-1, le=2**31)] = -1  # tokens that it counts; -1 for all
    logit_bias: Annotated[_Biases, Meta(max_length=limits.LOGIT_BIASES)] = {}
    seed: int | None = None
    stop: _Stop | Stops = ()
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=limits.LOGIT_BIASES)] = ()
    logprobs: Alternatives | None = None  # how many to report beside each token
    ignore_eos: bool = False
    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] = 1
    min_tokens: Count = 0
    no_repeat_ngram_size: Annotated[int, Meta(ge=0, le=2**16)] = 0
    num_beams: Annotated[int, Meta(ge=1, le=limits.BEAMS)] = 1
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 1.0
    early_stopping: bool | Literal["never"] = False
    priority: Priority = 0  # the lowest is served first, as in vLLM

    def __post_init__(self) -> None:
        if self.seed and not -(2**63) <= self.seed < 2**64:
            raise InvalidRequestError(
                f"seed must be an integer of 64 bits, not {quote(self.seed)}.", param="seed"
            )

    @property
    def width(self) -> int:
        """How many sequences each prompt becomes."""
        return self.num_beams if self.num_beams > 1 else self.n

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop

    def options(self) -> Json:
        """Those that the caller chose."""
        return self.given(Sampling.__struct_fields__)


class TokenLogprob(NamedTuple):
    """A token's log-probability under the model, before any temperature, penalty or bias."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this place, best first


@dataclass
class Completion:
    """One answer to one prompt."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # the new tokens, an ending one included
    finish_reason: FinishReason | None = None
    logprobs: list[TokenLogprob] | None = None  # one for each of `token_ids`, if asked for
    prompt_tokens: int = 0
    cached_tokens: int = 0  # how many of the prompt's tokens were found in the cache
    stop_string: str | None = None  # the one that ended it
    reasoning: str = ""
    reasoning_tokens: int = 0
    tool_calls: list[ToolCall] = field(default_factory=list)
    parsed: Any = None  # the text as the class or the JSON that was asked for, if it is whole
    # Guessed tokens that were checked. These depend on timing, and the answer doesn't.
    accepted_drafts: int = field(default=0, compare=False)
    rejected_drafts: int = field(default=0, compare=False)

    @property
    def message(self) -> Json:
        """The answer in OpenAI's shape, to add to a conversation."""
        message: Json = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["content"] = self.text or None
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments_json},
                }
                for call in self.tool_calls
            ]
        return message
