"""What chat and completions both answer with: a list of choices, whole or in chunks."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import msgspec

from inferry.core.bodies import Json
from inferry.core.errors import InferryError
from inferry.core.generation import Completion, Sampling
from inferry.protocols.endpoints import Translator
from inferry.protocols.openai.errors import error_json
from inferry.protocols.openai.fields import StreamOptions
from inferry.tasks.generation import Prompt
from inferry.tasks.job import Delta, Job


class ChoicesTranslator(Translator):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        model: str,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        stream: StreamOptions | None,
    ) -> None:
        super().__init__(prompts, sampling, streams=stream is not None)
        self._streams_usage = bool(stream and stream.include_usage)
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if self.streams else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, job: Job) -> Json:
        choices = [
            {"index": index, **self._whole_choice(index, each), "finish_reason": each.finish_reason}
            for index, each in enumerate(job.completions)
        ]
        return {**self._head, "choices": choices, "usage": self._usage(job.completions)}

    def update(self, delta: Delta) -> Iterator[Json]:
        yield self._chunk(delta.choice, self._choice_delta(delta), delta.finish_reason)

    def closing(self, job: Job) -> Iterator[Json]:
        if self._streams_usage:
            yield {**self._head, "choices": [], "usage": self._usage(job.completions)}

    def failure(self, error: InferryError) -> Json:
        return error_json(error)

    def encode(self, events: Iterable[Json], *, last: bool = False) -> bytes:
        lines = [*map(msgspec.json.encode, events), *([b"[DONE]"] if last else ())]
        return b"".join(b"data: %b\n\n" % line for line in lines)

    @abstractmethod
    def _whole_choice(self, index: int, completion: Completion) -> Json: ...

    @abstractmethod
    def _choice_delta(self, delta: Delta) -> Json: ...

    def _chunk(self, index: int, content: Json, finish_reason: str | None) -> Json:
        choice = {"index": index, **content, "finish_reason": finish_reason}
        chunk = {**self._head, "choices": [choice]}
        return {**chunk, "usage": None} if self._streams_usage else chunk

    def _usage(self, completions: list[Completion]) -> Json:
        firsts = completions[:: self.sampling.n]  # a prompt counts once, whatever n is
        prompt = sum(each.prompt_tokens for each in firsts)
        answer = sum(len(each.token_ids) for each in completions)
        reasoning = sum(each.reasoning_tokens for each in completions)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
            "completion_tokens_details": {
                "reasoning_tokens": reasoning,
                "accepted_prediction_tokens": sum(each.accepted_drafts for each in completions),
                "rejected_prediction_tokens": sum(each.rejected_drafts for each in completions),
            },
        }
