"""The flags of `inferry run`, in groups."""

from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated

import click

from inferry.cli.flags import PATH, EngineFlags, HeadedOption
from inferry.tools.files.row import FileFormat, Quoting

_files = partial(click.option, cls=HeadedOption, heading="Whole files")
_encoders = partial(
    click.option, cls=HeadedOption, heading="Classifiers, rerankers, embedders and speech"
)


@dataclass(frozen=True)
class PromptFlags:
    model: Annotated[
        str, click.argument("model", help="A name on the hub, a folder, or a GGUF file.")
    ]
    prompt: Annotated[
        str | None,
        click.argument(
            "prompt",
            required=False,
            help="The prompt, or - to read it from standard input. With --input, a template in "
            "which {name} stands for a row's cell.",
        ),
    ]
    raw: Annotated[
        bool,
        click.option(
            "--raw", is_flag=True, help="Continue the prompt, even if the model can chat."
        ),
    ]
    system: Annotated[str | None, click.option("--system", help="A system message, for chat.")]
    schema: Annotated[
        Path | None,
        click.option(
            "--schema", type=PATH, help="A JSON schema that answers follow. Its fields are columns."
        ),
    ]
    encoding: Annotated[
        str | None,
        click.option(
            "--encoding",
            show_default="UTF-8 or -16",
            help="Of files and standard input, as in cp1252.",
        ),
    ]


@dataclass(frozen=True)
class SamplingFlags:
    max_tokens: Annotated[
        int | None, click.option("--max-tokens", type=int, help="The most tokens to generate.")
    ]
    temperature: Annotated[
        float | None, click.option("--temperature", type=float, help="0 takes the likeliest token.")
    ]
    top_k: Annotated[
        int | None, click.option("--top-k", type=int, help="Draw from this many tokens.")
    ]
    top_p: Annotated[
        float | None, click.option("--top-p", type=float, help="Draw from this much probability.")
    ]
    min_p: Annotated[
        float | None,
        click.option("--min-p", type=float, help="Skip tokens this far below the best."),
    ]
    seed: Annotated[
        int | None, click.option("--seed", type=int, help="Makes the answer repeatable.")
    ]
    stop: Annotated[
        tuple[str, ...], click.option("--stop", multiple=True, help="End at this text. Repeatable.")
    ]
    num_beams: Annotated[
        int | None, click.option("--num-beams", type=int, help="Search with this many beams.")
    ]

    def sampling(self) -> dict[str, object]:
        """Each option by name, with `None` for one that wasn't given."""
        options = {each.name: getattr(self, each.name) for each in fields(SamplingFlags)}
        return options | {"stop": list(self.stop) or None}


@dataclass(frozen=True)
class FileFlags:
    sources: Annotated[
        tuple[Path, ...],
        _files(
            "--input",
            "sources",
            type=PATH,
            multiple=True,
            help="Answer each row. - is standard input.",
        ),
    ]
    target: Annotated[
        Path | None,
        _files(
            "--output", "target", type=PATH, help="A .csv, .tsv or .parquet, or else JSON Lines."
        ),
    ]
    columns: Annotated[
        tuple[str, ...],
        _files("--column", "columns", multiple=True, help="The column or key with the text."),
    ]
    sheet: Annotated[
        str | None, _files("--sheet", help="Of a workbook, if several have the columns.")
    ]
    input_format: Annotated[
        FileFormat | None,
        _files(
            "--input-format", type=click.Choice(FileFormat), help="If the file's name doesn't tell."
        ),
    ]
    quoting: Annotated[
        Quoting | None,
        _files(
            "--quoting",
            type=click.Choice(Quoting),
            help="none: a table's quotation marks are only text.",
        ),
    ]
    overwrite: Annotated[
        bool, _files("--overwrite", is_flag=True, help="Replace the output, and start anew.")
    ]

    @property
    def is_for_rows(self) -> bool:
        return any(getattr(self, each.name) for each in fields(FileFlags))


@dataclass(frozen=True)
class EncoderFlags:
    labels: Annotated[
        tuple[str, ...],
        _encoders(
            "--labels", multiple=True, help="For zero-shot: a,b,c, or @FILE with one a line."
        ),
    ]
    multi_label: Annotated[
        bool, _encoders("--multi-label", is_flag=True, help="Score each label by itself.")
    ]
    query: Annotated[str | None, _encoders("--query", help="What a reranker scores against.")]
    language: Annotated[
        str | None, _encoders("--language", help="Of speech, as in en. By default it is detected.")
    ]
    truncate: Annotated[
        bool, _encoders("--truncate", is_flag=True, help="Cut a text that is too long.")
    ]


@dataclass(frozen=True)
class RunFlags(EngineFlags, EncoderFlags, FileFlags, SamplingFlags, PromptFlags):
    """The help lists the groups from the last to the first."""
