"""An HTTP client that costs less than the servers it measures, as the usual ones don't."""

import asyncio
from contextlib import suppress
from time import perf_counter
from typing import Any, NamedTuple
from urllib.parse import quote as escape
from urllib.parse import urlsplit

import httptools
import msgspec

from inferry.core import limits
from inferry.core.errors import InferryError, InvalidRequestError, quote


class RefusedError(InferryError):
    """The server didn't answer, or answered with an error."""


class Address(NamedTuple):
    host: str
    port: int
    is_secure: bool
    prefix: str
    headers: bytes

    @classmethod
    def parse(cls, url: str, api_key: str | None) -> "Address":
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port or (443 if parts.scheme == "https" else 80)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
                raise ValueError("write it as http://HOST:PORT")
            headers = b"host: %b\r\n" % parts.netloc.encode("idna")
        except ValueError as error:
            raise InvalidRequestError(f"{quote(url)} is no server's address: {error}.") from None
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise InvalidRequestError("The API key holds characters that no header can.")
            headers += b"authorization: Bearer %b\r\n" % api_key.encode()
        prefix = parts.path.rstrip("/").removesuffix("/v1").removesuffix("/v2")
        return cls(parts.hostname, port, parts.scheme == "https", prefix, headers)

    def request(self, path: str, body: bytes | None = None, json_bytes: int | None = None) -> bytes:
        """With `json_bytes`, the rest of the body is raw tensors."""
        target = escape(self.prefix, safe="/%") + escape(path)
        head = b"%b HTTP/1.1\r\n%b" % (target.encode(), self.headers)
        if body is None:
            return b"GET %b\r\n" % head
        kind = b"application/json"
        if json_bytes is not None:
            kind = b"application/octet-stream\r\ninference-header-content-length: %d" % json_bytes
        head += b"content-type: %b\r\ncontent-length: %d\r\n" % (kind, len(body))
        return b"POST %b\r\n%b" % (head, body)


class ResponseReader:
    """httptools calls the `on_` methods."""

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.pieces: list[tuple[float, bytes]] = []  # of the body, each with when it came
        self.is_complete = self.keeps_alive = self.is_framed = False

    def on_header(self, name: bytes, _: bytes) -> None:
        self.is_framed |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_body(self, piece: bytes) -> None:
        self.pieces.append((perf_counter(), piece))

    def on_message_complete(self) -> None:
        self.is_complete, self.keeps_alive = True, self.parser.should_keep_alive()

    @property
    def body(self) -> bytes:
        return b"".join(piece for _, piece in self.pieces)


class ClientConnection:
    """Opens when it is needed, and again if the server has closed it."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.address, self._timeout = address, timeout
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def send(self, request: bytes) -> ResponseReader:
        loop, response = asyncio.get_running_loop(), ResponseReader()
        try:
            reader, writer = self._streams or await self._open()
            late = TimeoutError(f"timed out after {self._timeout:g} s")
            alarm = loop.call_later(self._timeout, reader.set_exception, late)
            try:
                writer.write(request)
                await _read(reader, response)
            finally:
                alarm.cancel()
        except (OSError, asyncio.TimeoutError, httptools.HttpParserError) as error:
            place = f"{self.address.host}:{self.address.port}"
            raise RefusedError(f"No answer from {place}: {str(error) or 'timed out'}.") from None
        finally:
            if not response.keeps_alive:
                self.close()
        if (status := response.parser.get_status_code()) != 200:
            refusal = RefusedError(f"{status}: {_cause(response.body)}")
            refusal.status = status
            raise refusal
        return response

    async def json(self, path: str, body: bytes | None = None) -> Any:
        """`None` if the server has no such thing to say."""
        try:
            return msgspec.json.decode((await self.send(self.address.request(path, body))).body)
        except RefusedError as error:
            if error.status not in (400, 404, 405, 501):
                raise
        except (ValueError, RecursionError):
            pass
        return None

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None

    async def _open(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        host, port, is_secure, *_ = self.address
        opening = asyncio.open_connection(host, port, ssl=is_secure or None, limit=1 << 20)
        self._streams = await asyncio.wait_for(opening, self._timeout)
        return self._streams


async def _read(reader: asyncio.StreamReader, response: ResponseReader) -> None:
    size = 0
    while not response.is_complete:
        if not (data := await reader.read(1 << 20)):
            if response.pieces and not response.is_framed:  # such a body ends with its connection
                return
            raise ConnectionError("it closed the connection")
        if (size := size + len(data)) > limits.UNREAD_BYTES:
            raise ConnectionError(f"its response is over {limits.UNREAD_BYTES} bytes")
        response.parser.feed_data(data)


def _cause(body: bytes) -> str:
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        error = msgspec.json.decode(body)["error"]
        return str(error if isinstance(error, str) else error["message"])[:500]
    return quote(body.decode(errors="replace"))
