"""From the flags of `inferry serve` to the models that they ask for."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import click

from inferry.backends.runtime import Runtime
from inferry.cli import triton_flags
from inferry.cli.model_flags import read_inputs
from inferry.cli.serve_flags import ServeFlags
from inferry.core.errors import quote
from inferry.core.machine import resident_bytes
from inferry.core.slots import LoadPolicy
from inferry.core.units import show_size
from inferry.engine.loading import Settings
from inferry.protocols.kserve.service import ServiceOptions
from inferry.repository.building import BuildOptions
from inferry.repository.stores.address import Address
from inferry.server.sources import name_of, names_a_model_file
from inferry.server.startup import Overrides, Repositories, ServerConfig


def read_server_config(flags: ServeFlags, *, is_replica: bool = False) -> ServerConfig:
    models, roots = flags.models, flags.model_repository
    if not (models or roots or flags.echo or flags.on_demand):
        raise click.UsageError("Name a model, or a --model-repository.")
    loads_later = flags.on_demand or any(
        own.get("on_demand") for own in flags.config.models.values()
    )
    for name in ("keep_alive", "max_loaded_models"):
        if flags.source_of(name) != "DEFAULT" and not loads_later:
            raise click.UsageError(f"--{name.replace('_', '-')} needs --on-demand.")
    if flags.memory_budget is not None and flags.memory_budget < (least := 2 * resident_bytes()):
        raise click.UsageError(
            f"--memory-budget must be at least {show_size(least)}. Does it lack its unit?"
        )
    if flags.load_model and flags.model_control_mode != "explicit":
        raise click.UsageError("--load-model needs --model-control-mode=explicit.")
    if roots and (flags.device != Settings.device or flags.backend) and not models:
        raise click.UsageError("A repository's configs say which backend and device to use.")

    ignored: list[str] = flags.context.meta[triton_flags.IGNORED]
    precision, device = flags.precision, flags.device
    threads = None if is_replica else flags.threads  # a replica has those of its CPUs
    inputs = [(each.name, each.datatype, each.shape) for each in read_inputs(flags.inputs)]
    open_file = partial(
        Runtime, backend=flags.backend, device=device, threads=threads, inputs=inputs
    )
    are_files = list(map(names_a_model_file, models))
    is_asked = flags.source_of("precision") != "DEFAULT"
    if (
        are_files and all(are_files) and not roots
    ):  # so the engine's defaults and limits don't apply
        open_file = partial(open_file, precision=precision if is_asked else None)
        precision, device = Settings.precision, Settings.device
    elif any(are_files) and is_asked:
        ignored.append("For model files beside other models, --precision")
    settings = Settings(
        precision,
        threads,
        device,
        flags.cache_tokens,
        flags.max_batch_size or 1,
        flags.max_queue,
        flags.step_tokens,
        flags.truncate,
        flags.speculate,
        flags.cache_precision,
        flags.trust_remote_code,
    )
    options = BuildOptions(
        settings,
        auto_complete=not (flags.disable_auto_complete_config or flags.strict_model_config),
        default_batch_size=triton_flags.read_default_batch_size(flags.backend_config, ignored),
        cache_bytes=triton_flags.read_cache_bytes(flags.cache_config),
        config_name=flags.model_config_name,
        pickles=flags.allow_pickle,
        is_replica=is_replica,
    )
    monitoring = flags.monitoring(ignored)
    for name in dict.fromkeys(ignored):
        logging.getLogger("inferry").warning("%s is accepted, and has no effect.", name)
    repositories = Repositories(
        [root for root in roots if not isinstance(root, Address)],
        options,
        flags.model_control_mode,
        flags.load_model,
        flags.repository_poll_secs,
        flags.exit_on_error,
        [root for root in roots if isinstance(root, Address)],
    )
    service = ServiceOptions(
        flags.http_max_input_size, flags.allow_client_shm, flags.strict_readiness
    )
    batch_size = None if flags.source_of("max_batch_size") == "DEFAULT" else flags.max_batch_size
    policy = LoadPolicy(flags.on_demand, flags.max_loaded_models, flags.keep_alive)
    tables = {name: _unless_flagged(flags, own) for name, own in flags.config.models.items()}
    if flags.lora:
        if len(models) != 1:
            raise click.UsageError(
                "--lora needs one model, as its base. With more, give each a lora in --config."
            )
        tables.setdefault(name_of(models[0]), {}).setdefault("lora", flags.lora)
    overrides = {name: _overrides(own) for name, own in tables.items()}
    return ServerConfig(
        models,
        settings,
        open_file,
        batch_size,
        repositories,
        service,
        policy,
        flags.memory_budget,
        overrides,
        monitoring=monitoring,
    )


def _unless_flagged(flags: ServeFlags, given: Mapping[str, Any]) -> dict[str, Any]:
    """A flag or a variable beats the file."""
    return {
        k: v for k, v in given.items() if flags.source_of(k) not in ("COMMANDLINE", "ENVIRONMENT")
    }


def _read_adapters(given: Sequence[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for each in given:
        name, _, folder = each.partition("=")
        if not (name and folder):
            raise click.BadParameter(f"Write NAME=PATH, not {quote(each)}.", param_hint="--lora")
        if adapters.setdefault(name, folder) != folder:
            raise click.BadParameter(f"Two are named {quote(name)}.", param_hint="--lora")
    return adapters


def _overrides(own: dict[str, Any]) -> Overrides:
    if "lora" in own:
        own["lora"] = _read_adapters(own["lora"])
    on_demand, keep_alive = own.pop("on_demand", None), own.pop("keep_alive", None)
    return Overrides(own, on_demand, keep_alive)
