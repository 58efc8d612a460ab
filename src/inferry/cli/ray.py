"""`inferry serve --ray`, and `build`, which takes the same flags from a config file of Serve's."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import click

from inferry.cli.flags import taking
from inferry.cli.serve_config import read_server_config
from inferry.cli.serve_flags import ServeFlags, SpoolFlags
from inferry.cli.triton_flags import TritonCommand, is_on
from inferry.core.errors import LoadError, missing_extra, quote
from inferry.server.ports import ListenAddress
from inferry.server.ray.spec import ReplicaSpec, read_replicas

if TYPE_CHECKING:
    from ray.serve import Application

_KEYS = {"api_key": "INFERRY_API_KEY", "admin_key": "INFERRY_ADMIN_KEY"}
_NOT_ON_RAY = {
    **dict.fromkeys(
        ["grpc_port", "grpc_address", "allow_grpc"], "Serve's proxy carries only the HTTP routes."
    ),
    **dict.fromkeys(
        ["metrics_port", "metrics_address", "allow_metrics"],
        "/metrics is on the HTTP port, and tells of every replica.",
    ),
    **dict.fromkeys(
        [each.name for each in fields(SpoolFlags)], "a spool is a folder that one machine watches."
    ),
    "allow_client_shm": "a request may reach a replica on another machine.",
    "log_file": "Ray keeps each replica's log on its node.",
}
_NOT_IN_A_CONFIG = {
    **dict.fromkeys(
        ["host", "http_address", "http_port", "tls_cert", "tls_key"],
        "the config's http_options say where and how Serve listens.",
    ),
    **{
        name: f"Ray logs its args, and shows them on its dashboard. Set {variable} on the nodes."
        for name, variable in _KEYS.items()
    },
    "ray": "it runs on the cluster that it is deployed to.",
}


def serve_on_ray(flags: ServeFlags) -> None:
    _refuse(flags, _NOT_ON_RAY, "with --ray")
    if not find_spec("ray"):
        raise missing_extra("--ray", "ray")
    listen = ListenAddress(flags.http_address or flags.host, flags.http_port)
    access, tls = flags.access(is_local=listen.is_local), flags.tls()
    _move_keys_off_the_command_line(flags)
    flags.log_starter()()
    spec = replace(_read_spec(flags), access=access).from_here()
    access.warn_if_open()
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    from inferry.server.ray.driver import run_until_stopped

    run_until_stopped(spec, flags.ray or "", listen, tls, flags.announce)


def build(args: Mapping[str, Any]) -> "Application":
    """`args` has `models`, and the flags of `inferry serve` by name, as in `precision: int8`."""
    try:
        spec = _read_config(args)
    except click.UsageError as error:
        raise LoadError(error.format_message()) from None
    if not spec.access.key:
        logging.getLogger("inferry").warning(
            "Anyone who can reach Serve's port can call these models. Set INFERRY_API_KEY."
        )
    from inferry.server.ray.proxy import HAPROXY, warn_of_python_proxy
    from inferry.server.ray.replica import application

    if HAPROXY not in os.environ:  # Serve starts before it reads a config, so it is too late
        warn_of_python_proxy(f"For HAProxy, set {HAPROXY}=1 on every node.")
    return application(spec)


@click.command(cls=TritonCommand, add_help_option=False)
@taking(ServeFlags)
def _parser(flags: ServeFlags) -> ServeFlags:
    return flags


def _read_config(args: Mapping[str, Any]) -> ReplicaSpec:
    flags: ServeFlags = _parser.main(list(_words(args)), standalone_mode=False)
    _refuse(flags, _NOT_ON_RAY, "on Ray")
    # The nodes' own variables hold the keys, and an image's host is meant for the plain command.
    ours = {name for name in (*_KEYS, "host", "ray") if flags.source_of(name) == "ENVIRONMENT"}
    _refuse(flags, {k: v for k, v in _NOT_IN_A_CONFIG.items() if k not in ours}, "in a config")
    return _read_spec(flags)


def _read_spec(flags: ServeFlags) -> ReplicaSpec:
    if not flags.allow_http:
        raise LoadError("--allow-http=false can't be used on Ray, which serves only HTTP.")
    if re.fullmatch(r"cuda:\d+", flags.device):
        raise LoadError("Ray chooses each replica's GPU. Write --device cuda.")
    if flags.threads is not None and flags.threads < 1:
        raise LoadError(f"--threads must be 1 or more, not {flags.threads}.")
    return ReplicaSpec(
        read_server_config(flags, is_replica=True),
        flags.access(is_local=True),  # which asks the most of a page's origin
        flags.log_starter(),
        read_replicas("1" if flags.replicas is None else flags.replicas),
        cpus=flags.threads or 1,
        gpus=int(flags.device == "cuda"),
        drain_seconds=flags.seconds_to_drain,
    )


def _refuse(flags: ServeFlags, reasons: Mapping[str, str], where: str) -> None:
    for name, reason in reasons.items():
        is_off = name.startswith("allow_") and not getattr(flags, name)
        if flags.source_of(name) != "DEFAULT" and not is_off:
            raise LoadError(f"--{name.replace('_', '-')} can't be used {where}: {reason}")


def _words(args: Mapping[str, Any]) -> Iterator[str]:
    """The command line that says the same."""
    bare = {each.name for each in _parser.params if isinstance(each, click.Option) and each.is_flag}
    models = []
    for name, given in args.items():
        for value in given if isinstance(given, list) else [given]:
            if not isinstance(value, str | int | float):
                raise LoadError(f"{name} must be text, a number or a list, not {quote(value)}.")
            flag = "--" + name.replace("_", "-")
            if name == "models":
                models.append(str(value))
            elif name.replace("-", "_") not in bare:
                yield f"{flag}={str(value).lower() if isinstance(value, bool) else value}"
            elif is_on(str(value)):
                yield flag
            elif str(value).lower() != "false":
                raise LoadError(f"{name} must be true or false, not {quote(value)}.")
    yield from ("--", *models)


def _move_keys_off_the_command_line(flags: ServeFlags) -> None:
    """Ray would show it on its dashboard. So the command starts again, with variables instead."""
    given = [name for name in _KEYS if flags.source_of(name) == "COMMANDLINE"]
    if not given:
        return
    kept, words = [], iter(sys.orig_argv[1:])
    for word in words:
        if word in ("--api-key", "--admin-key"):
            next(words, None)
        elif not word.startswith(("--api-key=", "--admin-key=")):
            kept.append(word)
    variables = {_KEYS[name]: getattr(flags, name) for name in given}
    os.execve(sys.executable, [sys.executable, *kept], os.environ | variables)
