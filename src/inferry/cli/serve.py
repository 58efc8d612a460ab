"""`inferry serve`."""

import logging
import os
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from inferry.cli import triton_flags
from inferry.cli.flags import Device, Precision, Threads, flag
from inferry.cli.model_flags import Inputs, read_inputs
from inferry.cli.triton_flags import is_on, switch, triton_flag
from inferry.core import limits
from inferry.core.errors import LoadError
from inferry.engine.loading import Settings
from inferry.protocols.spool.options import SpoolOptions


class Mode(str, Enum):
    none = "none"
    poll = "poll"
    explicit = "explicit"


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


def serve(
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=]MODEL...",
            help="Hub names, folders, model files, or functions as FILE.py:NAME.",
        ),
    ] = None,
    host: Annotated[str, flag("host", "The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[int | None, _port("http", 8000)] = None,
    grpc_port: Annotated[int | None, _port("grpc", 8001)] = None,
    metrics_port: Annotated[int | None, _port("metrics", 8002)] = None,
    precision: Precision = Settings.precision,
    backend: Annotated[str | None, flag("backend", "What runs a model file, or auto.")] = None,
    inputs: Inputs = None,
    threads: Threads = None,
    device: Device = Settings.device,
    cache_tokens: Annotated[
        int | None, flag("cache-tokens", "The size of each model's cache.", show_default="to suit")
    ] = None,
    max_batch_size: Annotated[
        int, flag("max-batch-size", "The sequences, or a model file's rows, in a batch.", min=0)
    ] = Settings.max_batch_size,
    max_queue: Annotated[
        int, flag("max-queue", "How many more sequences may wait, before a 429.")
    ] = Settings.max_queue,
    step_tokens: Annotated[
        int | None, flag("step-tokens", "The most tokens in a step.", show_default="256")
    ] = None,
    drain_seconds: Annotated[
        int, flag("drain-seconds", "How long requests may go on after SIGTERM.", min=0)
    ] = 30,
    api_key: Annotated[str | None, _access("api-key", "Needed for all but health checks.")] = None,
    admin_key: Annotated[str | None, _access("admin-key", "Needed to load and unload.")] = None,
    allow_origin: Annotated[
        list[str] | None, _access("allow-origin", "A site whose pages may call. Repeatable.")
    ] = None,
    tls_cert: Annotated[Path | None, _access("tls-cert", "In PEM, for every port.")] = None,
    tls_key: Annotated[Path | None, _access("tls-key", "That certificate's key.")] = None,
    log_format: Annotated[
        LogFormat, flag("log-format", "json: an object a line.")
    ] = LogFormat.default,
    log_requests: Annotated[bool, flag("log-requests", "Log a line for each request.")] = False,
    spool: Annotated[Path | None, _spool("spool", "The folder of requests/ and flags/.")] = None,
    spool_requests: Annotated[
        Path | None, _spool("spool-requests", "In place of its requests/.")
    ] = None,
    spool_flags: Annotated[Path | None, _spool("spool-flags", "In place of its flags/.")] = None,
    spool_temperature: Annotated[
        float, _spool("spool-temperature", "For plain prompts.", min=0, max=100)
    ] = SpoolOptions.temperature,
    spool_tokens: Annotated[
        int, _spool("spool-tokens", "Of a plain prompt and its continuation together.", min=1)
    ] = SpoolOptions.tokens,
    spool_settle_seconds: Annotated[
        float | None,
        _spool(
            "spool-settle-seconds",
            "How long a request must lie unchanged.",
            min=0,
            max=3600,
            show_default="2, where its writer can't be seen",
        ),
    ] = None,
    echo: Annotated[bool, _spool("echo", "Answer each request with itself.")] = False,
    model_repository: Annotated[
        list[Path] | None, triton_flag("model-repository", "A folder of models. Repeatable.")
    ] = None,
    model_control_mode: Annotated[
        Mode, triton_flag("model-control-mode", "Load once, on a change, or on request.")
    ] = Mode.none,
    load_model: Annotated[
        list[str] | None, triton_flag("load-model", "What explicit mode starts with, or *.")
    ] = None,
    repository_poll_secs: Annotated[
        float, triton_flag("repository-poll-secs", "The time between polls.", min=0.01)
    ] = 15,
    model_config_name: Annotated[
        str, triton_flag("model-config-name", "Prefer configs/NAME.pbtxt.")
    ] = "",
    disable_auto_complete_config: Annotated[
        bool, triton_flag("disable-auto-complete-config", "Take configs as they stand.")
    ] = False,
    strict_model_config: Annotated[str, switch("strict-model-config", "The same.")] = "false",
    backend_config: Annotated[
        list[str] | None, triton_flag("backend-config", "default-max-batch-size=N.")
    ] = None,
    cache_config: Annotated[
        list[str] | None, triton_flag("cache-config", "local,size=BYTES, for responses.")
    ] = None,
    exit_on_error: Annotated[str, switch("exit-on-error", "If a model fails at first.")] = "true",
    exit_timeout_secs: Annotated[
        int | None, triton_flag("exit-timeout-secs", "As --drain-seconds.", min=0)
    ] = None,
    strict_readiness: Annotated[str, switch("strict-readiness", "Need every model.")] = "true",
    allow_http: Annotated[str, switch("allow-http", "Open the HTTP port.")] = "true",
    allow_grpc: Annotated[str | None, switch("allow-grpc", "Open the gRPC port.")] = None,
    allow_metrics: Annotated[str | None, switch("allow-metrics", "Open the metrics port.")] = None,
    allow_client_shm: Annotated[str, switch("allow-client-shm", "Use shared memory.")] = "false",
    http_address: Annotated[str | None, _address("http")] = None,
    grpc_address: Annotated[str | None, _address("grpc")] = None,
    metrics_address: Annotated[str | None, _address("metrics")] = None,
    http_max_input_size: Annotated[
        int, triton_flag("http-max-input-size", "The largest body under /v2.", min=1)
    ] = limits.TENSOR_BODY_BYTES,
    log_verbose: Annotated[str, triton_flag("log-verbose", "Above 0, log details.")] = "0",
    log_info: Annotated[str, switch("log-info", "Log loads and the like.")] = "true",
    log_warning: Annotated[str, switch("log-warning", "Log warnings.")] = "true",
    log_error: Annotated[str, switch("log-error", "Log errors.")] = "true",
    log_file: Annotated[Path | None, triton_flag("log-file", "In place of standard error.")] = None,
) -> None:
    """Serve models to Triton's and OpenAI's clients, and batched functions as JSON."""
    spooling = SpoolOptions.of(
        spool,
        spool_requests,
        spool_flags,
        temperature=spool_temperature,
        tokens=spool_tokens,
        settle_seconds=spool_settle_seconds,
        echoes=echo,
    )
    if not (models or model_repository or echo):
        raise typer.BadParameter("Name a model, or a --model-repository.")
    if load_model and model_control_mode is not Mode.explicit:
        raise typer.BadParameter("--load-model needs --model-control-mode=explicit.")
    if model_repository and (device != Settings.device or backend) and not models:
        raise typer.BadParameter("A repository's configs say which backend and device to use.")
    if tls_key and not tls_cert:
        raise typer.BadParameter("--tls-key needs --tls-cert.")
    for variable in ("INFERRY_API_KEY", "INFERRY_ADMIN_KEY"):
        if os.environ.get(variable) == "":  # which would count as not set
            raise LoadError(f"{variable} is empty. Give it a key, or unset it.")
    # Imported here, so that the other commands start sooner.
    from inferry.backends.runtime import Runtime
    from inferry.cli.banner import announce
    from inferry.protocols.access import Access
    from inferry.protocols.kserve.service import Rules
    from inferry.repository.building import Options
    from inferry.server.fleet import Fleet, Repositories
    from inferry.server.logs import start_logging
    from inferry.server.ports import Tls, Wish, open_ports
    from inferry.server.process import Process
    from inferry.server.sources import names_a_model_file, plan

    switches = {logging.INFO: log_info, logging.WARNING: log_warning, logging.ERROR: log_error}
    levels = [level for level, value in switches.items() if is_on(value)]
    levels += [logging.DEBUG] * (log_verbose not in ("0", "false"))
    start_logging(levels, log_file, as_json=log_format is LogFormat.json, requests=log_requests)

    ignored: list[str] = context.meta[triton_flags.IGNORED]
    open_file = partial(
        Runtime, backend=backend, device=device, threads=threads, inputs=read_inputs(inputs)
    )
    are_files = list(map(names_a_model_file, models or ()))
    is_asked = getattr(context.get_parameter_source("precision"), "name", "") != "DEFAULT"
    if all(are_files) and not model_repository:  # so the engine's defaults and limits don't apply
        open_file = partial(open_file, precision=precision if is_asked else None)
        precision, device = Settings.precision, Settings.device
    elif any(are_files) and is_asked:
        ignored.append("For model files beside other models, --precision")
    settings = Settings(
        precision, threads, device, cache_tokens, max_batch_size or 1, max_queue, step_tokens
    )
    options = Options(
        settings,
        auto_complete=not (disable_auto_complete_config or is_on(strict_model_config)),
        default_batch_size=triton_flags.read_default_batch_size(backend_config or [], ignored),
        cache_bytes=triton_flags.read_cache_bytes(cache_config or []),
        config_name=model_config_name,
    )
    for name in dict.fromkeys(ignored):
        logging.getLogger("inferry").warning("%s is accepted, and has no effect.", name)
    repositories = Repositories(
        [root.expanduser() for root in model_repository or ()],
        options,
        model_control_mode.value,
        load_model or (),
        repository_poll_secs,
        is_on(exit_on_error),
    )
    plans = [plan(argument, settings, open_file, max_batch_size) for argument in models or ()]
    fleet = Fleet(plans, repositories)

    # Those who serve no tensors have no use for Triton's other two ports, unless they say so.
    is_tritons = bool(model_repository) or any(each.takes_tensors for each in plans)
    wishes = {
        name: Wish(address or host, port)
        for name, allowed, address, port in (
            ("http", allow_http, http_address, http_port),
            ("grpc", allow_grpc, grpc_address, grpc_port),
            ("metrics", allow_metrics, metrics_address or http_address, metrics_port),
        )
        if (is_on(allowed) if allowed else is_tritons or port is not None)
    }
    if not (wishes.keys() & {"http", "grpc"} or spooling):
        raise typer.BadParameter("With neither HTTP nor gRPC, no one could reach the models.")
    ports = open_ports(wishes, Tls(tls_cert, tls_key) if tls_cert else None)
    access = Access(api_key, admin_key, allow_origin or (), ports.is_local)
    access.warn_if_open()
    urls = ports.urls() | ({"Spool": str(spooling.requests)} if spooling else {})
    rules = Rules(http_max_input_size, is_on(allow_client_shm), is_on(strict_readiness))
    seconds = drain_seconds if exit_timeout_secs is None else exit_timeout_secs
    on_ready = partial(announce, fleet.models, urls, has_key=bool(api_key))
    process = Process(fleet, ports, rules, access, seconds, on_ready, spooling)
    names = ", ".join(model.name for model in fleet.models) or "nothing"
    address = urls.get("HTTP") or urls.get("gRPC") or urls["Spool"]
    print(f"Listening on {address}, and loading {names}", flush=True)
    process.run_until_stopped()
