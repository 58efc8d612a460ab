"""Who may call. HTTP and gRPC both ask here, before they read a request's body."""

import base64
import binascii
import hmac
import ipaddress
import logging
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from inferry.core.errors import ForbiddenError, LoadError, UnauthorizedError, quote

Fields = Mapping[bytes, bytes]

log = logging.getLogger("inferry")


class Need(Enum):
    NOTHING = auto()  # a health check
    KEY = auto()
    ADMIN_KEY = auto()  # to load and unload


@dataclass(frozen=True)
class Access:
    key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    origins: Sequence[str] = ()
    is_local: bool = True  # it listens on loopback alone

    def __post_init__(self) -> None:
        for flag, key in (("--api-key", self.key), ("--admin-key", self.admin_key)):
            if key is not None and not re.fullmatch("[!-~]+", key):
                raise LoadError(f"{flag} must be printable ASCII, with no space, and not empty.")
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9.:\[\]_-]+", origin):
                raise LoadError(
                    f"{quote(origin)} is no origin. Write one as https://example.com:8443, in "
                    "lower case and with no path."
                )

    def warn_if_open(self) -> None:
        if not (self.is_local or self.key):
            log.warning("Anyone who can reach this machine can call its models. Set --api-key.")

    def check_key(self, need: Need, headers: Fields) -> None:
        required = self.admin_key or self.key if need is Need.ADMIN_KEY else self.key
        if need is Need.NOTHING or required is None:
            return
        offered = _offered_key(headers)
        if _matches(offered, required) or _matches(offered, self.admin_key):
            return
        if _matches(offered, self.key):
            raise ForbiddenError("Loading and unloading need the server's --admin-key.")
        fault = "The key is wrong." if offered else "This server needs a key."
        raise UnauthorizedError(f"{fault} Send it in the header Authorization: Bearer KEY.")

    def check_origin(self, headers: Fields) -> bytes | None:
        """Returns the origin of a page that is another's, and is allowed."""
        if (origin := headers.get(b"origin")) is None:
            return None
        text = origin.decode("latin-1")
        if text in self.origins or "*" in self.origins:
            return origin
        # Anyone can point a name of their own at loopback, and so seem to be the server's page.
        is_own = origin.partition(b"://")[2] == headers.get(b"host")
        if is_own and (self.key or not self.is_local or _is_address(text)):
            return None
        raise ForbiddenError(
            f"A web page of {quote(text)} may not call this server. To let it, add --allow-origin."
        )


def _offered_key(headers: Fields) -> bytes:
    """A browser sends it as a password, beside any name."""
    scheme, _, value = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() != b"basic":
        return value.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
    try:
        return base64.b64decode(value).partition(b":")[2]
    except binascii.Error:
        return b""


def _matches(offered: bytes, key: str | None) -> bool:
    return key is not None and hmac.compare_digest(offered, key.encode())


def _is_address(origin: str) -> bool:
    try:
        host = urllib.parse.urlsplit(origin).hostname or ""
        return host == "localhost" or bool(ipaddress.ip_address(host))
    except ValueError:
        return False
