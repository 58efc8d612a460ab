"""gzip and deflate, as HTTP and gRPC name them."""

import gzip
import re
import zlib

from inferry.core.errors import InvalidRequestError, TooLargeError, UnsupportedError, quote

_ACCEPTED = re.compile(rb"\b(gzip|deflate)\b(?!\s*;\s*q=0(?![.0]*[1-9]))")


def accepted_encoding(accept_encoding: bytes) -> bytes | None:
    found = _ACCEPTED.search(accept_encoding.lower())
    return found[1] if found else None


def compress(body: bytes, encoding: bytes) -> bytes:
    return gzip.compress(body, 1) if encoding == b"gzip" else zlib.compress(body, 1)


def inflate(body: bytes, encoding: bytes, limit: int) -> bytes:
    if encoding not in (b"gzip", b"deflate"):
        raise UnsupportedError(f"The encoding is {quote(encoding)[1:]}. Use gzip or deflate.")
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # which reads either header
    try:
        inflated = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidRequestError(f"The body isn't {encoding.decode()} data: {error}.") from None
    if len(inflated) > limit:
        raise TooLargeError(f"The body inflates to more than the limit of {limit} bytes.")
    if not stream.eof or stream.unused_data:
        raise InvalidRequestError(f"The body isn't one whole {encoding.decode()} stream.")
    return inflated
