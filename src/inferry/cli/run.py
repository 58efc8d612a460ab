"""`inferry run`."""

import codecs
import re
import sys
from contextlib import closing
from typing import Annotated

import typer

from inferry.cli.flags import Device, Precision, Threads
from inferry.core.errors import InvalidRequestError
from inferry.engine.loading import Settings
from inferry.tasks.generation import TextGeneration

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")],
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read standard input.")],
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
    precision: Precision = Settings.precision,
    threads: Threads = None,
    device: Device = Settings.device,
) -> None:
    """Answer one prompt, printing the text as it comes."""
    if raw and system is not None:
        raise typer.BadParameter("--system is for chat, which --raw turns off.")
    if prompt == "-":
        prompt = _decode(sys.stdin.buffer.read())
    if not prompt:
        raise InvalidRequestError("The prompt is empty.")
    options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed, "stop": stop}
    options |= {"top_k": top_k, "top_p": top_p, "min_p": min_p, "num_beams": num_beams}

    with closing(TextGeneration(model, Settings(precision, threads, device))) as generation:
        sampling = generation.sampling(options)
        is_chat = system is not None or (generation.can_chat and not raw)
        if is_chat:
            turns = {"system": system, "user": prompt}
            messages = [{"role": role, "content": text} for role, text in turns.items() if text]
            tokens = generation.encode_chat(messages, sampling)
        else:
            tokens = generation.encode(prompt, sampling)
        with generation.start([tokens], sampling, streams=True, is_chat=is_chat) as job:
            for deltas in job:
                _show("".join(delta.text for delta in deltas))
        _show("\n")
        if max_tokens is None and job.completions[0].finish_reason == "length":
            why = f"the context of {generation.context} tokens is full"
            if generation.has_encoder:
                why = f"the answer has {len(job.completions[0].token_ids)} tokens. See --max-tokens"
            print(f"Stopped: {why}.", file=sys.stderr)


def _decode(content: bytes) -> str:
    """Text as an editor or a shell saved it, without its line-ending style or its last newline."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequestError(
            f"Standard input isn't UTF-8, at byte {error.start}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise InvalidRequestError("Standard input holds NUL bytes. Save it as UTF-8 text.")
    return re.sub(r"\r\n?", "\n", text).rstrip("\n")


def _show(text: str) -> None:
    if sys.stdout.isatty():  # a model's words must not command the terminal
        text = _CONTROL_CHARACTERS.sub("\ufffd", text)
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
