"""What a request's record is told of its generation: tokens, times, and spans if it is traced."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

from inferry.core import limits
from inferry.core.generation import Sampling
from inferry.core.records import RequestRecord, Span, current_record
from inferry.engine.loop import EngineRequest
from inferry.tasks.generation import Prompt, TextGeneration
from inferry.tasks.job import Job

_SAMPLING_FIELDS = ("max_tokens", "temperature", "top_p", "top_k", "seed")


@contextmanager
def recording_job(
    job: Job,
    request: EngineRequest,
    generation: TextGeneration,
    prompts: Sequence[Prompt],
    sampling: Sampling,
) -> Iterator[None]:
    """However the block ends, the current record gets what the job has come to."""
    try:
        yield
    finally:
        if record := current_record.get():
            _note_counts(record, job, prompts)
            _note_times(record, job, request, is_plain=len(prompts) == sampling.num_beams == 1)
            if record.span:
                _describe(record.span, job, sampling)
            if record.span and record.span.takes_content:
                _add_content(record.span, job, generation, prompts)


def _note_counts(record: RequestRecord, job: Job, prompts: Sequence[Prompt]) -> None:
    record.operation = record.operation or "text_completion"
    record.input_tokens = sum(len(prompt.tokens) for prompt in prompts)
    record.output_tokens = sum(len(each.token_ids) for each in job.completions)
    record.finish_reasons = tuple(x.finish_reason for x in job.completions if x.finish_reason)


def _note_times(record: RequestRecord, job: Job, request: EngineRequest, *, is_plain: bool) -> None:
    """Several prompts, or a search, have no one time for each token."""
    ended = job.end_time or monotonic()
    started, first_token = request.start_time, job.first_token_time
    record.note_wait(job.submit_time, started or ended)
    if first_token and job.streams:
        record.first_token_seconds = first_token - record.began
    later_tokens = max(len(each.token_ids) for each in job.completions) - 1
    if first_token and job.end_time and is_plain and later_tokens > 0:
        record.token_seconds = (ended - first_token) / later_tokens
    if record.span and started:
        record.span.add_child("prefill", started, first_token or ended)
        if first_token:
            record.span.add_child("decode", first_token, ended)


def _describe(span: Span, job: Job, sampling: Sampling) -> None:
    asked = {name: getattr(sampling, name) for name in _SAMPLING_FIELDS}
    if (sampling.seed or 0) >= 2**63:  # OTLP's integers are signed
        asked["seed"] = str(sampling.seed)
    span.set({f"gen_ai.request.{name}": value for name, value in asked.items()})
    cached = sum(each.cached_tokens for each in job.completions[:: sampling.n])
    span.set({"gen_ai.usage.cache_read.input_tokens": cached})


def _add_content(
    span: Span, job: Job, generation: TextGeneration, prompts: Sequence[Prompt]
) -> None:
    """The first prompt as the model read it, with its template, and the first answer."""
    prompt = generation.tokenizer.decode(prompts[0].tokens[-limits.TRACED_TOKENS :])
    completion = job.completions[0]
    answer = generation.tokenizer.decode(completion.token_ids[: limits.TRACED_TOKENS])
    span.set(
        {
            "gen_ai.input.messages": _messages("user", prompt),
            "gen_ai.output.messages": _messages(
                "assistant", answer, finish_reason=completion.finish_reason or "error"
            ),
        }
    )


def _messages(role: str, text: str, **fields: str) -> str:
    message = {"role": role, "parts": [{"type": "text", "content": text}], **fields}
    return json.dumps([message], ensure_ascii=False)
