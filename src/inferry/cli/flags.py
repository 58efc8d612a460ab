"""How a flag is declared, and the flags of the commands that load a language model.

A command with few flags has click's decorators. One with many has a dataclass, each of whose
fields is annotated with such a decorator.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args

import click

from inferry.engine.loading import Settings

Callback = Callable[..., Any]
Decorator = Callable[[Callback], Callback]

PATH = click.Path(path_type=Path)


class HeadedOption(click.Option):
    def __init__(self, *args: Any, heading: str = "Options", **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.heading = heading


class HeadedCommand(click.Command):
    """Its help lists each option under its heading, with `[env var; default]` on a new line."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = defaultdict[str, list[tuple[str, str]]](list)
        for each in self.get_params(ctx):
            if isinstance(each, click.Option) and (row := each.get_help_record(ctx)):
                rows = sections[getattr(each, "heading", "Options")]
                spelling, text = row
                meaning, _, notes = text.partition("  [")
                rows.append((spelling, meaning))
                if notes:
                    rows.append(("", f"[{notes}"))
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def flag(name: str, meaning: str, **settings: Any) -> Decorator:
    """`click.option` for `--some-name`, which the variable INFERRY_SOME_NAME also sets."""
    variable = "INFERRY_" + name.removeprefix("--").replace("-", "_").upper()
    return click.option(
        name, cls=HeadedOption, help=meaning, envvar=variable, show_envvar=True, **settings
    )


def taking(kind: type) -> Decorator:
    """For a command whose flags are the fields of a dataclass, and which takes them as one."""

    def decorate(command: Callback) -> Callback:
        @wraps(command)
        def call(**values: Any) -> object:
            return command(kind(**values))

        for each in reversed(fields(kind)):  # as stacked decorators apply, from the last
            for declare in get_args(each.type)[1:]:
                call = declare(call)
        return call

    return decorate


@dataclass(frozen=True)
class EngineFlags:
    precision: Annotated[
        str,
        flag(
            "--precision",
            "bf16, int8, int4 or fp32. On a GPU, fp16 too.",
            default=Settings.precision,
        ),
    ]
    threads: Annotated[
        int | None,
        flag("--threads", "The most threads for a step.", type=int, show_default="all available"),
    ]
    device: Annotated[
        str, flag("--device", "Where to run: cpu, cuda or cuda:N.", default=Settings.device)
    ]
    speculate: Annotated[
        str,
        flag(
            "--speculate",
            "How to guess tokens ahead: lookup, off, or a smaller model.",
            default=Settings.speculate,
        ),
    ]
    cache_precision: Annotated[
        str | None,
        flag("--cache-precision", "int8 halves the key-value cache.", show_default="bf16"),
    ]
    trust_remote_code: Annotated[
        bool,
        flag(
            "--trust-remote-code",
            "If the engine lacks a model, let transformers run the code that comes with it.",
            is_flag=True,
        ),
    ]
