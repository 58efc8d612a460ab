"""`inferry run`."""

import re
import sys
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import IO, Annotated, Any

import msgspec
import typer

from inferry.cli.flags import Device, Precision, Threads
from inferry.core import limits
from inferry.core.errors import InvalidRequestError
from inferry.core.text import EncodingError, decode, with_line_feeds
from inferry.engine.loading import Settings
from inferry.tasks.generation import TextGeneration
from inferry.tasks.loading import load_task
from inferry.tools.files.job import answered
from inferry.tools.files.row import Format, Row
from inferry.tools.files.tasks import Question, task_for

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _files(name: str, meaning: str) -> Any:
    return typer.Option(name, help=meaning, rich_help_panel="Whole files")


def _encoders(name: str, meaning: str) -> Any:
    return typer.Option(name, help=meaning, rich_help_panel="Classifiers, rerankers and embedders")


def run(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")],
    prompt: Annotated[
        str | None, typer.Argument(help="The prompt, or - to read it from standard input.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, even if the model can chat.")
    ] = False,
    system: Annotated[str | None, typer.Option(help="A system message, for chat.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens to generate.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Draw from this many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Draw from this much probability.")] = None,
    min_p: Annotated[
        float | None, typer.Option(help="Skip tokens this far below the best.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the answer repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End at this text. Repeatable.")] = None,
    num_beams: Annotated[int | None, typer.Option(help="Search with this many beams.")] = None,
    source: Annotated[
        Path | None, _files("--input", "Answer each row. - is standard input.")
    ] = None,
    target: Annotated[
        Path | None, _files("--output", "A .csv or .tsv, or else JSON Lines.")
    ] = None,
    column: Annotated[str | None, _files("--column", "The column or key with the text.")] = None,
    input_format: Annotated[
        Format | None, _files("--input-format", "If the file's name doesn't tell.")
    ] = None,
    overwrite: Annotated[
        bool, _files("--overwrite", "Replace the output, and start anew.")
    ] = False,
    labels: Annotated[
        list[str] | None, _encoders("--labels", "For zero-shot: a,b,c, or @FILE with one a line.")
    ] = None,
    multi_label: Annotated[bool, _encoders("--multi-label", "Score each label by itself.")] = False,
    query: Annotated[str | None, _encoders("--query", "What a reranker scores against.")] = None,
    truncate: Annotated[bool, _encoders("--truncate", "Cut a text that is too long.")] = False,
    precision: Precision = Settings.precision,
    threads: Threads = None,
    device: Device = Settings.device,
) -> None:
    """Answer one prompt, printing the text as it comes, or every row of a file."""
    if raw and system is not None:
        raise typer.BadParameter("--system is for chat, which --raw turns off.")
    is_for_rows = source or target or column or input_format or overwrite
    if prompt is not None and is_for_rows:
        raise typer.BadParameter("Give a prompt, or --input and its flags, but not both.")
    if prompt is None and not source and sys.stdin.isatty():
        raise typer.BadParameter("Give a prompt, or --input FILE.")
    options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed, "stop": stop}
    options |= {"top_k": top_k, "top_p": top_p, "min_p": min_p, "num_beams": num_beams}
    load = partial(load_task, model, Settings(precision, threads, device))
    try:
        question = Question(options, raw, system, _labels(labels), multi_label, query, truncate)
        if prompt is None:
            from inferry.cli.run_file import run_file

            job = {"model": model, "precision": precision, **asdict(question), **options}
            del job["sampling"]
            run_file(
                load,
                question,
                job,
                source or Path("-"),
                None if str(target) == "-" else target,
                input_format=input_format,
                column=column,
                overwrites=overwrite,
            )
            return
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InvalidRequestError(f"{error.filename or target}: {error.strerror}.") from None

    if prompt == "-":
        prompt = _read(sys.stdin.buffer, "Standard input").rstrip("\n")
    if not prompt:
        raise InvalidRequestError("The prompt is empty.")
    with closing(load()) as loaded:
        if isinstance(loaded, TextGeneration):
            _stream(loaded, question, prompt)
            return
        [(_, answer)] = answered(iter([Row(1, {}, prompt)]), task_for(loaded, question))
        if "error" in answer:
            raise InvalidRequestError(answer["error"].removeprefix("Line 1: "))
        _show(msgspec.json.encode(answer).decode() + "\n")


def _stream(model: TextGeneration, question: Question, prompt: str) -> None:
    sampling = question.sampling_for(model)
    tokens = question.encode(model, prompt, sampling)
    with model.start([tokens], sampling, streams=True, is_chat=question.is_chat(model)) as job:
        for deltas in job:
            _show("".join(delta.text for delta in deltas))
    _show("\n")
    if question.sampling["max_tokens"] is None and job.completions[0].finish_reason == "length":
        why = f"the context of {model.context} tokens is full"
        if model.has_encoder:
            why = f"the answer has {len(job.completions[0].token_ids)} tokens. See --max-tokens"
        print(f"Stopped: {why}.", file=sys.stderr)


def _labels(arguments: list[str] | None) -> list[str] | None:
    labels = []
    for argument in arguments or ():
        if argument.startswith("@"):
            with Path(argument[1:]).expanduser().open("rb") as stream:
                labels += _read(stream, argument[1:]).split("\n")
        else:
            labels += re.split("[,\uff0c]", argument)
    return [label for each in labels if (label := each.strip())] or None


def _read(stream: IO[bytes], name: str) -> str:
    content = stream.read(limits.BODY_BYTES + 1)
    if len(content) > limits.BODY_BYTES:
        raise InvalidRequestError(f"{name} is over the limit of {limits.BODY_BYTES} bytes.")
    try:
        return with_line_feeds(decode(content))
    except EncodingError as error:
        raise InvalidRequestError(f"{name}: {error}") from None


def _show(text: str) -> None:
    if sys.stdout.isatty():  # a model's words must not command the terminal
        text = _CONTROL_CHARACTERS.sub("\ufffd", text)
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
