"""The server's side of HTTP/2 (RFC 9113), with prior knowledge, as gRPC uses it."""

import asyncio
import struct
from collections import deque
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Protocol, cast

from inferry.core import limits
from inferry.core.tensors import Buffer
from inferry.transport.connections import ConnectionUsage
from inferry.transport.header_blocks import MALFORMED, OVERSIZED, BlockReader

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_TO_HTTP_1 = b"HTTP/1.1 505 Wrong Port\r\nconnection: close\r\n\r\nThis port speaks gRPC.\n"
_HEAD = struct.Struct(">IBI")  # the length and the type share its first word
_WORD, _SETTING = struct.Struct(">I"), struct.Struct(">HI")

_DATA, _HEADERS, _PRIORITY, _RESET, _SETTINGS, _PUSH, _PING, _GO_AWAY, _WINDOW, _MORE = range(10)
_END_STREAM = _ACK = 0x1
_END_HEADERS, _PADDED, _HAS_PRIORITY = 0x4, 0x8, 0x20
_PRIORITY_BYTES = 5
_TABLE_SIZE, _MAY_PUSH, _MAX_STREAMS, _INITIAL_WINDOW, _MAX_FRAME, _MAX_HEADERS = range(1, 7)

_LARGEST = 2**31 - 1  # stream id, or window
_FIRST_WINDOW, _FIRST_FRAME = 65535, 16384
# What arrives is taken at once, and has limits of its own, so our windows are only a formality.
_OUR_WINDOW, _OUR_FRAME = 16 << 20, 1 << 20


class Code(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


class _ViolationError(Exception):
    """It ends the connection. Its argument is a `Code`."""


def _require(condition: object, code: Code = Code.PROTOCOL_ERROR) -> None:
    if not condition:
        raise _ViolationError(code)


class Receiver(Protocol):
    """What handles one request."""

    def on_data(self, data: Buffer) -> None: ...

    def on_end(self) -> None: ...

    def on_close(self) -> None:
        """Nothing more can be received or sent, whether or not all went well."""


class Http2Stream:
    """Once it has closed, what is sent is dropped."""

    receiver: Receiver
    is_receiving = is_open = True
    unsent = unacknowledged = 0  # bytes
    credit = 0  # how much larger its window is than the initial one, which a peer may change
    missing: int | None = None  # bytes of its request, if that has a content-length
    trailers: bytes | None = None

    def __init__(self, connection: "Http2Connection", number: int) -> None:
        self.connection, self.number = connection, number
        self.backlog: deque[memoryview] = deque()

    def begin(self, headers: bytes) -> None:
        if self.is_open:
            self.connection.send_headers(self, headers, 0)

    def write(self, data: Buffer) -> None:
        if self.is_open:
            self.backlog.append(memoryview(data))
            self.unsent += len(data)
            self.connection.unsent += len(data)
            self.connection.pump(self)

    def end(self, trailers: bytes) -> None:
        if self.is_open:
            self.trailers = trailers
            self.connection.pump(self)


Accept = Callable[[Http2Stream, Mapping[bytes, bytes]], Receiver]


class Http2Connection(asyncio.Protocol):
    """It is a member of `open_connections` while it is open."""

    def __init__(self, accept: Accept, open_connections: set["Http2Connection"]) -> None:
        self._accept, self._open_connections = accept, open_connections
        self._loop = asyncio.get_running_loop()
        self.unsent = 0  # bytes, of all its streams
        self._input, self._output = bytearray(), list[Buffer]()
        self._has_begun = self._is_going_away = self._is_paused = self._owes_table_size = False
        self._has_more_room = False
        self._due: int | None = _SETTINGS  # the kind of frame that must come next
        self._streams: dict[int, Http2Stream] = {}
        self._blocked: dict[Http2Stream, None] = {}
        self._last_number = self._unacknowledged = self._output_bytes = 0
        self._window = self._initial_window = _FIRST_WINDOW
        self._max_frame = _FIRST_FRAME
        self._blocks = BlockReader()
        self._partial_head: tuple[int, int, bytearray] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.usage = ConnectionUsage(self._transport, self._check)
        self._open_connections.add(self)
        if not self.usage.admit():
            self._transport.close()

    def connection_lost(self, _: Exception | None) -> None:
        for stream in list(self._streams.values()):
            self._close(stream)
        self.usage.close()
        self._open_connections.remove(self)

    def pause_writing(self) -> None:
        self._is_paused = True
        self._transport.pause_reading()  # or pings could pile up their answers

    def resume_writing(self) -> None:
        self._is_paused = False
        self._transport.resume_reading()
        self._pump_blocked()
        self._loop.call_soon(self._flush)  # which counts what is still unread

    def data_received(self, data: bytes) -> None:
        self._input += data
        if not (self._has_begun or self._begin()):
            return
        buffer, start, initial_window = self._input, 0, self._initial_window
        self._has_more_room = False
        try:
            while len(buffer) - start >= _HEAD.size:
                word, flags, number = _HEAD.unpack_from(buffer, start)
                _require(word >> 8 <= _OUR_FRAME, Code.FRAME_SIZE_ERROR)
                if (end := start + _HEAD.size + (word >> 8)) > len(buffer):
                    break
                payload, start = buffer[start + _HEAD.size : end], end
                self._on_frame(word & 0xFF, flags, number & _LARGEST, payload)
            # These are done once for all the frames, since there may be many of each.
            if self._initial_window > initial_window:
                credit = max((each.credit for each in self._streams.values()), default=0)
                _require(self._initial_window + credit <= _LARGEST, Code.FLOW_CONTROL_ERROR)
            if self._has_more_room:
                self._pump_blocked()
        except _ViolationError as violation:
            self._hang_up(*violation.args)
        del buffer[:start]

    def go_away(self, code: Code = Code.NO_ERROR) -> None:
        """Takes no new streams, and closes once the others have ended."""
        self._is_going_away = True
        if not self._has_begun:
            self._transport.close()
        self._send(_GO_AWAY, 0, 0, _WORD.pack(self._last_number) + _WORD.pack(code))

    def abort(self) -> None:
        self._transport.abort()

    def reset(self, stream: Http2Stream, code: Code) -> None:
        if stream.is_open:
            self._send(_RESET, 0, stream.number, _WORD.pack(code))
            self._close(stream)

    def send_headers(self, stream: Http2Stream, block: bytes, flags: int) -> None:
        if self._owes_table_size:  # a peer that has limited our table must hear that it is empty
            block, self._owes_table_size = b"\x20" + block, False
        self._send(_HEADERS, flags | _END_HEADERS, stream.number, block)

    def pump(self, stream: Http2Stream) -> None:
        """Sends as much as the peer has room for."""
        while stream.backlog:
            room = min(self._initial_window + stream.credit, self._window, self._max_frame)
            if self._output_bytes > _OUR_WINDOW:  # it goes on after the next flush
                room = 0
            if room <= 0 or self._is_paused:
                self._blocked[stream] = None
                self.usage.note_unread(self.unsent)
                return
            data = stream.backlog.popleft()
            if len(data) > room:
                stream.backlog.appendleft(data[room:])
                data = data[:room]
            self._send(_DATA, 0, stream.number, data)
            stream.credit -= len(data)
            stream.unsent -= len(data)
            self.unsent -= len(data)
            self.usage.waited = 0
            self._window -= len(data)
            self._output_bytes += len(data)
        if stream.trailers is not None and stream.is_open:
            self.send_headers(stream, stream.trailers, _END_STREAM)
            if stream.is_receiving:
                self.reset(stream, Code.NO_ERROR)
            else:
                self._close(stream)

    def _check(self) -> None:
        """It may be idle for days, but not in the middle of something."""
        is_halfway = self._input or self._partial_head or self.usage.arriving or self.unsent
        if self._has_begun and not is_halfway:
            self.usage.waited = 0
        elif self.usage.waited > limits.CLIENT_SECONDS:
            self._hang_up(Code.ENHANCE_YOUR_CALM)

    def _hang_up(self, code: Code) -> None:
        self.go_away(code)
        self._flush()
        self._transport.close()

    def _begin(self) -> bool:
        if not _PREFACE.startswith(self._input[: len(_PREFACE)]):
            self._transport.write(_TO_HTTP_1)
            self._transport.close()
        elif len(self._input) >= len(_PREFACE):
            del self._input[: len(_PREFACE)]
            settings = {
                _MAX_STREAMS: limits.GRPC_STREAMS,
                _INITIAL_WINDOW: _OUR_WINDOW,
                _MAX_FRAME: _OUR_FRAME,
                _MAX_HEADERS: limits.HEAD_BYTES,
            }
            self._send(_SETTINGS, 0, 0, b"".join(_SETTING.pack(*each) for each in settings.items()))
            self._send(_WINDOW, 0, 0, _WORD.pack(_OUR_WINDOW - _FIRST_WINDOW))
            self._has_begun = True
        return self._has_begun

    def _on_frame(self, kind: int, flags: int, number: int, payload: bytearray) -> None:
        if self._due is not None or kind == _MORE:
            _require(kind == self._due)
            self._due = None
        if kind == _DATA:
            _require(number % 2 and number <= self._last_number)
            self._on_data(flags, number, payload)
        elif kind in (_HEADERS, _MORE):
            _require(number % 2)
            self._on_header_part(flags, number, payload)
        elif kind in (_RESET, _WINDOW):
            _require(len(payload) == _WORD.size, Code.FRAME_SIZE_ERROR)
            _require(number <= self._last_number and (number % 2 or (kind, number) == (_WINDOW, 0)))
            if kind == _WINDOW:
                self._on_window(number, _WORD.unpack(payload)[0] & _LARGEST)
            elif number in self._streams:
                self._close(self._streams[number])
        elif kind in (_SETTINGS, _PING):
            fits = len(payload) == 8 if kind == _PING else len(payload) % _SETTING.size == 0
            _require(
                fits and not (kind == _SETTINGS and flags & _ACK and payload), Code.FRAME_SIZE_ERROR
            )
            _require(number == 0)
            if not flags & _ACK:
                self._send(kind, _ACK, 0, payload if kind == _PING else b"")
                if kind == _SETTINGS:
                    self._on_settings(dict(_SETTING.iter_unpack(payload)))
        elif kind in (_PRIORITY, _GO_AWAY):
            _require((number == 0) == (kind == _GO_AWAY))
            fits = len(payload) >= 8 if kind == _GO_AWAY else len(payload) == _PRIORITY_BYTES
            _require(fits, Code.FRAME_SIZE_ERROR)
        else:
            _require(kind != _PUSH)

    def _on_data(self, flags: int, number: int, payload: bytearray) -> None:
        self._unacknowledged += len(payload)
        if self._unacknowledged > _OUR_WINDOW // 2:
            self._send(_WINDOW, 0, 0, _WORD.pack(self._unacknowledged))
            self._unacknowledged = 0
        if (stream := self._streams.get(number)) is None:  # it crossed our reset
            return
        _require(stream.is_receiving, Code.STREAM_CLOSED)
        self.usage.waited = 0
        stream.unacknowledged += len(payload)
        if stream.unacknowledged > _OUR_WINDOW // 2:
            self._send(_WINDOW, 0, number, _WORD.pack(stream.unacknowledged))
            stream.unacknowledged = 0
        stream.is_receiving = not flags & _END_STREAM
        data = _unpadded(flags, payload)
        if stream.missing is not None:
            stream.missing -= len(data)
            if stream.missing < 0 or (stream.missing and not stream.is_receiving):
                self.reset(stream, Code.PROTOCOL_ERROR)
                return
        stream.receiver.on_data(data)
        if stream.is_open and not stream.is_receiving:
            stream.receiver.on_end()

    def _on_header_part(self, flags: int, number: int, payload: bytearray) -> None:
        if self._partial_head is None:
            first_flags, block = flags, _unpadded(flags, payload)
            if flags & _HAS_PRIORITY:
                _require(len(block) >= _PRIORITY_BYTES, Code.FRAME_SIZE_ERROR)
                del block[:_PRIORITY_BYTES]
        else:
            first_number, first_flags, block = self._partial_head
            _require(number == first_number)
            block += payload
        _require(len(block) <= limits.HEADER_BLOCK_BYTES, Code.ENHANCE_YOUR_CALM)
        self._partial_head = None if flags & _END_HEADERS else (number, first_flags, block)
        if self._partial_head:
            self._due = _MORE
        elif (headers := self._blocks.read(bytes(block))) is None:
            raise _ViolationError(Code.COMPRESSION_ERROR)
        else:
            self._on_headers(first_flags, number, headers)

    def _on_headers(self, flags: int, number: int, headers: Mapping[bytes, bytes]) -> None:
        if number > self._last_number:
            stream = self._open(number, headers)
        elif stream := self._streams.get(number):  # so these are trailers
            _require(stream.is_receiving, Code.STREAM_CLOSED)
            _require(flags & _END_STREAM)
            if headers is MALFORMED or b":path" in headers:
                self.reset(stream, Code.PROTOCOL_ERROR)
        else:  # trailers may cross our reset, but a request needs a new number
            _require(b":path" not in headers)
        if flags & _END_STREAM and stream and stream.is_open:
            stream.is_receiving = False
            if stream.missing:
                self.reset(stream, Code.PROTOCOL_ERROR)
            else:
                stream.receiver.on_end()

    def _open(self, number: int, headers: Mapping[bytes, bytes]) -> Http2Stream | None:
        self._last_number = number
        is_full = len(self._streams) >= limits.GRPC_STREAMS
        if b":path" not in headers and headers is not OVERSIZED:
            refusal = Code.PROTOCOL_ERROR
        elif self._is_going_away or is_full or (self.unsent and self.usage.is_over_budget):
            refusal = Code.REFUSED_STREAM
        else:
            stream = self._streams[number] = Http2Stream(self, number)
            if b"content-length" in headers:
                stream.missing = int(headers[b"content-length"])
            stream.receiver = self._accept(stream, headers)
            return stream
        self._send(_RESET, 0, number, _WORD.pack(refusal))
        return None

    def _on_window(self, number: int, more: int) -> None:
        _require(more)
        if number == 0:
            self._window += more
            _require(self._window <= _LARGEST, Code.FLOW_CONTROL_ERROR)
            self._has_more_room = True
        elif stream := self._streams.get(number):
            stream.credit += more
            _require(self._initial_window + stream.credit <= _LARGEST, Code.FLOW_CONTROL_ERROR)
            self.pump(stream)

    def _on_settings(self, settings: dict[int, int]) -> None:
        self._owes_table_size |= _TABLE_SIZE in settings
        self._max_frame = settings.get(_MAX_FRAME, self._max_frame)
        _require(_FIRST_FRAME <= self._max_frame < 1 << 24)
        _require(settings.get(_MAY_PUSH, 0) <= 1)
        self._initial_window = settings.get(_INITIAL_WINDOW, self._initial_window)
        _require(self._initial_window <= _LARGEST, Code.FLOW_CONTROL_ERROR)
        self._has_more_room = True

    def _pump_blocked(self) -> None:
        blocked, self._blocked = self._blocked, {}
        for stream in blocked:
            self.pump(stream)

    def _close(self, stream: Http2Stream) -> None:
        del self._streams[stream.number]
        self._blocked.pop(stream, None)
        stream.is_open = False
        stream.backlog.clear()
        self.unsent -= stream.unsent
        stream.receiver.on_close()
        del stream.receiver  # which holds the stream
        if self._is_going_away or stream.unsent:
            self._loop.call_soon(self._flush)

    def _send(self, kind: int, flags: int, number: int, payload: Buffer) -> None:
        """All the frames of one round of the loop leave in one write."""
        if not self._output:
            self._loop.call_soon(self._flush)
        self._output += (_HEAD.pack(len(payload) << 8 | kind, flags, number), payload)

    def _flush(self) -> None:
        output, self._output = self._output, []
        was_full, self._output_bytes = self._output_bytes > _OUR_WINDOW, 0
        if not self._transport.is_closing():
            self._transport.write(b"".join(output))
            buffered = self._transport.get_write_buffer_size() if self._is_paused else 0
            self.usage.note_unread(self.unsent + buffered)
            if self._is_going_away and not self._streams:
                self._transport.close()
            elif was_full:
                self._pump_blocked()


def _unpadded(flags: int, payload: bytearray) -> bytearray:
    if not flags & _PADDED:
        return payload
    _require(payload and payload[0] < len(payload))
    return payload[1 : len(payload) - payload[0]]
