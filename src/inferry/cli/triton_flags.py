"""`tritonserver`'s flags: how they are spelled, and those that mean nothing here."""

import re
from typing import Any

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
