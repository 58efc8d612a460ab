"""Ollama's requests."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from inferry.core.bodies import Json
from inferry.core.conversation import (
    Conversation,
    Message,
    OutputFormat,
    Picture,
    thinking_variables,
)
from inferry.core.data_urls import from_base64
from inferry.core.generation import Alternatives, Sampling
from inferry.protocols.text_fields import (
    LLAMA_CPP_SAMPLERS,
    ModelRequest,
    alternatives,
    with_llama_cpp_defaults,
)
from inferry.tasks.chat.openai_shapes import FunctionTool, PastCall


class ModelOptions(Sampling, kw_only=True):
    """What a request has as its `options`."""

    aliases = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
    # Here the server's flags say how a model is loaded.
    hints = (
        *("num_ctx", "num_keep", "num_batch", "num_thread", "num_gpu", "main_gpu", "low_vram"),
        *("numa", "f16_kv", "use_mmap", "use_mlock", "logits_all", "vocab_only", "embedding_only"),
        *("mirostat_tau", "mirostat_eta", "penalize_newline"),
    )
    unsupported = LLAMA_CPP_SAMPLERS

    max_tokens: Annotated[int, Meta(ge=-2)] | None = None  # below 1, there is no limit
    n: Literal[1] = 1

    @classmethod
    def adapt(cls, fields: Json) -> Json:
        return with_llama_cpp_defaults(fields)


class OllamaRequest(ModelRequest, kw_only=True):
    unsupported = {
        **dict.fromkeys(["suffix", "template"], ("",)),
        **dict.fromkeys(["truncate", "shift"], (False,)),
    }

    options: Json = {}
    keep_alive: float | str | None = None


class GeneratingRequest(OllamaRequest, kw_only=True):
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def sampling_options(self) -> Json:
        given = ModelOptions.read(self.options)
        return {
            **given.options(),
            "max_tokens": max(0, given.max_tokens or 0) or None,
            "logprobs": alternatives(self.logprobs, self.top_logprobs),
        }

    def output_format(self) -> OutputFormat | None:
        schema = {"type": "object"} if self.format == "json" else self.format
        return None if schema == "" else OutputFormat("json", schema, "format")


class OllamaMessage(Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None
    images: list[str] | None = None

    def message(self, name: str) -> Message:
        return Message(
            self.role,
            name=self.tool_name or "",
            reasoning=self.thinking or "",
            calls=[each.function.call(each.id or "") for each in self.tool_calls or ()],
            call_id=self.tool_call_id or "",
        ).with_content([*_pictures(self.images or (), f"{name}.images"), self.content or ""])


class OllamaChat(GeneratingRequest, kw_only=True):
    messages: list[OllamaMessage] = []
    tools: list[FunctionTool] = []

    def conversation(self) -> Conversation:
        last = self.messages[-1]
        return Conversation(
            [each.message(f"messages[{i}]") for i, each in enumerate(self.messages)],
            tools=[each.function.tool() for each in self.tools],
            format=self.output_format(),
            variables=thinking_variables(self.think),
            continues=last.role == "assistant" and not last.tool_calls,
        )


class OllamaGenerate(GeneratingRequest, kw_only=True):
    prompt: str = ""
    system: str = ""
    raw: bool = False
    context: list[int] = []
    images: list[str] = []

    def conversation(self) -> Conversation:
        question = Message("user").with_content([*_pictures(self.images, "images"), self.prompt])
        turns = Message("system", self.system), question
        return Conversation(
            [each for each in turns if each.text],
            format=self.output_format(),
            variables=thinking_variables(self.think),
        )


def _pictures(images: Iterable[str], name: str) -> Iterator[Picture]:
    for index, image in enumerate(images):
        yield Picture(from_base64(image, f"{name}[{index}]", name), f"{name}[{index}]")


class OllamaEmbed(OllamaRequest, kw_only=True):
    input: str | list[str] = ""
    truncate: bool = True
    dimensions: int | None = None


class OllamaOldEmbed(OllamaRequest, kw_only=True):
    prompt: str = ""


class OllamaShow(ModelRequest, kw_only=True):
    aliases = {"name": "model"}
    hints = ("verbose", "options", "system", "template")
