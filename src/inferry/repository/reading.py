"""The config that a model's folder is to be loaded with."""

from collections.abc import Iterator
from pathlib import Path

from inferry.core.errors import InvalidRequestError, quote
from inferry.repository.config import schema, tables
from inferry.repository.config.completion import FORMATS
from inferry.repository.config.report import Report
from inferry.repository.config.rules import file_names
from inferry.repository.config.schema import Message
from inferry.repository.config.text import read_config

_LIBRARIES = ("op_libraries", "CPU_EXTENSION_PATH", "EXECUTION_ENV_PATH")  # they name code to load


def read_folder(folder: Path, config_name: str, override: str | None) -> tuple[Message, Report]:
    """`override` is a client's JSON, which stands in for the file."""
    files = [folder / "configs" / f"{config_name}.pbtxt"] * bool(config_name)
    file = next((each for each in (*files, folder / "config.pbtxt") if each.exists()), None)
    report = Report(file or folder)
    config = read_config(file, report) if file else schema.ModelConfig()
    if override is not None:
        own, config = config, schema.from_json(override)
        report = Report(f"The config sent for {quote(folder.name)}")
        usual = {"", *(each.file for each in FORMATS), *tables.FILES}
        if foreign := {*_paths(config)} - {*_paths(own), *usual}:
            raise InvalidRequestError(
                f"A config that is sent can't name a file or a path, such as "
                f"{quote(min(foreign))}, unless the model's config.pbtxt does. Write it there."
            )
    config.name = config.name or folder.name
    if config.name != folder.name:
        report.error("name", unlike_folder(config, folder))
    return config, report


def unlike_folder(config: Message, folder: Path) -> str:
    return (
        f"The name {quote(config.name)} isn't that of its folder, {quote(folder.name)}. "
        "Remove the name, or rename the folder."
    )


def _paths(config: Message) -> Iterator[str]:
    yield from (name for _, name in file_names(config))
    yield from config.model_operations.op_library_filename
    yield from (x for name, x in schema.parameters(config).items() if name in _LIBRARIES)
    accelerators = config.optimization.execution_accelerators
    values = [*schema.parameters(config).values()]
    for each in (*accelerators.gpu_execution_accelerator, *accelerators.cpu_execution_accelerator):
        values += each.parameters.values()
    yield from (value for value in values if "/" in value or value == "..")
