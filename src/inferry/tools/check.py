"""Finding what is wrong with a repository, a model's folder, a model file or a lone config."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

from inferry.backends.runtime import Runtime, is_model_file
from inferry.core.errors import InferryError, LoadError, quote
from inferry.core.manager import ModelManager
from inferry.repository import layout
from inferry.repository.building import BuildOptions, is_backend, unknown_backend
from inferry.repository.config import completion
from inferry.repository.config.extensions import read_extensions
from inferry.repository.config.ignored import note_ignored_fields
from inferry.repository.config.report import ConfigError, Finding, Report
from inferry.repository.config.rules import check_config
from inferry.repository.config.schema import Message
from inferry.repository.config.text import read_config
from inferry.repository.model import ConfiguredModel
from inferry.repository.placement import missing_gpu
from inferry.repository.reading import unlike_folder
from inferry.repository.repository import Repository, RepositoryEntry
from inferry.repository.standalone import serve_runtime
from inferry.repository.stores.address import Address
from inferry.repository.stores.copies import relabel_finding
from inferry.repository.stores.lone import StoredModel


@dataclass
class Verdict:
    """On one model."""

    name: str
    config: Message = None  # completed, if it got that far
    versions: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def check(path: Path, options: BuildOptions) -> list[Verdict]:
    """Models are really loaded, so a Python model's code runs."""
    if not path.exists():
        raise LoadError(f"There is no file or folder {quote(str(path))}.")
    if ".pbtxt" in path.name and not path.is_dir():
        return [_check_config(path)]
    is_repository = any(path.glob("*/[0-9]*/"))
    if not path.is_dir() or (
        is_model_file(path) and not (is_repository or layout.is_model_folder(path))
    ):
        return [_check_file(path)]
    if layout.is_model_folder(path):
        path = path if path.name not in ("", "..") else path.resolve()
        return asyncio.run(_check_repository(path.parent, path.name, options))
    if not layout.model_folders([path]):
        raise LoadError(f"{path} holds no model. A repository has NAME/1/model.onnx, or the like.")
    return asyncio.run(_check_repository(path, "*", options))


def check_stored(stored: StoredModel, options: BuildOptions) -> list[Verdict]:
    address = stored.address
    if stored.is_repository and not stored.is_model_folder:
        return asyncio.run(_check_repository(address, "*", options))
    if stored.is_model_folder and address.key:
        return asyncio.run(_check_repository(address.parent, address.name, options))
    if ".pbtxt" in address.name:
        raise LoadError(f"In an object store, check the model's folder: {address.parent}")
    verdicts = check(stored.fetch(), options)
    for verdict in verdicts:
        verdict.findings = [relabel_finding(x, stored.copy.relabel) for x in verdict.findings]
    return verdicts


def _check_file(file: Path) -> Verdict:
    report = Report(file)
    try:
        model = serve_runtime(file.stem, Runtime(file), report=report)
    except InferryError as error:
        return Verdict(file.stem, findings=_findings(error))
    return Verdict(file.stem, model.message, findings=report.findings)


async def _check_repository(
    root: Path | Address, wanted: str, options: BuildOptions
) -> list[Verdict]:
    repository = Repository([root], models := ModelManager(), options, "explicit", [wanted])
    try:
        await repository.start()
        verdicts = [_judge(entry) for _, entry in sorted(repository.entries.items())]
        if wanted == "*" and verdicts:
            verdicts[-1].findings += [Finding(False, "", note) for note in repository.roots.strays]
        return verdicts
    finally:
        await models.stop()


def _judge(entry: RepositoryEntry) -> Verdict:
    verdict = Verdict(entry.name, findings=[*entry.notes, *_findings(entry.failure)])
    for model in entry.serving.values():
        verdict.versions.append(model.version)
        if tensors := model.offer(ConfiguredModel):
            verdict.config = tensors.message
    return verdict


def _check_config(file: Path) -> Verdict:
    """What it needs of its surroundings may be on another machine, so a lack is only a note."""
    report, folder = Report(file), file.absolute().parent
    try:
        config = read_config(file, report)
    except ConfigError as error:
        return Verdict(folder.name, findings=error.findings)
    if config.name not in ("", folder.name):
        report.note("name", unlike_folder(config, folder))
    config.name = config.name or folder.name
    versions = sorted(layout.version_numbers(folder))
    newest = folder / str(versions[-1]) if versions else None
    note_ignored_fields(config, report)
    completion.choose_format(config, newest, report)
    check_config(config, report)
    read_extensions(config, report)
    completion.note_doubtful_dims(config, report)
    completion.add_defaults(config)
    _note_lacks(config, folder, newest, report)
    return Verdict(config.name, config, findings=report.findings)


def _note_lacks(config: Message, folder: Path, version: Path | None, report: Report) -> None:
    if config.backend and not is_backend(config.backend):
        report.note("backend" if report.has("backend") else "platform", unknown_backend(config))
    if version is None or not (version / config.default_model_filename).exists():
        place = Path(version.name if version else "1", config.default_model_filename)
        report.note("default_model_filename", f"There is no {place} beside it.")
    else:
        report.note("", f"To check it against the model too, run: inferry check {folder}")
    for index, group in enumerate(config.instance_group):
        if lack := missing_gpu(group):
            report.note(f"instance_group[{index}].kind", lack)
    for index, output in enumerate(config.output):
        if output.label_filename and not (folder / output.label_filename).exists():
            lack = f"There is no {quote(output.label_filename)} beside it."
            report.note(f"output[{index}].label_filename", lack)
    for index, step in enumerate(config.ensemble_scheduling.step):
        if not (folder.parent / step.model_name).is_dir():
            lack = f"There is no model {quote(step.model_name)} in {folder.parent}."
            report.note(f"ensemble_scheduling.step[{index}].model_name", lack)


def _findings(failure: InferryError | None) -> list[Finding]:
    if isinstance(failure, ConfigError):
        return failure.findings
    return [Finding(True, "", str(failure))] if failure else []
