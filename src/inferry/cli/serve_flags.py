"""The flags of `inferry serve`, in groups, and what each group says to the server.

The server's modules are imported on use, so that the other commands start sooner.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from inferry.cli.flags import CachePrecision, Device, Precision, Speculate, Threads, flag
from inferry.cli.model_flags import Inputs
from inferry.cli.triton_flags import RepositoryFlags, is_on, switch, triton_flag
from inferry.core import limits
from inferry.core.errors import LoadError
from inferry.core.text import check_encoding
from inferry.engine.loading import Settings
from inferry.protocols.spool.options import SpoolOptions

if TYPE_CHECKING:
    from inferry.protocols.access import Access
    from inferry.server.ports import Tls, Wish


class LogFormat(str, Enum):
    default = "default"
    iso = "ISO8601"  # Triton's, which is the same here
    json = "json"


def _port(name: str, usual: int) -> Any:
    return flag(f"{name}-port", "0 takes a free port.", min=0, max=65535, show_default=str(usual))


def _address(name: str) -> Any:
    return triton_flag(f"{name}-address", "In place of --host, for this port.")


def _access(name: str, meaning: str, **settings: Any) -> Any:
    return flag(name, meaning, rich_help_panel="Access", **settings)


def _spool(name: str, meaning: str, **settings: Any) -> Any:
    return flag(name, meaning, rich_help_panel="Requests as files", **settings)


def _ray(name: str, meaning: str, **settings: Any) -> Any:
    return flag(name, meaning, rich_help_panel="On a Ray cluster", **settings)


@dataclass(frozen=True)
class ModelFlags:
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=]MODEL...",
            help="Hub names, folders, model files, or functions as FILE.py:NAME.",
        ),
    ] = None
    precision: Precision = Settings.precision
    backend: Annotated[str | None, flag("backend", "What runs a model file, or auto.")] = None
    inputs: Inputs = None
    threads: Threads = None
    device: Device = Settings.device
    cache_tokens: Annotated[
        int | None, flag("cache-tokens", "The size of each model's cache.", show_default="to suit")
    ] = None
    max_batch_size: Annotated[
        int, flag("max-batch-size", "The sequences, or a model file's rows, in a batch.", min=0)
    ] = Settings.max_batch_size
    max_queue: Annotated[
        int, flag("max-queue", "How many more sequences may wait, before a 429.")
    ] = Settings.max_queue
    step_tokens: Annotated[
        int | None, flag("step-tokens", "The most tokens in a step.", show_default="256")
    ] = None
    truncate: Annotated[
        bool, flag("truncate", "Encoders cut a text that is too long, rather than refusing it.")
    ] = False
    speculate: Speculate = Settings.speculate
    cache_precision: CachePrecision = None


@dataclass(frozen=True)
class PortFlags:
    host: Annotated[str, flag("host", "The address to listen on.")] = "127.0.0.1"
    http_port: Annotated[int | None, _port("http", 8000)] = None
    grpc_port: Annotated[int | None, _port("grpc", 8001)] = None
    metrics_port: Annotated[int | None, _port("metrics", 8002)] = None
    drain_seconds: Annotated[
        int, flag("drain-seconds", "How long requests may go on after SIGTERM.", min=0)
    ] = 30
    exit_timeout_secs: Annotated[
        int | None, triton_flag("exit-timeout-secs", "As --drain-seconds.", min=0)
    ] = None
    allow_http: Annotated[str, switch("allow-http", "Open the HTTP port.")] = "true"
    allow_grpc: Annotated[str | None, switch("allow-grpc", "Open the gRPC port.")] = None
    allow_metrics: Annotated[str | None, switch("allow-metrics", "Open the metrics port.")] = None
    allow_client_shm: Annotated[str, switch("allow-client-shm", "Use shared memory.")] = "false"
    http_address: Annotated[str | None, _address("http")] = None
    grpc_address: Annotated[str | None, _address("grpc")] = None
    metrics_address: Annotated[str | None, _address("metrics")] = None
    http_max_input_size: Annotated[
        int, triton_flag("http-max-input-size", "The largest body under /v2.", min=1)
    ] = limits.TENSOR_BODY_BYTES

    @property
    def seconds_to_drain(self) -> int:
        return self.drain_seconds if self.exit_timeout_secs is None else self.exit_timeout_secs

    def wishes(self, *, serves_tensors: bool) -> dict[str, "Wish"]:
        """Those who serve no tensors have no use for Triton's other two ports, unless they ask."""
        from inferry.server.ports import Wish

        metrics_address = self.metrics_address or self.http_address
        return {
            name: Wish(address or self.host, port)
            for name, allowed, address, port in (
                ("http", self.allow_http, self.http_address, self.http_port),
                ("grpc", self.allow_grpc, self.grpc_address, self.grpc_port),
                ("metrics", self.allow_metrics, metrics_address, self.metrics_port),
            )
            if (is_on(allowed) if allowed else serves_tensors or port is not None)
        }


@dataclass(frozen=True)
class AccessFlags:
    api_key: Annotated[str | None, _access("api-key", "Needed for all but health checks.")] = None
    admin_key: Annotated[str | None, _access("admin-key", "Needed to load and unload.")] = None
    allow_origin: Annotated[
        list[str] | None, _access("allow-origin", "A site whose pages may call. Repeatable.")
    ] = None
    tls_cert: Annotated[Path | None, _access("tls-cert", "In PEM, for every port.")] = None
    tls_key: Annotated[Path | None, _access("tls-key", "That certificate's key.")] = None

    def access(self, *, is_local: bool) -> "Access":
        from inferry.protocols.access import Access

        for variable in ("INFERRY_API_KEY", "INFERRY_ADMIN_KEY"):
            if os.environ.get(variable) == "":  # which would count as not set
                raise LoadError(f"{variable} is empty. Give it a key, or unset it.")
        return Access(self.api_key, self.admin_key, self.allow_origin or (), is_local)

    def tls(self) -> "Tls | None":
        from inferry.server.ports import Tls

        if self.tls_key and not self.tls_cert:
            raise typer.BadParameter("--tls-key needs --tls-cert.")
        return Tls(self.tls_cert, self.tls_key) if self.tls_cert else None


@dataclass(frozen=True)
class LogFlags:
    log_format: Annotated[LogFormat, flag("log-format", "json: an object a line.")] = (
        LogFormat.default
    )
    log_requests: Annotated[bool, flag("log-requests", "Log a line for each request.")] = False
    log_verbose: Annotated[str, triton_flag("log-verbose", "Above 0, log details.")] = "0"
    log_info: Annotated[str, switch("log-info", "Log loads and the like.")] = "true"
    log_warning: Annotated[str, switch("log-warning", "Log warnings.")] = "true"
    log_error: Annotated[str, switch("log-error", "Log errors.")] = "true"
    log_file: Annotated[Path | None, triton_flag("log-file", "In place of standard error.")] = None

    def announce(self, text: str, *, is_fatal: bool = False) -> None:
        from inferry.server.logs import announce

        announce(text, as_json=self.log_format is LogFormat.json, is_fatal=is_fatal)

    def log_starter(self) -> Callable[[], None]:
        from inferry.server.logs import start_logging

        switches = {
            logging.DEBUG: self.log_verbose not in ("0", "false"),
            logging.INFO: is_on(self.log_info),
            logging.WARNING: is_on(self.log_warning),
            logging.ERROR: is_on(self.log_error),
        }
        return partial(
            start_logging,
            [level for level, is_wanted in switches.items() if is_wanted],
            self.log_file,
            as_json=self.log_format is LogFormat.json,
            requests=self.log_requests,
        )


@dataclass(frozen=True)
class SpoolFlags:
    spool: Annotated[Path | None, _spool("spool", "The folder of requests/ and flags/.")] = None
    spool_requests: Annotated[
        Path | None, _spool("spool-requests", "In place of its requests/.")
    ] = None
    spool_flags: Annotated[Path | None, _spool("spool-flags", "In place of its flags/.")] = None
    spool_temperature: Annotated[
        float, _spool("spool-temperature", "For plain prompts.", min=0, max=100)
    ] = SpoolOptions.temperature
    spool_tokens: Annotated[
        int, _spool("spool-tokens", "Of a plain prompt and its continuation together.", min=1)
    ] = SpoolOptions.tokens
    spool_settle_seconds: Annotated[
        float | None,
        _spool(
            "spool-settle-seconds",
            "How long a request must lie unchanged.",
            min=0,
            max=3600,
            show_default="2, where its writer can't be seen",
        ),
    ] = None
    spool_encoding: Annotated[
        str | None, _spool("spool-encoding", "Of requests.", show_default="UTF-8 or -16")
    ] = None
    echo: Annotated[bool, _spool("echo", "Answer each request with itself.")] = False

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
        str | None, _ray("ray", "Run on this cluster: auto, or HOST:PORT.", metavar="ADDRESS")
    ] = None
    replicas: Annotated[
        str | None,
        _ray(
            "replicas", "How many, or a range to scale in.", metavar="N|MIN-MAX", show_default="1"
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ServeFlags(
    RepositoryFlags, RayFlags, SpoolFlags, LogFlags, AccessFlags, PortFlags, ModelFlags
):
    context: typer.Context

    def source_of(self, name: str) -> str:
        """COMMANDLINE, ENVIRONMENT or DEFAULT."""
        return getattr(self.context.get_parameter_source(name), "name", "DEFAULT")
