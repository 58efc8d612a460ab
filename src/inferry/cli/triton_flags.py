"""`tritonserver`'s flags: their spelling, a repository's, and those that mean nothing here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import click

from inferry.cli.flags import Decorator, HeadedCommand, flag
from inferry.cli.locations import LOCATION
from inferry.repository.stores.address import Address

# Each takes a value. They tune what Inferry doesn't have.
_IGNORED = re.compile(
    r"""--(
        id | backend-directory | repoagent-directory | cache-directory | buffer-manager-thread-count
        | allow-(gpu|cpu)-metrics | metrics-interval-ms | http-thread-count
        | model-load-(thread-count|retry-count|gpu-limit) | min-supported-compute-capability
        | (pinned|cuda)-memory-pool-byte-size | cuda-virtual-address-size | host-policy
        | rate-limit(-resource)? | trace-(?!config$|content$)[a-z-]+ | reuse-(http|grpc)-port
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

triton_flag = partial(flag, heading="Model repositories and Triton's protocols")


class TritonCommand(HeadedCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        kept, ignored, words = [], ctx.meta.setdefault(IGNORED, []), iter(args)
        for word in words:
            name, equals, value = word.partition("=")
            if _IGNORED.fullmatch(name) or _REFUSED.fullmatch(name):
                value = value if equals else next(words, "")
                if _IGNORED.fullmatch(name):
                    ignored.append(name)
                elif value.lower() not in _FALSE:
                    ctx.fail(
                        f"{name} isn't supported, and can't be passed over. See --api-key and "
                        "--tls-cert."
                    )
            else:
                kept.append(
                    word.replace("--model-store", "--model-repository", name == "--model-store")
                )
        return super().parse_args(ctx, kept)


def switch(name: str, meaning: str, default: str | None = None) -> Decorator:
    """A flag that takes true or false. `click.BOOL` would take an empty value as false."""
    return triton_flag(name, meaning, default=default, metavar="BOOL", callback=_read_switch)


def is_on(value: str) -> bool:
    return value.lower() in _TRUE


def _read_switch(
    _context: click.Context, _option: click.Parameter, value: str | None
) -> bool | None:
    return None if value is None else read_switch(value)


def read_switch(value: str, where: str | None = None) -> bool:
    if value.lower() not in (*_TRUE, *_FALSE):
        raise click.BadParameter("Write true or false.", param_hint=where)
    return is_on(value)


@dataclass(frozen=True)
class RepositoryFlags:
    model_repository: Annotated[
        tuple[Path | Address, ...],
        triton_flag(
            "--model-repository", "A folder or s3://... Repeatable.", type=LOCATION, multiple=True
        ),
    ]
    model_control_mode: Annotated[
        str,
        triton_flag(
            "--model-control-mode",
            "Load once, on a change, or on request.",
            type=click.Choice(["none", "poll", "explicit"]),
            default="none",
        ),
    ]
    load_model: Annotated[
        tuple[str, ...],
        triton_flag("--load-model", "What explicit mode starts with, or *.", multiple=True),
    ]
    repository_poll_secs: Annotated[
        float,
        triton_flag(
            "--repository-poll-secs",
            "The time between polls.",
            type=click.FloatRange(0.01),
            default=15,
        ),
    ]
    model_config_name: Annotated[
        str, triton_flag("--model-config-name", "Prefer configs/NAME.pbtxt.", default="")
    ]
    allow_pickle: Annotated[
        tuple[str, ...],
        triton_flag(
            "--allow-pickle",
            "Let this model of a repository be a pickle, which runs code. Repeatable.",
            metavar="NAME",
            multiple=True,
        ),
    ]
    disable_auto_complete_config: Annotated[
        bool,
        triton_flag("--disable-auto-complete-config", "Take configs as they stand.", is_flag=True),
    ]
    strict_model_config: Annotated[bool, switch("--strict-model-config", "The same.", "false")]
    backend_config: Annotated[
        tuple[str, ...], triton_flag("--backend-config", "default-max-batch-size=N.", multiple=True)
    ]
    cache_config: Annotated[
        tuple[str, ...],
        triton_flag("--cache-config", "local,size=BYTES, for responses.", multiple=True),
    ]
    exit_on_error: Annotated[bool, switch("--exit-on-error", "If a model fails at first.", "true")]
    strict_readiness: Annotated[bool, switch("--strict-readiness", "Need every model.", "true")]


def read_cache_bytes(settings: Sequence[str]) -> int:
    size = 0
    for setting in settings:
        if not (found := re.fullmatch(r"local,size=(\d{1,18})", setting)):
            raise click.BadParameter("Write local,size=BYTES.", param_hint="--cache-config")
        size = int(found[1])
    return size


def read_default_batch_size(settings: Sequence[str], ignored: list[str]) -> int:
    size = 4
    for setting in settings:
        if found := re.fullmatch(r"(?:\w+,)?default-max-batch-size=(\d{1,9})", setting):
            size = int(found[1])
        else:
            ignored.append(f"--backend-config={setting.partition('=')[0]}")
    return size
