"""From a config and a version's folder to a model that is ready: a builder for each backend."""

import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path

from inferry.backends.runtime import Runtime, takes_turns
from inferry.core.background import in_thread
from inferry.core.errors import InferryError, LoadError, quote
from inferry.core.manager import ModelManager
from inferry.core.model import Capability, Control, Model
from inferry.core.paths import is_gguf
from inferry.core.statistics import CustomMetric, Statistics
from inferry.engine.loading import Settings
from inferry.repository import runtimes
from inferry.repository.batch_axis import choose_batch_size
from inferry.repository.cache import ResponseCache
from inferry.repository.config import completion, schema
from inferry.repository.config.conversion import describe
from inferry.repository.config.extensions import Extensions, read_extensions
from inferry.repository.config.ignored import note_ignored_fields, note_ignored_parameters
from inferry.repository.config.report import Report
from inferry.repository.config.rules import check_config, check_file_names, check_instances
from inferry.repository.config.schema import Message
from inferry.repository.config.text import read_labels
from inferry.repository.layout import version_folder
from inferry.repository.model import ConfiguredModel
from inferry.repository.placement import place_instances
from inferry.repository.python import wire
from inferry.repository.python.environments import open_environment
from inferry.repository.python.instance import PythonInstance
from inferry.repository.python.metrics import CustomMetrics
from inferry.repository.python.services import Services
from inferry.repository.python.sources import Sources
from inferry.repository.rollout.metrics import rollout_metrics
from inferry.repository.runtime_instance import RuntimeInstance
from inferry.repository.samples import Warmup, initial_state
from inferry.repository.scheduling.batcher import BatchSettings, DynamicBatcher
from inferry.repository.scheduling.call import Instance, TensorExecutor
from inferry.repository.scheduling.ensemble import Ensemble, check_members
from inferry.repository.scheduling.padding import Padding
from inferry.repository.scheduling.sequences import Sequences
from inferry.repository.standalone import serve_other_signatures
from inferry.repository.text import text_capabilities
from inferry.tasks.loading import load_task

# Only whoever starts the server may let a checkpoint's code run.
_NOT_PARAMETERS = ("trust_remote_code", "sampling", "lora")
_HEEDED_BY_THE_ENGINE = (
    "name",
    "backend",
    "platform",
    "default_model_filename",
    "version_policy",
    "parameters",
    "metric_tags",
)


@dataclass(frozen=True)
class BuildOptions:
    """What a server's flags say of all its repository's models."""

    settings: Settings = field(default_factory=Settings)
    auto_complete: bool = True
    default_batch_size: int = 4
    cache_bytes: int = 0
    config_name: str = ""
    pickles: Sequence[str] = ()  # the models whose files may be pickles
    is_replica: bool = False  # one of several servers, any of which may get a client's next request


class BuildContext:
    """What the models of one server share."""

    def __init__(self, options: BuildOptions, models: ModelManager, control: Control) -> None:
        self.options, self.models, self.control = options, models, control
        self.cache = ResponseCache(options.cache_bytes) if options.cache_bytes else None
        self.metrics = CustomMetrics()

    def families(self) -> list[CustomMetric]:
        return [*rollout_metrics(self.models), *self.metrics.families()]


class Builder:
    def __init__(
        self, config: Message, folder: Path, report: Report, stats: Statistics, shared: BuildContext
    ) -> None:
        self._config = schema.ModelConfig()
        self._config.CopyFrom(config)
        self._version, self._folder = folder.name, version_folder(folder)
        self._report, self._statistics, self._context = report, stats, shared
        self._instances: list[Instance] = []
        self._runtimes: list[Runtime] = []

    async def build(self) -> Model:
        config, began = self._config, time.monotonic()
        completion.choose_format(config, self._folder, self._report)
        note_ignored_fields(config, self._report)
        check_file_names(config, self._report)
        self._report.raise_errors()
        try:
            if config.platform == "ensemble" or config.HasField("ensemble_scheduling"):
                capabilities = self._ensemble()
            elif config.backend == "python":
                capabilities = await self._python(self._file())
            elif config.backend == "inferry":
                capabilities = await self._engine(self._file())
            else:
                capabilities = await self._runtime(self._file())
        except BaseException as error:
            await asyncio.gather(*(instance.stop() for instance in self._instances))
            for runtime in self._runtimes:
                await in_thread(runtime.close)
            if type(error) is LoadError and (ignored := ", ".join(self._report.ignored)):
                raise LoadError(
                    f"{error} The cause may be that Inferry ignores {ignored}."
                ) from error
            raise
        self._statistics.load_seconds = time.monotonic() - began
        self._statistics.tags = dict(config.metric_tags)
        return Model(config.name, *capabilities, version=self._version)

    def _file(self) -> Path:
        config, report = self._config, self._report
        file: Path = self._folder / config.default_model_filename
        present = ", ".join(sorted(path.name for path in self._folder.iterdir())[:8]) or "nothing"
        if config.backend and not is_backend(config.backend):
            report.error(
                "backend" if report.has("backend") else "platform", unknown_backend(config)
            )
        elif not config.backend and file != self._folder and file.exists():
            report.error(
                "default_model_filename", f"{file.name} doesn't tell its backend. Write one."
            )
        elif not config.backend or not file.exists():
            usual = config.default_model_filename or "model.onnx, model.py or config.json"
            report.error(
                "default_model_filename",
                f"{self._folder} has {present}, and no {usual}. Rename the model's file, or name "
                "it in default_model_filename.",
            )
        report.raise_errors()
        return file

    def _ensemble(self) -> list[Capability]:
        self._check()
        check_members(self._config, self._context.models, self._report)
        self._report.raise_errors()
        return self._finish(Ensemble(self._config, self._context.models, self._statistics))

    async def _engine(self, file: Path) -> list[Capability]:
        names = [each.name for each in fields(Settings) if each.name not in _NOT_PARAMETERS]
        config = self._config
        note_ignored_parameters(config, names, self._report)
        given = {k: v for k, v in schema.parameters(config).items() if k in names}
        flags = {"true": True, "false": False}
        typed = {k: int(x) if x.isdecimal() else flags.get(x.lower(), x) for k, x in given.items()}
        settings = replace(self._context.options.settings, **typed)  # type: ignore[arg-type]
        task = await in_thread(
            partial(load_task, str(file if is_gguf(file) else file.parent), settings)
        )
        for name in (each.name for each, _ in config.ListFields()):
            if name not in _HEEDED_BY_THE_ENGINE:
                self._report.note(name, f"{name} has no effect on a model of the engine.")
                config.ClearField(name)
        return text_capabilities(task, config.name, self._version, self._statistics, config)

    async def _runtime(self, file: Path) -> list[Capability]:
        config, report, options = self._config, self._report, self._context.options
        check_instances(config, report)
        report.raise_errors()
        places = place_instances(config, report, can_use_gpus=runtimes.can_use_gpus(config))
        report.raise_errors()
        loaded: list[Runtime] = []
        shared: dict[str, Runtime] = {}
        for place in places:
            if (runtime := shared.get(place.device)) is None:
                threads, pickles = options.settings.threads, options.pickles
                load = runtimes.loader(config, file, place.device, threads, report, pickles)
                runtime = await in_thread(load)
                self._runtimes.append(runtime)
                if not takes_turns(runtime):
                    shared[place.device] = runtime
            loaded.append(runtime)
        runtime = loaded[0]
        runtimes.note_signature(config, runtime)
        batch_size = runtimes.default_batch_size(
            config, runtime, options.default_batch_size, report
        )
        if options.auto_complete:
            runtimes.note_table(config, runtime)
            await in_thread(partial(choose_batch_size, config, runtime, batch_size, report))
            completion.complete(config, runtime.inputs, runtime.outputs)
        elif not (config.input and config.output):
            report.error("", "List the inputs and outputs, or drop --disable-auto-complete-config.")
        extensions = self._check()
        completion.check_fit(config, runtime.inputs, runtime.outputs, report)
        warm_up = Warmup(config, self._folder.parent, report)
        report.raise_errors()
        self._instances += [RuntimeInstance(each, describe(config)) for each in loaded]
        for instance in self._instances:
            await warm_up(instance)
        return self._finish(self._schedule(extensions), extensions)

    async def _python(self, file: Path) -> list[Capability]:
        config, report, context = self._config, self._report, self._context
        services = Services(config.name, context.models, context.control, context.metrics)
        sources = await in_thread(partial(Sources, self._folder))
        env = await in_thread(partial(open_environment, config, self._folder.parent, report))
        new = partial(PythonInstance, config.name, file, self._folder, services, sources, env)
        self._instances.append(first := new())
        given = json.dumps(schema.to_json(config)) if context.options.auto_complete else None
        if completed := await first.import_model(given):
            config.CopyFrom(schema.from_json(completed))
        extensions = self._check()
        completion.note_doubtful_dims(config, report)
        if not config.output:
            report.note("", "No output is listed, so clients will get none. List them.")
        places = place_instances(config, report, can_use_gpus=True)
        warm_up = Warmup(config, self._folder.parent, report)
        report.raise_errors()
        is_decoupled = config.model_transaction_policy.decoupled
        if len(places) == 1 and not is_decoupled:
            services.sole_version = self._folder.name
        instances = [first, *(new() for _ in places[1:])]
        self._instances[:] = instances

        async def start(instance: PythonInstance, name: str, kind: str, gpu: int) -> None:
            if instance is not first:
                await instance.import_model()
            arguments = {
                "model_config": json.dumps(schema.to_json(config)),
                "model_name": config.name,
                "model_version": self._folder.name,
                "model_repository": str(self._folder.parent.absolute()),
                "model_instance_name": name,
                "model_instance_kind": kind,
                "model_instance_device_id": str(gpu),
            }
            order = wire.Initialize(arguments, is_decoupled)
            await instance.start(order, extensions.worker_timeout, warm_up)

        starts = (start(each, *place) for each, place in zip(instances, places, strict=True))
        for outcome in await asyncio.gather(*starts, return_exceptions=True):
            if outcome:
                raise outcome
        await in_thread(sources.settle)
        return self._finish(self._schedule(extensions), extensions)

    def _check(self) -> Extensions:
        check_config(self._config, self._report)
        extensions = read_extensions(self._config, self._report)
        self._report.raise_errors()
        completion.add_defaults(self._config)
        return extensions

    def _schedule(self, extensions: Extensions) -> TensorExecutor:
        config = self._config
        if config.HasField("sequence_batching"):
            if self._context.options.is_replica:
                self._report.error(
                    "sequence_batching",
                    "A sequence's state lies in one replica, and its next request may reach "
                    "another. Serve this model without Ray.",
                )
                self._report.raise_errors()
            state = initial_state(config, self._folder.parent, self._report)
            return Sequences(config, self._instances, state, self._statistics)
        retries = extensions.retry and not config.model_transaction_policy.decoupled
        padding = Padding(config, extensions) if extensions.pad else None
        policy = BatchSettings.read(config, retries=retries)
        return DynamicBatcher(self._instances, policy, self._statistics, padding)

    def _finish(
        self, executor: TensorExecutor, extensions: Extensions | None = None
    ) -> list[Capability]:
        config, cache = self._config, self._context.cache
        if config.response_cache.enable and cache is None:
            self._report.note(
                "response_cache", "There is no cache. Start with --cache-config local,size=BYTES."
            )
        labels, others = self._labels(), {}
        for runtime in self._runtimes[:1]:
            others = serve_other_signatures(config.name, self._version, runtime, self._statistics)
        self._report.raise_errors()
        model = ConfiguredModel(
            replace(describe(config), padded=extensions.pad if extensions else ()),
            self._version,
            executor,
            self._statistics,
            labels=labels,
            cache=cache if config.response_cache.enable else None,
            others=others,
        )
        return [model]

    def _labels(self) -> dict[str, Sequence[str]]:
        labels: dict[str, Sequence[str]] = {}
        for index, output in enumerate(self._config.output):
            try:
                if output.label_filename:
                    labels[output.name] = read_labels(self._folder.parent / output.label_filename)
            except InferryError as error:
                self._report.error(
                    f"output[{index}].label_filename", f"The labels go beside the config. {error}"
                )
        return labels


def _backends() -> list[str]:
    return ["python", "inferry", *runtimes.backends()]


def is_backend(name: str) -> bool:
    return name in _backends()


def unknown_backend(config: Message) -> str:
    known = ", ".join(_backends())
    return (
        f"Inferry has no backend {quote(config.backend)}. It has {known}. Export the "
        "model to ONNX, or call it from a model.py."
    )
