"""The life of `inferry serve --ray`: join the cluster, deploy, watch, and withdraw."""

import logging
import re
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ApplicationStatusOverview

from inferry.core.errors import LoadError, quote
from inferry.server.ports import ListenAddress, Tls, join
from inferry.server.ray.proxy import REQUEST_SECONDS, check_running, serve_variables
from inferry.server.ray.replica import QUIET, application
from inferry.server.ray.spec import ReplicaSpec

log = logging.getLogger("inferry")

APPLICATION = "inferry"

_LOAD_ERROR = re.compile(r"^inferry\.core\.errors\.LoadError: (.*)", re.MULTILINE | re.DOTALL)


def run_until_stopped(
    spec: ReplicaSpec,
    address: str,
    listen: ListenAddress,
    tls: Tls | None,
    announce: Callable[[str], None],
) -> None:
    """SIGTERM or SIGINT drains the replicas. A second signal leaves that to the cluster."""
    options = _http_options(listen, tls)
    url = f"{'https' if tls else 'http'}://{join(options['host'], options['port'])}"
    _join_cluster(address)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), _proxies(options):
        announce(f"Listening on {url}, and starting {max(spec.replicas.least, 1)} replica(s)")
        _warn_if_crowded(spec)
        _deploy(spec, url, announce)


def _http_options(listen: ListenAddress, tls: Tls | None) -> dict[str, Any]:
    if listen.port == 0:
        raise LoadError("On Ray, --http-port can't be 0: every node listens on the same port.")
    if tls:
        tls.context("http/1.1")  # for its error, which is clearer than a proxy's
    return {
        "host": listen.host,
        "port": listen.port or 8000,
        "ssl_certfile": tls and str(tls.certificate.absolute()),
        "ssl_keyfile": tls and str((tls.key or tls.certificate).absolute()),
    }


def _join_cluster(address: str) -> None:
    advice = "Start one with `ray start --head`, and write --ray auto, or its HOST:PORT."
    if address in ("", "local"):  # for which Ray would start one, with ports that no flag named
        raise LoadError(f"--ray needs a cluster that is running. {advice}")
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise LoadError(f"Can't join a Ray cluster at {quote(address)}: {cause} {advice}") from None
    logging.getLogger("ray.serve").setLevel(logging.ERROR)


@contextmanager
def _proxies(options: dict[str, Any]) -> Iterator[None]:
    """Serve has one set of proxies for all its applications. It is left as it was found."""
    if running := _get_global_client(raise_if_no_controller_running=False):
        actual = {name: getattr(running.http_config, name) for name in options}
        if actual != options:  # which Serve would pass over, with no TLS or on every address
            raise LoadError(
                f"Serve already runs on this cluster, at {join(actual['host'], actual['port'])} "
                f"with {actual['ssl_certfile'] or 'no TLS'}. Give the same --host, --http-port "
                "and --tls-cert, or end it with `serve shutdown`."
            )
        check_running(running._controller)
        yield
        return
    has_tls = bool(options["ssl_certfile"])
    variables = serve_variables(options["host"], options["port"], has_tls=has_tls)
    try:
        try:
            serve.start(
                http_options={**options, "request_timeout_s": REQUEST_SECONDS},
                logging_config=QUIET,
                controller_options={"runtime_env": {"env_vars": variables}},
            )
        except TimeoutError as error:
            raise LoadError(
                f"Serve's proxies didn't start in time: {error} The cluster may be too busy. Try "
                "again, or read the proxies' logs."
            ) from None
        except RayError as error:
            raise LoadError(
                f"Serve can't listen on {join(options['host'], options['port'])}: "
                f"{_cause_in(str(error))} Choose another --host or --http-port."
            ) from None
        yield
    finally:
        if not serve.status().applications:
            serve.shutdown()  # type: ignore[no-untyped-call]


def _warn_if_crowded(spec: ReplicaSpec) -> None:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    needs = {"CPU": spec.cpus, "GPU": spec.gpus}
    room = sum(min(node.get(kind, 0) // n for kind, n in needs.items() if n) for node in nodes)
    if room < max(spec.replicas.least, 1):
        log.warning(
            "The cluster has room for %d replica(s) of %d CPU(s) and %d GPU(s). The rest wait for "
            "more nodes.",
            *(room, spec.cpus, spec.gpus),
        )


def _deploy(spec: ReplicaSpec, url: str, announce: Callable[[str], None]) -> None:
    if _status():
        log.warning("Replacing the application %r, which was on the cluster.", APPLICATION)
    deployed_at = None
    try:
        try:
            handle = serve.run(application(spec, max_constructor_retry_count=1), name=APPLICATION)
        except (RuntimeError, RayError, RayServeException) as error:
            raise LoadError(_cause_of(error)) from None
        deployed_at = _deployed_at()
        announce(handle.banner.remote(url).result())
        while _deployed_at() == deployed_at:
            time.sleep(1)
        raise LoadError(f"The application {APPLICATION!r} was deleted or replaced on the cluster.")
    finally:
        if _status() and deployed_at in (None, _deployed_at()):
            serve.delete(APPLICATION, _blocking=False)  # or it would give up after a minute
            while _status():
                time.sleep(0.1)


def _cause_of(error: Exception) -> str:
    """Serve's error may name only the deployment, whose status has the replica's traceback."""
    deployments = status.deployments.values() if (status := _status()) else ()
    for text in (*(each.message for each in deployments), str(error)):
        if found := _LOAD_ERROR.search(text):
            return found[1].strip()
    return str(error)


def _status() -> ApplicationStatusOverview | None:
    return serve.status().applications.get(APPLICATION)


def _deployed_at() -> float | None:
    return status.last_deployed_time_s if (status := _status()) else None


def _cause_in(text: str) -> str:
    """A traceback ends with its cause. HAProxy's output has it earlier."""
    found = re.search(r"cannot bind socket \((.*?)\)", text)
    return f"{found[1]}." if found else text.strip().rpartition("\n")[2]
