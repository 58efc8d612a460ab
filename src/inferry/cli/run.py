"""`inferry run`."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Annotated, Any, TypeVar

import typer

from inferry.cli.flags import CachePrecision, Device, Precision, Speculate, Threads
from inferry.cli.run_prompt import run_prompt
from inferry.core import limits
from inferry.core.errors import InvalidRequestError, printable
from inferry.core.text import EncodingError, check_encoding, decode, with_line_feeds
from inferry.engine.loading import Settings
from inferry.tasks.loading import load_task
from inferry.tasks.tokenizer import check_unicode
from inferry.tools.files.row import Format, Layout, Quoting
from inferry.tools.files.tasks import Question

T = TypeVar("T")


def _files(name: str, meaning: str) -> Any:
    return typer.Option(name, help=meaning, rich_help_panel="Whole files")


def _encoders(name: str, meaning: str) -> Any:
    return typer.Option(name, help=meaning, rich_help_panel="Classifiers, rerankers and embedders")


def run(
    model: Annotated[str, typer.Argument(help="A name on the hub, a folder, or a GGUF file.")],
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
    sources: Annotated[
        list[Path] | None, _files("--input", "Answer each row. - is standard input.")
    ] = None,
    target: Annotated[
        Path | None, _files("--output", "A .csv or .tsv, or else JSON Lines.")
    ] = None,
    columns: Annotated[
        list[str] | None, _files("--column", "The column or key with the text.")
    ] = None,
    input_format: Annotated[
        Format | None, _files("--input-format", "If the file's name doesn't tell.")
    ] = None,
    quoting: Annotated[
        Quoting | None, _files("--quoting", "none: a table's quotation marks are only text.")
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(
            help="Of files and standard input, as in cp1252.", show_default="UTF-8 or -16"
        ),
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
    speculate: Speculate = Settings.speculate,
    cache_precision: CachePrecision = None,
) -> None:
    """Answer one prompt, printing the text as it comes, or every row of a file."""
    if raw and system is not None:
        raise typer.BadParameter("--system is for chat, which --raw turns off.")
    source, column = _one("--input", sources), _one("--column", columns)
    layout = Layout(input_format, column and check_unicode(column, "--column"), encoding, quoting)
    read = partial(_read, check_encoding(encoding))
    is_for_rows = source or target or column or input_format or quoting or overwrite
    if prompt is not None and is_for_rows:
        raise typer.BadParameter("Give a prompt, or --input and its flags, but not both.")
    if prompt is None and not source and sys.stdin.isatty():
        raise typer.BadParameter("Give a prompt, or --input FILE.")
    options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed, "stop": stop}
    options |= {"top_k": top_k, "top_p": top_p, "min_p": min_p, "num_beams": num_beams}
    question = Question(options, raw, system, _labels(labels, read), multi_label, query, truncate)
    settings = Settings(
        precision, threads, device, speculate=speculate, cache_precision=cache_precision
    )
    load = partial(load_task, model, settings)
    if prompt is not None:
        text = read(sys.stdin.buffer, "Standard input").rstrip("\n") if prompt == "-" else prompt
        if not text:
            raise InvalidRequestError("The prompt is empty.")
        with closing(load()) as loaded:
            run_prompt(loaded, question, text)
        return

    from inferry.cli.run_file import run_file  # whose progress bar is slow to import

    with _naming_files(target):
        run_file(
            load,
            question,
            {"model": printable(model), "precision": precision, **question.terms()},
            source or Path("-"),
            None if str(target) == "-" else target,
            layout,
            overwrites=overwrite,
        )


def _one(flag: str, values: list[T] | None) -> T | None:
    """Left to itself, the parser would drop all but the last."""
    if values and len(set(values)) > 1:
        raise InvalidRequestError(f"{flag} is given {len(values)} times, and a run takes one.")
    return values[0] if values else None


@contextmanager
def _naming_files(usual: object) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the reader has had enough, which is no error to print
        raise
    except OSError as error:
        raise InvalidRequestError(f"{error.filename or usual}: {error.strerror}.") from None


def _labels(arguments: list[str] | None, read: Callable[[IO[bytes], str], str]) -> list[str] | None:
    labels = []
    for argument in arguments or ():
        if argument.startswith("@"):
            file = Path(argument[1:]).expanduser()
            with _naming_files(file), file.open("rb") as stream:
                labels += read(stream, argument[1:]).split("\n")
        else:
            labels += re.split("[,\uff0c]", argument)
    return [label for each in labels if (label := each.strip())] or None


def _read(encoding: str | None, stream: IO[bytes], name: str) -> str:
    content = stream.read(limits.BODY_BYTES + 1)
    if len(content) > limits.BODY_BYTES:
        raise InvalidRequestError(f"{name} is over the limit of {limits.BODY_BYTES} bytes.")
    try:
        return with_line_feeds(decode(content, encoding))
    except EncodingError as error:
        raise InvalidRequestError(f"{name}: {error} Or give its --encoding.") from None
