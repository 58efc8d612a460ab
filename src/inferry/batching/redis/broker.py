"""Where a function's queue lies in Redis."""

import urllib.parse
from typing import Any

from inferry.core.errors import LoadError, missing_extra

try:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry
except ImportError:
    raise missing_extra("A broker", "redis") from None

FORMAT = 1  # of the keys and the messages
GROUP = "workers"
FIELD = b"item"
BLOCK_SECONDS = 1
_SILENCE_SECONDS = 5  # after which Redis counts as gone

RedisError = redis.RedisError
ResponseError = redis.ResponseError


class Broker:
    """The queue has the function's name, unless the URL ends in `#another`."""

    def __init__(self, url: str, name: str) -> None:
        parts = urllib.parse.urlsplit(url)
        self._url = url.partition("#")[0]
        self.address = parts.netloc.rpartition("@")[2] or parts.path  # without its password
        self._prefix = f"inferry:{FORMAT}:{{{urllib.parse.unquote(parts.fragment) or name}}}"
        self.items = f"{self._prefix}:items"

    def answers(self, caller: str) -> str:
        return f"{self._prefix}:answers:{caller}"

    def connect(self) -> Any:
        """A client for one thread. It never sends a command twice."""
        try:
            return redis.Redis.from_url(
                self._url,
                protocol=2,
                socket_timeout=_SILENCE_SECONDS,
                socket_connect_timeout=_SILENCE_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
        except ValueError as error:
            raise LoadError(f"The broker's URL is wrong: {error}") from None

    def require_reachable(self) -> None:
        try:
            with self.connect() as client:
                client.ping()
        except RedisError as error:
            raise LoadError(self.trouble(error)) from None

    def reconnect_if_demoted(self, client: Any, error: Exception) -> None:
        """After a failover the old primary keeps its connections, and its name leads elsewhere."""
        if isinstance(error, redis.ReadOnlyError) or "READONLY" in str(error):  # as in a script
            client.connection_pool.disconnect()

    def trouble(self, error: Exception) -> str:
        return f"Redis at {self.address} failed: {error}"
