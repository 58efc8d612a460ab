"""HTTP/2's frames and HTTP/1's fast path, fed with noise in place of a socket."""

import asyncio
import re
import struct
from collections import Counter
from types import SimpleNamespace

import hpack
import hyperframe.frame
import hypothesis.strategies as st
import uvicorn
from fuzz.noise import Transport, fuzzing, pieces_of, spoiled_bytes
from hypothesis import given
from uvicorn.server import ServerState

from inferry.core.manager import ModelManager
from inferry.core.memory import ledger
from inferry.protocols.kserve.grpc.calls import accept
from inferry.protocols.kserve.service import Service, ServiceOptions
from inferry.transport import http2
from inferry.transport.access import Access
from inferry.transport.asgi import ClientLeftError, Exchange, HttpReply
from inferry.transport.connections import connection_limit
from inferry.transport.fast_path import connection_class


def converse(make_connection, pieces):
    """What the server says. Nothing may be raised on the loop, and nothing may stay counted."""

    async def run():
        failures, transport, connection = [], Transport(), make_connection()
        asyncio.get_running_loop().set_exception_handler(lambda _, what: failures.append(what))
        before = connection_limit().num_open, ledger().request_bytes
        connection.connection_made(transport)
        for piece in pieces:
            if not transport.is_closed:
                assert transport.is_reading
                connection.data_received(piece)
                for _ in range(40):
                    await asyncio.sleep(0)
        was_closed = transport.is_closed
        connection.connection_lost(None)
        for _ in range(10):
            await asyncio.sleep(0)
        assert (failures, connection_limit().num_open, ledger().request_bytes) == ([], *before)
        assert len(asyncio.all_tasks()) == 1
        return transport.written, was_closed

    return asyncio.run(run())


def frame(kind, flags, number, payload):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, number) + payload


def opening(number, method):
    path = f"/inference.GRPCInferenceService/{method}"
    fields = {":method": "POST", ":scheme": "http", ":path": path}
    fields["content-type"] = "application/grpc" if method else "text/plain"
    return frame(1, 4, number, hpack.Encoder().encode(fields))


def grpc_connection():
    service = Service(ModelManager(), None, ServiceOptions())
    return http2.Http2Connection(lambda *call: accept(service, Access(), *call), set())


numbers, flags = st.sampled_from([1, 1, 3, 3, 5, 7]), st.sampled_from([0, 0, 1])
words = st.sampled_from([0, 1, 7, 16384, 2**31 - 1, 2**32 - 1])
methods = st.sampled_from(["ServerLive", "ModelInfer", "ModelStreamInfer", "None", ""])
messages = st.sampled_from([bytes(5), bytes(10), bytes(3), b"\0\0\0\0\3\n\1a", b"\1\0\0\0\1a"])
sound_frames = st.one_of(
    st.builds(opening, st.sampled_from([5, 7]), methods),
    st.builds(frame, st.just(0), flags, st.sampled_from([1, 3]), messages),
    st.builds(frame, st.just(0), flags, numbers, messages),
    st.builds(frame, st.just(8), st.just(0), st.integers(0, 1), st.just(b"\0\0\0\7")),
    st.builds(frame, st.sampled_from([3, 8]), flags, numbers, words.map(struct.Struct(">I").pack)),
    st.builds(struct.Struct(">HI").pack, st.integers(1, 7), words).map(lambda x: frame(4, 0, 0, x)),
)
any_frames = st.builds(
    frame,
    st.integers(0, 10),
    st.sampled_from([0, 1, 4, 5, 8, 0x2D]),
    st.integers(0, 5),
    st.binary(max_size=12) | st.sampled_from([bytes(8), b"\x83\x86", b"\x3f\xe1\x1f"]),
)


@fuzzing(250)
@given(
    st.sampled_from([0, 3, 65535]),
    st.lists(st.one_of(sound_frames, any_frames, sound_frames.flatmap(spoiled_bytes)), max_size=8),
    st.data(),
)
def test_any_frames_are_served_or_end_in_a_goaway(window, noise, data):
    start = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, struct.pack(">HI", 4, window))
    start += opening(1, "ModelStreamInfer") + opening(3, "ServerLive")
    pieces = noise if data.draw(st.booleans()) else data.draw(pieces_of(b"".join(noise)))
    written, was_closed = converse(grpc_connection, [start, *pieces])

    view, frames, decoder, ends = memoryview(written), [], hpack.Decoder(), Counter()
    while view:
        found, length = hyperframe.frame.Frame.parse_frame_header(view[:9])
        found.parse_body(view[9 : 9 + length])
        view = view[9 + length :]
        frames.append(found)
        if found.type in (0, 1):  # nothing follows a stream's end, and that gives its status
            assert not ends[found.stream_id]
            fields = dict(decoder.decode(found.data)) if found.type else {}
            ends[found.stream_id] += "END_STREAM" in found.flags
            has_status = "grpc-status" in fields or fields.get(":status") == "415"
            assert has_status == ("END_STREAM" in found.flags)
            assert fields.get("grpc-status") not in ("2", "13")
    assert was_closed == (frames[-1].type == 7)


class Echo:
    """Stands in for the application, and answers the same by the fast path as through ASGI."""

    metrics_port = None

    def __init__(self, has_fast_path):
        self.has_fast_path = has_fast_path

    def fast_handler(self, path, headers):
        def answer(body, on_reply):
            on_reply(self.reply(path, body))

        return answer if self.has_fast_path else None

    async def __call__(self, scope, receive, send):
        exchange = Exchange(scope, receive, send)
        try:
            await exchange.respond(*self.reply(exchange.path, await exchange.read_body(2**64)))
        except ClientLeftError:
            return

    def reply(self, path, body):
        return HttpReply(200, f"<{path.encode().hex()} {body.hex()}>".encode(), "text/plain", [])

    def connect(self):
        config = SimpleNamespace(**vars(CONFIG) | {"loaded_app": self, "asgi_version": "3.0"})
        return connection_class(self)(config, ServerState(), {})


CONFIG = uvicorn.Config(Echo(True), interface="asgi3", ws="none", log_config=None, access_log=False)
CONFIG.load()
bodies = st.sampled_from(
    [b"", b"{}", b"\r\n\r\n", b"POST /b HTTP/1.1\r\ncontent-length: 0\r\n\r\n"]
)
HARMLESS = [b"", b"Host: a\r\n", b"Connection: keep-alive\r\n", b"Expect: nothing\r\n"]
ODD = [b"Connection: close", b"Content-Length: 1", b"Transfer-Encoding: chunked", b"a:", b" a: b"]
ODD += [b"Proxy-Connection: close", b"Upgrade: a\r\nConnection: upgrade", b"Expect: 100-continue"]


def request(body, lines=b"", length=b"%d"):
    return b"POST /a HTTP/1.1\r\n%bContent-Length:%b\r\n\r\n%b" % (lines, length % len(body), body)


def chunked(body):
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body)
    return b"POST /a HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n%b0\r\na: b\r\n\r\n" % chunks


def answers(has_fast_path, pieces):
    written, was_closed = converse(Echo(has_fast_path).connect, pieces)
    return re.findall(rb"HTTP/1.1 [45]\d\d|<.*?>", written), was_closed


@fuzzing(100)
@given(st.lists(st.tuples(bodies, st.sampled_from([*HARMLESS, None])), max_size=4), st.data())
def test_good_requests_are_answered_in_order_however_they_are_cut(asked, data):
    sent = b"".join(chunked(body) if x is None else request(body, x) for body, x in asked)
    expected = [Echo(True).reply("/a", body).body for body, _ in asked]
    assert answers(True, data.draw(pieces_of(sent))) == (expected, False)


lengths = st.sampled_from([b" %d", b"\t%d", b"%d ", b"%d\t", b"+%d", b"%d,1", b"0" * 4400 + b"%d"])
odd_requests = st.builds(
    request, bodies, st.sampled_from(HARMLESS + [line + b"\r\n" for line in ODD]), lengths
)


@fuzzing(120)
@given(bodies, odd_requests | odd_requests.flatmap(spoiled_bytes))
def test_the_fast_path_reads_a_request_as_uvicorn_does(body, odd):
    """Where they differ, a proxy could be made to see other requests than the server does."""
    pieces = [request(body), odd, request(b"last")]
    (quick, quick_closed), (slow, slow_closed) = answers(True, pieces), answers(False, pieces)
    if slow_closed:  # at noise, which drops an answer that is still being made
        assert quick_closed
        assert {each for each in slow if each.startswith(b"<")} <= {*quick}
    else:
        assert (quick, quick_closed) == (slow, False)
