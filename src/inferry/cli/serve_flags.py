"""The flags of `inferry serve`, in groups, and what each group says to the server.

The server's modules are imported on use, so that the other commands start sooner.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import click

from inferry.cli.config_file import ConfigFile, read_config_file
from inferry.cli.flags import PATH, Decorator, EngineFlags, flag
from inferry.cli.model_flags import input_option
from inferry.cli.monitoring_flags import MonitoringFlags
from inferry.cli.triton_flags import RepositoryFlags, switch, triton_flag
from inferry.core import limits
from inferry.core.errors import LoadError
from inferry.core.text import check_encoding
from inferry.core.units import read_duration, read_size
from inferry.engine.loading import Settings
from inferry.protocols.spool.options import SpoolOptions

if TYPE_CHECKING:
    from inferry.server.ports import ListenAddress, Tls
    from inferry.transport.access import Access

_memory = partial(flag, heading="Loading and memory")
_access = partial(flag, heading="Access")
_spool = partial(flag, heading="Requests as files")
_ray = partial(flag, heading="On a Ray cluster")


def _port(name: str, usual: int) -> Decorator:
    return flag(
        name, "0 takes a free port.", type=click.IntRange(0, 65535), show_default=str(usual)
    )


def _address(name: str) -> Decorator:
    return triton_flag(name, "In place of --host, for this port.")


@dataclass(frozen=True)
class ModelFlags(EngineFlags):
    models: Annotated[
        tuple[str, ...],
        click.argument(
            "models",
            nargs=-1,
            metavar="[NAME=]MODEL...",
            help="Hub names, folders, model files, or functions as FILE.py:NAME.",
        ),
    ]
    backend: Annotated[str | None, flag("--backend", "What runs a model file, or auto.")]
    inputs: Annotated[tuple[str, ...], input_option]
    lora: Annotated[
        tuple[str, ...],
        flag(
            "--lora",
            "A PEFT adapter that shares the model's batches. Repeatable.",
            multiple=True,
            metavar="NAME=PATH",
        ),
    ]
    cache_tokens: Annotated[
        int | None,
        flag("--cache-tokens", "The size of each model's cache.", type=int, show_default="to suit"),
    ]
    max_batch_size: Annotated[
        int,
        flag(
            "--max-batch-size",
            "The sequences, or a model file's rows, in a batch.",
            type=click.IntRange(0),
            default=Settings.max_batch_size,
        ),
    ]
    max_queue: Annotated[
        int,
        flag(
            "--max-queue",
            "How many more sequences may wait, before a 429.",
            default=Settings.max_queue,
        ),
    ]
    step_tokens: Annotated[
        int | None,
        flag("--step-tokens", "The most tokens in a step.", type=int, show_default="256"),
    ]
    truncate: Annotated[
        bool,
        flag(
            "--truncate",
            "Encoders cut a text that is too long, rather than refusing it.",
            is_flag=True,
        ),
    ]


@dataclass(frozen=True)
class MemoryFlags:
    on_demand: Annotated[
        bool,
        _memory(
            "--on-demand",
            "Load a model when it is asked for. With none named, offer the hub's cache.",
            is_flag=True,
        ),
    ]
    keep_alive: Annotated[
        float,
        _memory(
            "--keep-alive",
            "How long such a model stays when idle. -1 is for ever.",
            type=read_duration,
            default="5m",
            metavar="DURATION",
        ),
    ]
    max_loaded_models: Annotated[
        int | None,
        _memory(
            "--max-loaded-models",
            "Of those that load on demand.",
            type=click.IntRange(1),
            show_default="as many as fit",
        ),
    ]
    memory_budget: Annotated[
        int | None,
        _memory(
            "--memory-budget",
            "For weights, caches and requests, as in 6GB.",
            type=read_size,
            metavar="SIZE",
            show_default="the container's or machine's",
        ),
    ]
    config: Annotated[
        ConfigFile,
        flag(
            "--config",
            "A TOML file of flags, and of settings for each model.",
            type=PATH,
            is_eager=True,
            callback=read_config_file,
        ),
    ]


@dataclass(frozen=True)
class PortFlags:
    host: Annotated[str, flag("--host", "The address to listen on.", default="127.0.0.1")]
    http_port: Annotated[int | None, _port("--http-port", 8000)]
    grpc_port: Annotated[int | None, _port("--grpc-port", 8001)]
    metrics_port: Annotated[int | None, _port("--metrics-port", 8002)]
    drain_seconds: Annotated[
        int,
        flag(
            "--drain-seconds",
            "How long requests may go on after SIGTERM.",
            type=click.IntRange(0),
            default=30,
        ),
    ]
    exit_timeout_secs: Annotated[
        int | None,
        triton_flag("--exit-timeout-secs", "As --drain-seconds.", type=click.IntRange(0)),
    ]
    allow_http: Annotated[bool, switch("--allow-http", "Open the HTTP port.", "true")]
    allow_grpc: Annotated[bool | None, switch("--allow-grpc", "Open the gRPC port.")]
    allow_metrics: Annotated[bool | None, switch("--allow-metrics", "Open the metrics port.")]
    allow_client_shm: Annotated[bool, switch("--allow-client-shm", "Use shared memory.", "false")]
    http_address: Annotated[str | None, _address("--http-address")]
    grpc_address: Annotated[str | None, _address("--grpc-address")]
    metrics_address: Annotated[str | None, _address("--metrics-address")]
    http_max_input_size: Annotated[
        int,
        triton_flag(
            "--http-max-input-size",
            "The largest body that carries tensors.",
            type=click.IntRange(1),
            default=limits.TENSOR_BODY_BYTES,
        ),
    ]

    @property
    def seconds_to_drain(self) -> int:
        return self.drain_seconds if self.exit_timeout_secs is None else self.exit_timeout_secs

    def addresses(self, *, serves_tensors: bool) -> dict[str, "ListenAddress"]:
        """Those who serve no tensors have no use for Triton's other two ports, unless they ask."""
        from inferry.server.ports import ListenAddress

        metrics_address = self.metrics_address or self.http_address
        return {
            name: ListenAddress(address or self.host, port)
            for name, allowed, address, port in (
                ("http", self.allow_http, self.http_address, self.http_port),
                ("grpc", self.allow_grpc, self.grpc_address, self.grpc_port),
                ("metrics", self.allow_metrics, metrics_address, self.metrics_port),
            )
            if (allowed if allowed is not None else serves_tensors or port is not None)
        }


@dataclass(frozen=True)
class AccessFlags:
    api_key: Annotated[str | None, _access("--api-key", "Needed for all but health checks.")]
    admin_key: Annotated[str | None, _access("--admin-key", "Needed to load and unload.")]
    allow_origin: Annotated[
        tuple[str, ...],
        _access("--allow-origin", "A site whose pages may call. Repeatable.", multiple=True),
    ]
    tls_cert: Annotated[Path | None, _access("--tls-cert", "In PEM, for every port.", type=PATH)]
    tls_key: Annotated[Path | None, _access("--tls-key", "That certificate's key.", type=PATH)]

    def access(self, *, is_local: bool) -> "Access":
        from inferry.transport.access import Access

        for variable in ("INFERRY_API_KEY", "INFERRY_ADMIN_KEY"):
            if os.environ.get(variable) == "":  # which would count as not set
                raise LoadError(f"{variable} is empty. Give it a key, or unset it.")
        return Access(self.api_key, self.admin_key, self.allow_origin, is_local)

    def tls(self) -> "Tls | None":
        from inferry.server.ports import Tls

        if self.tls_key and not self.tls_cert:
            raise click.UsageError("--tls-key needs --tls-cert.")
        return Tls(self.tls_cert, self.tls_key) if self.tls_cert else None


@dataclass(frozen=True)
class LogFlags(MonitoringFlags):
    log_format: Annotated[
        str,
        flag(
            "--log-format",
            "json: an object a line.",
            type=click.Choice(["default", "ISO8601", "json"]),  # Triton's two are the same here
            default="default",
        ),
    ]
    log_requests: Annotated[
        bool, flag("--log-requests", "Log a line for each request.", is_flag=True)
    ]
    log_verbose: Annotated[str, triton_flag("--log-verbose", "Above 0, log details.", default="0")]
    log_info: Annotated[bool, switch("--log-info", "Log loads and the like.", "true")]
    log_warning: Annotated[bool, switch("--log-warning", "Log warnings.", "true")]
    log_error: Annotated[bool, switch("--log-error", "Log errors.", "true")]
    log_file: Annotated[
        Path | None, triton_flag("--log-file", "In place of standard error.", type=PATH)
    ]

    def announce(self, text: str, *, is_fatal: bool = False) -> None:
        from inferry.server.logs import announce

        announce(text, as_json=self.log_format == "json", is_fatal=is_fatal)

    def log_starter(self) -> Callable[[], None]:
        from inferry.server.logs import start_logging

        switches = {
            logging.DEBUG: self.log_verbose not in ("0", "false"),
            logging.INFO: self.log_info,
            logging.WARNING: self.log_warning,
            logging.ERROR: self.log_error,
        }
        return partial(
            start_logging,
            [level for level, is_wanted in switches.items() if is_wanted],
            self.log_file,
            as_json=self.log_format == "json",
            requests=self.log_requests,
        )


@dataclass(frozen=True)
class SpoolFlags:
    spool: Annotated[
        Path | None, _spool("--spool", "The folder of requests/ and flags/.", type=PATH)
    ]
    spool_requests: Annotated[
        Path | None, _spool("--spool-requests", "In place of its requests/.", type=PATH)
    ]
    spool_flags: Annotated[
        Path | None, _spool("--spool-flags", "In place of its flags/.", type=PATH)
    ]
    spool_temperature: Annotated[
        float,
        _spool(
            "--spool-temperature",
            "For plain prompts.",
            type=click.FloatRange(0, 100),
            default=SpoolOptions.temperature,
        ),
    ]
    spool_tokens: Annotated[
        int,
        _spool(
            "--spool-tokens",
            "Of a plain prompt and its continuation together.",
            type=click.IntRange(1),
            default=SpoolOptions.tokens,
        ),
    ]
    spool_settle_seconds: Annotated[
        float | None,
        _spool(
            "--spool-settle-seconds",
            "How long a request must lie unchanged.",
            type=click.FloatRange(0, 3600),
            show_default="2, where its writer can't be seen",
        ),
    ]
    spool_encoding: Annotated[
        str | None, _spool("--spool-encoding", "Of requests.", show_default="UTF-8 or -16")
    ]
    echo: Annotated[bool, _spool("--echo", "Answer each request with itself.", is_flag=True)]

    def spooling(self) -> SpoolOptions | None:
        return SpoolOptions.of(
            self.spool,
            self.spool_requests,
            self.spool_flags,
            temperature=self.spool_temperature,
            tokens=self.spool_tokens,
            settle_seconds=self.spool_settle_seconds,
            encoding=check_encoding(self.spool_encoding),
            echoes=self.echo,
        )


@dataclass(frozen=True)
class RayFlags:
    ray: Annotated[
        str | None, _ray("--ray", "Run on this cluster: auto, or HOST:PORT.", metavar="ADDRESS")
    ]
    replicas: Annotated[
        str | None,
        _ray(
            "--replicas", "How many, or a range to scale in.", metavar="N|MIN-MAX", show_default="1"
        ),
    ]


@dataclass(frozen=True)
class ServeFlags(
    RepositoryFlags, RayFlags, SpoolFlags, LogFlags, AccessFlags, PortFlags, MemoryFlags, ModelFlags
):
    context: click.Context = field(default_factory=click.get_current_context)

    def source_of(self, name: str) -> str:
        """COMMANDLINE, ENVIRONMENT, DEFAULT_MAP for the config file, or DEFAULT."""
        return getattr(self.context.get_parameter_source(name), "name", "DEFAULT")
