"""A language model behind Triton's tensors: `text_input` in, and `text_output` out."""

from functools import partial
from time import monotonic
from typing import Any

import msgspec

from inferry.core.background import in_pool
from inferry.core.errors import InvalidRequestError
from inferry.core.inference import Response
from inferry.core.model import Capability, State
from inferry.core.statistics import Statistics
from inferry.core.tensors import Array, TensorSpec, as_bytes, strings, tensor_error
from inferry.engine.loop import EngineRequest
from inferry.repository.description import Description
from inferry.repository.model import ConfiguredModel
from inferry.repository.scheduling.call import TensorCall, TensorExecutor
from inferry.tasks.generation import TextGeneration
from inferry.tasks.job_record import recording_job

_INPUTS = (
    TensorSpec("text_input", "BYTES", (1,)),
    TensorSpec("stream", "BOOL", (1,), optional=True),
    TensorSpec("sampling_parameters", "BYTES", (1,), optional=True),
    TensorSpec("exclude_input_in_output", "BOOL", (1,), optional=True),
)
_OUTPUTS = (TensorSpec("text_output", "BYTES", (-1,)),)
_INLINE_CHARACTERS = 2048  # are tokenized in less time than it takes to hand them to a thread


def text_capabilities(
    task: Capability, name: str, version: str, statistics: Statistics, config: object = None
) -> list[Capability]:
    """The task, and its face to Triton's clients if it generates. The engine does the batching."""
    if not isinstance(task, TextGeneration):
        return [task]
    if task.can_chat:
        task.prepare_grammars()
    description = Description(name, "inferry", _INPUTS, _OUTPUTS, config=config)
    return [task, ConfiguredModel(description, version, TextExecutor(task, statistics), statistics)]


class TextExecutor(TensorExecutor):
    def __init__(self, generation: TextGeneration, statistics: Statistics) -> None:
        self._generation, self._statistics = generation, statistics

    @property
    def state(self) -> State:
        return self._generation.state

    def submit(self, call: TensorCall) -> None:
        call.follow(self._generate(call))

    async def stop(self) -> None:
        """The generation is a capability of its own, and is closed as one."""

    async def _generate(self, call: TensorCall) -> Response:
        began, inputs = monotonic(), call.inputs
        prompt = _text("text_input", inputs["text_input"])
        with self._generation.quota:
            sampling = self._generation.sampling(_options(call))
            encode = partial(self._generation.encode, prompt, sampling, "text_input")
            is_short = len(prompt) <= _INLINE_CHARACTERS
            encoded = encode() if is_short else await in_pool(encode)
        streams = bool(call.sink and inputs.get("stream", [call.request.prefers_pieces])[0])
        texts = ["" if inputs.get("exclude_input_in_output", [True])[0] else prompt] * sampling.n
        unfinished = sampling.n
        request = EngineRequest(sampling.priority)
        job = self._generation.start([encoded], sampling, streams=streams, request=request)
        with job, recording_job(job, request, self._generation, [encoded], sampling):
            async for deltas in job:
                for delta in deltas:
                    texts[delta.choice] += delta.text
                    unfinished -= delta.finish_reason is not None
                if unfinished:
                    call.emit(_response(texts)._replace(is_last=False))
                    texts = [""] * sampling.n
        self._statistics.note_batch(1, 1, (0, monotonic() - began, 0))
        return _response(texts)


def _response(texts: list[str]) -> Response:
    return Response({"text_output": strings(texts, [len(texts)])})


def _text(name: str, array: Array) -> str:
    try:
        return as_bytes(array[0]).decode()
    except UnicodeError:
        raise tensor_error(name, "isn't UTF-8") from None


def _options(call: TensorCall) -> dict[str, Any]:
    options = dict(call.request.parameters)
    if "sampling_parameters" in call.inputs:
        text = _text("sampling_parameters", call.inputs["sampling_parameters"])
        try:
            options |= msgspec.json.decode(text, type=dict[str, Any])
        except (ValueError, RecursionError) as error:
            raise tensor_error("sampling_parameters", f"isn't a JSON object: {error}") from None
    if options.get("logprobs") is not None:
        raise InvalidRequestError("logprobs are given only by /v1/completions.", param="logprobs")
    return options
