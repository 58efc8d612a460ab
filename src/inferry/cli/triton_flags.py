"""`tritonserver`'s flags: their spelling, a repository's, and those that mean nothing here."""

import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from inferry.cli.flags import flag

# Each takes a value. They tune what Inferry doesn't have.
_IGNORED = re.compile(
    r"""--(
        id | backend-directory | repoagent-directory | cache-directory | buffer-manager-thread-count
        | allow-(gpu|cpu)-metrics | metrics-(interval-ms|config) | http-thread-count
        | model-load-(thread-count|retry-count|gpu-limit) | min-supported-compute-capability
        | (pinned|cuda)-memory-pool-byte-size | cuda-virtual-address-size | host-policy
        | rate-limit(-resource)? | trace-[a-z-]+ | reuse-(http|grpc)-port
        | (http|grpc)-header-forward-pattern | grpc-(infer|keepalive|http2|max)-[a-z-]+
        | enable-peer-access
    )""",
    re.VERBOSE,
)
# To go on without what these ask for would leave a server open, or unreachable.
_REFUSED = re.compile(
    r"""--(
        grpc-(use-ssl(-mutual)?|server-cert|server-key|root-cert|restricted-protocol)
        | http-restricted-api | allow-(sagemaker|vertex-ai) | model-namespacing
    )""",
    re.VERBOSE,
)
_TRUE, _FALSE = ("true", "on", "1"), ("false", "off", "0")

IGNORED = "inferry.ignored_flags"  # the key in the context's `meta`
PANEL = "Model repositories and Triton's protocols"


class TritonCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        kept, ignored, words = [], ctx.meta.setdefault(IGNORED, []), iter(args)
        for word in words:
            name, equals, value = word.partition("=")
            if _IGNORED.fullmatch(name) or _REFUSED.fullmatch(name):
                value = value if equals else next(words, "")
                if _IGNORED.fullmatch(name):
                    ignored.append(name)
                elif value.lower() not in _FALSE:
                    raise typer.BadParameter(
                        f"{name} isn't supported, and can't be passed over. See --api-key and "
                        "--tls-cert."
                    )
            else:
                kept.append(
                    word.replace("--model-store", "--model-repository", name == "--model-store")
                )
        return super().parse_args(ctx, kept)


def triton_flag(name: str, meaning: str, **settings: Any) -> Any:
    return flag(name, meaning, rich_help_panel=PANEL, **settings)


def switch(name: str, meaning: str) -> Any:
    """A flag that takes true or false. Annotate it as a string, and read it with `is_on`."""
    return triton_flag(name, meaning, metavar="BOOL", callback=_check_switch)


def is_on(value: str) -> bool:
    return value.lower() in _TRUE


def _check_switch(value: str | None) -> str | None:
    if value is not None and value.lower() not in (*_TRUE, *_FALSE):
        raise typer.BadParameter("Write true or false.")
    return value


class Mode(str, Enum):
    none = "none"
    poll = "poll"
    explicit = "explicit"


@dataclass(frozen=True)
class RepositoryFlags:
    model_repository: Annotated[
        list[Path] | None, triton_flag("model-repository", "A folder of models. Repeatable.")
    ] = None
    model_control_mode: Annotated[
        Mode, triton_flag("model-control-mode", "Load once, on a change, or on request.")
    ] = Mode.none
    load_model: Annotated[
        list[str] | None, triton_flag("load-model", "What explicit mode starts with, or *.")
    ] = None
    repository_poll_secs: Annotated[
        float, triton_flag("repository-poll-secs", "The time between polls.", min=0.01)
    ] = 15
    model_config_name: Annotated[
        str, triton_flag("model-config-name", "Prefer configs/NAME.pbtxt.")
    ] = ""
    disable_auto_complete_config: Annotated[
        bool, triton_flag("disable-auto-complete-config", "Take configs as they stand.")
    ] = False
    strict_model_config: Annotated[str, switch("strict-model-config", "The same.")] = "false"
    backend_config: Annotated[
        list[str] | None, triton_flag("backend-config", "default-max-batch-size=N.")
    ] = None
    cache_config: Annotated[
        list[str] | None, triton_flag("cache-config", "local,size=BYTES, for responses.")
    ] = None
    exit_on_error: Annotated[str, switch("exit-on-error", "If a model fails at first.")] = "true"
    strict_readiness: Annotated[str, switch("strict-readiness", "Need every model.")] = "true"


def read_cache_bytes(settings: list[str]) -> int:
    size = 0
    for setting in settings:
        if not (found := re.fullmatch(r"local,size=(\d{1,18})", setting)):
            raise typer.BadParameter("Write local,size=BYTES.", param_hint="--cache-config")
        size = int(found[1])
    return size


def read_default_batch_size(settings: list[str], ignored: list[str]) -> int:
    size = 4
    for setting in settings:
        if found := re.fullmatch(r"(?:\w+,)?default-max-batch-size=(\d{1,9})", setting):
            size = int(found[1])
        else:
            ignored.append(f"--backend-config={setting.partition('=')[0]}")
    return size
