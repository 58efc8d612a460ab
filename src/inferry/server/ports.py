"""The addresses that a server listens on."""

import ipaddress
import logging
import socket
import ssl
from pathlib import Path
from typing import NamedTuple

from inferry.core.errors import LoadError

log = logging.getLogger("inferry")

_USUAL = {"http": 8000, "grpc": 8001, "metrics": 8002}


class ListenAddress(NamedTuple):
    host: str
    port: int | None  # None takes the usual one

    @property
    def is_local(self) -> bool:
        try:
            return self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False


class Tls(NamedTuple):
    certificate: Path
    key: Path | None  # if the certificate's file doesn't hold it

    def context(self, protocol: str) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.set_alpn_protocols([protocol])
        try:
            context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise LoadError(
                "--tls-cert and --tls-key must be a certificate and its key, in PEM, with no "
                f"password. {self.certificate} and {self.key or 'no key'} aren't: {error}."
            ) from None
        return context


class Ports(NamedTuple):
    http: socket.socket | None
    metrics: socket.socket | None
    grpc: socket.socket | None
    tls: Tls | None

    @property
    def is_local(self) -> bool:
        hosts = (each.getsockname()[0] for each in self[:3] if each)
        return all(ipaddress.ip_address(host).is_loopback for host in hosts)

    def urls(self) -> dict[str, str]:
        scheme = "https://" if self.tls else "http://"
        return {
            name: scheme * (name != "gRPC") + join(*listener.getsockname()[:2])
            for name, listener in zip(("HTTP", "Metrics", "gRPC"), self[:3], strict=True)
            if listener
        }


def open_ports(addresses: dict[str, ListenAddress], tls: Tls | None) -> Ports:
    """Beside an HTTP port that isn't the usual one, a usual port that is taken gives way."""
    http_port = addresses["http"].port if "http" in addresses else None
    sockets = {}
    for name, (host, port) in addresses.items():
        if port is None and http_port == 0:
            port = 0
        try:
            sockets[name] = _listen(name, host, _USUAL[name] if port is None else port)
        except LoadError:
            if port is not None or http_port in (None, _USUAL["http"]):
                raise
            sockets[name] = _listen(name, host, 0)
            taken = sockets[name].getsockname()[1]
            log.warning("Port %d is in use, so --%s-port is %d.", _USUAL[name], name, taken)
    return Ports(sockets.get("http"), sockets.get("metrics"), sockets.get("grpc"), tls)


def _listen(name: str, host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise LoadError(
            f"Can't listen on {host}:{port}: {error}. Choose another --host or --{name}-port."
        ) from error


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
