"""`inferry run`."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

import click

from inferry.cli.flags import HeadedCommand, taking
from inferry.cli.run_flags import RunFlags
from inferry.cli.run_prompt import run_prompt
from inferry.core import limits
from inferry.core.bodies import Json
from inferry.core.errors import InvalidRequestError, printable
from inferry.core.paths import user_path
from inferry.core.text import EncodingError, check_encoding, decode, with_line_feeds
from inferry.engine.loading import Settings
from inferry.tasks.loading import load_task
from inferry.tasks.tokenizer import check_unicode
from inferry.tools.files.row import FileLayout
from inferry.tools.files.schema import read_schema
from inferry.tools.files.tasks import TaskOptions
from inferry.tools.files.template import Template

T = TypeVar("T")


@click.command(cls=HeadedCommand)
@taking(RunFlags)
def run(flags: RunFlags) -> None:
    """Answer one prompt, printing the text as it comes, or every row of a file."""
    if flags.raw and flags.system is not None:
        raise click.UsageError("--system is for chat, which --raw turns off.")
    prompt, target = flags.prompt, flags.target
    source, column = _one("--input", flags.sources), _one("--column", flags.columns)
    read = partial(_read, check_encoding(flags.encoding))
    if prompt is None and not source and sys.stdin.isatty():
        raise click.UsageError("Give a prompt, or --input FILE.")
    question = TaskOptions(
        flags.sampling(),
        flags.raw,
        flags.system,
        _labels(flags.labels, read),
        flags.multi_label,
        flags.query,
        flags.truncate,
        flags.language,
        _schema(flags.schema) if flags.schema else None,
    )
    settings = Settings(
        flags.precision,
        flags.threads,
        flags.device,
        speculate=flags.speculate,
        cache_precision=flags.cache_precision,
        trust_remote_code=flags.trust_remote_code,
    )
    load = partial(load_task, flags.model, settings)
    if prompt is not None and not flags.is_for_rows:
        text = read(sys.stdin.buffer, "Standard input").rstrip("\n") if prompt == "-" else prompt
        if not text:
            raise InvalidRequestError("The prompt is empty.")
        with closing(load()) as loaded:
            run_prompt(loaded, question, text)
        return

    from inferry.cli.run_file import run_file  # whose progress bar is slow to import

    layout = FileLayout(
        flags.input_format,
        column and check_unicode(column, "--column"),
        flags.encoding,
        flags.quoting,
        None if prompt is None else _template(prompt, source, column),
        flags.sheet and check_unicode(flags.sheet, "--sheet"),
    )
    model = {
        "model": printable(flags.model),
        "precision": flags.precision,
        "cache_precision": flags.cache_precision,
    }
    with _naming_files(target):
        run_file(
            load,
            question,
            model,
            source or Path("-"),
            None if str(target) == "-" else target,
            layout,
            overwrites=flags.overwrite,
        )


def _template(prompt: str, source: Path | None, column: str | None) -> Template:
    template = Template(check_unicode(prompt, "The template"))
    if not template.names:
        raise click.UsageError(
            "Give a prompt, or --input and its flags, but not both. To use the prompt for each "
            'row, name a column in it: "Summarize: {text}".'
        )
    if column is not None:
        raise click.UsageError("A template names its own columns, so leave out --column.")
    if not source and sys.stdin.isatty():
        raise click.UsageError("Give --input FILE, whose rows fill the template.")
    return template


def _schema(file: Path) -> Json:
    """JSON is always Unicode, whatever `--encoding` says of the other files."""
    with _naming_files(file), file.open("rb") as stream:
        content = _content(stream, str(file))
    try:
        return read_schema(decode(content))
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{file}: {error}") from None


def _one(flag: str, values: Sequence[T]) -> T | None:
    """Left to itself, the parser would drop all but the last."""
    if len(set(values)) > 1:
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


def _labels(arguments: Sequence[str], read: Callable[[IO[bytes], str], str]) -> list[str] | None:
    labels = []
    for argument in arguments:
        if argument.startswith("@"):
            file = user_path(argument[1:])
            with _naming_files(file), file.open("rb") as stream:
                labels += read(stream, argument[1:]).split("\n")
        else:
            labels += re.split("[,\uff0c]", argument)
    return [label for each in labels if (label := each.strip())] or None


def _content(stream: IO[bytes], name: str) -> bytes:
    content = stream.read(limits.BODY_BYTES + 1)
    if len(content) > limits.BODY_BYTES:
        raise InvalidRequestError(f"{name} is over the limit of {limits.BODY_BYTES} bytes.")
    return content


def _read(encoding: str | None, stream: IO[bytes], name: str) -> str:
    try:
        return with_line_feeds(decode(_content(stream, name), encoding))
    except EncodingError as error:
        raise InvalidRequestError(f"{name}: {error} Or give its --encoding.") from None
