"""`inferry run` with one prompt."""

import sys

import msgspec

from inferry.core.conversation import Reasoning, Text
from inferry.core.errors import InvalidRequestError, printable
from inferry.core.model import Capability
from inferry.tasks.generation import TextGeneration
from inferry.tools.files.job import answered
from inferry.tools.files.row import Row
from inferry.tools.files.schema import read_record
from inferry.tools.files.tasks import TaskOptions, task_for


def run_prompt(model: Capability, question: TaskOptions, prompt: str) -> None:
    """Streams a generated answer. Any other is a line of JSON, with the fields of a row's."""
    if isinstance(model, TextGeneration):
        _stream(model, question, prompt)
        return
    [(_, answer)] = answered(iter([Row(1, {}, prompt)]), task_for(model, question))
    if "error" in answer:
        raise InvalidRequestError(answer["error"].removeprefix("Line 1: "))
    _show(msgspec.json.encode(answer).decode() + "\n")


def _stream(model: TextGeneration, question: TaskOptions, prompt: str) -> None:
    encoded, sampling = question.encode(model, prompt)
    with model.start([encoded], sampling, streams=True) as job:
        for event in (event for deltas in job for delta in deltas for event in delta.events):
            if isinstance(event, Text):
                _show(event.text)
            elif isinstance(event, Reasoning):
                print(printable(event.text), end="", file=sys.stderr, flush=True)
    _show("\n")
    if question.schema:
        read_record(job.completions[0], question.schema)  # which fails if it was cut off
    if question.sampling["max_tokens"] is None and job.completions[0].finish_reason == "length":
        why = f"the context of {model.context} tokens is full"
        if model.has_encoder:
            why = f"the answer has {len(job.completions[0].token_ids)} tokens. See --max-tokens"
        print(f"Stopped: {why}.", file=sys.stderr)


def _show(text: str) -> None:
    # A model's words must not command the terminal.
    sys.stdout.buffer.write((printable(text) if sys.stdout.isatty() else text).encode())
    sys.stdout.buffer.flush()
