"""The HTTP/2 under gRPC, against the h2 library as a client, and against noise."""

import random
import socket
import struct
from collections import defaultdict

import h2.connection
import h2.errors
import h2.events
import h2.settings
import hpack
import hyperframe.frame
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

Setting = h2.settings.SettingCodes


def head(method="ModelInfer", *more):
    path = f"/inference.GRPCInferenceService/{method}"
    fixed = [(":method", "POST"), (":scheme", "http"), (":authority", "a"), (":path", path)]
    return [*fixed, ("content-type", "application/grpc"), *more]


def framed(content):
    return struct.pack(">BI", 0, len(content)) + content


def echo_request(x):
    tensor = {"name": "UINT8", "datatype": "UINT8", "shape": [1, len(x)]}
    request = service_pb2.ModelInferRequest(
        model_name="echo", inputs=[tensor], raw_input_contents=[x]
    )
    return framed(request.SerializeToString())


class Client:
    """h2 raises if the server breaks a rule, such as by overrunning a window."""

    def __init__(self, server, settings=None):
        host, port = server.addresses["grpc"].split(":")
        self.socket = socket.create_connection((host, int(port)), timeout=30)
        self.h2 = h2.connection.H2Connection()
        self.h2.initiate_connection()
        self.h2.update_settings(settings or {})
        self.bodies, self.fields, self.ended = defaultdict(bytes), defaultdict(dict), set()
        self.events = []
        self.until(
            lambda: sum(isinstance(e, h2.events.SettingsAcknowledged) for e in self.events) == 2
        )

    def until(self, condition):
        self.socket.sendall(self.h2.data_to_send())
        while not condition():
            received = self.socket.recv(1 << 16)
            assert received, "the server hung up"
            for event in self.h2.receive_data(received):
                self.events.append(event)
                if isinstance(event, h2.events.DataReceived):
                    self.bodies[event.stream_id] += event.data
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                elif isinstance(event, h2.events.StreamEnded):
                    self.ended.add(event.stream_id)
                elif hasattr(event, "headers"):
                    self.fields[event.stream_id] |= dict(event.headers)
            self.socket.sendall(self.h2.data_to_send())


@pytest.mark.parametrize("seed", range(6))
def test_interleaved_calls_with_small_windows_padding_and_changing_headers(server, seed):
    rng = random.Random(seed)
    window, table = rng.choice([100, 5000, 1 << 20]), rng.choice([0, 4096])
    client = Client(server, {Setting.INITIAL_WINDOW_SIZE: window, Setting.HEADER_TABLE_SIZE: table})
    sent = {number: rng.randbytes(rng.choice([1, 300, 40_000])) for number in range(1, 81, 2)}
    unsent = {}
    for number, x in sent.items():
        # These fill and turn over the table. The longest needs a continuation.
        extra = ("note", rng.choice("ab") * rng.choice([1, 1, 2000, 30_000]))
        method = "ModelStreamInfer" if number % 3 == 0 else "ModelInfer"
        client.h2.max_outbound_frame_size = 16384
        client.h2.send_headers(
            number, head(method, extra), priority_weight=7 if len(extra[1]) == 1 else None
        )
        unsent[number] = echo_request(x)
    while unsent:
        number, size = rng.choice(list(unsent)), rng.choice([1, 7, 9000])
        part, unsent[number] = unsent[number][:size], unsent[number][size:]
        is_last = not unsent[number] and not unsent.pop(number)
        client.h2.send_data(number, part, is_last, pad_length=rng.choice([None, 0, 200]))
    client.h2.ping(b"12345678")
    client.until(lambda: client.ended == sent.keys())
    for number, x in sent.items():
        content = client.bodies[number][5:]
        if number % 3 == 0:
            reply = service_pb2.ModelStreamInferResponse.FromString(content).infer_response
        else:
            reply = service_pb2.ModelInferResponse.FromString(content)
        assert (reply.raw_output_contents[0], client.fields[number][b"grpc-status"]) == (x, b"0")
    assert any(isinstance(event, h2.events.PingAckReceived) for event in client.events)
    client.socket.close()


@pytest.mark.parametrize(
    ("method", "body", "status", "cause"),
    [
        ("ModelInfer", b"", b"3", b"no message"),
        ("ModelInfer", framed(b"abc")[:-1], b"3", b"inside a message"),
        ("ModelInfer", framed(b"\xff"), b"3", b"no ModelInferRequest"),
        ("ModelInfer", echo_request(b"a") * 2, b"3", b"one message"),
        ("ModelInfer", b"\x00\xff\xff\xff\xff", b"8", b"limit"),
        ("ModelInfer", b"\x01" + framed(b"a")[1:], b"12", b"gzip"),
        ("Nothing", framed(b""), b"12", b"no method"),
    ],
)
def test_bad_calls_leave_their_connection_usable(server, method, body, status, cause):
    client = Client(server)
    for number, call in ((1, (method, body)), (3, ("ServerLive", framed(b"")))):
        client.h2.send_headers(number, head(call[0]))
        client.h2.send_data(number, call[1], end_stream=True)
    client.until(lambda: client.ended == {1, 3})
    assert [client.fields[number][b"grpc-status"] for number in (1, 3)] == [status, b"0"]
    assert cause in client.fields[1][b"grpc-message"]
    client.socket.close()


def test_more_than_a_window_in_each_direction(server):
    x = np.random.default_rng(0).integers(256, size=(1, 20 << 20), dtype=np.uint8)
    with server.stream() as (send, receive):
        for _ in range(2):
            send("echo", {"UINT8": x})
        assert all(np.array_equal(receive().as_numpy("UINT8_out"), x) for _ in range(2))


def test_an_http_client_on_the_grpc_port_is_told_so(server):
    assert "speaks gRPC" in server.raw.get(f"http://{server.addresses['grpc']}/v2").text


@pytest.mark.parametrize(
    ("kind", "flags", "number", "payload", "code"),
    [
        (0, 0, 2, b"", "PROTOCOL_ERROR"),  # on a stream that only a server could open
        (0, 8, 3, b"\1", "PROTOCOL_ERROR"),  # more padding than frame
        (1, 4, 3, b"", "PROTOCOL_ERROR"),  # trailers that don't end their stream
        (1, 0x24, 5, b"\0", "FRAME_SIZE_ERROR"),
        (1, 4, 5, b"\xff\x7f", "COMPRESSION_ERROR"),
        (1, 0, 5, bytes(262145), "ENHANCE_YOUR_CALM"),
        (2, 0, 0, bytes(5), "PROTOCOL_ERROR"),
        (2, 0, 3, bytes(4), "FRAME_SIZE_ERROR"),
        (3, 0, 2, bytes(4), "PROTOCOL_ERROR"),
        (4, 1, 0, bytes(6), "FRAME_SIZE_ERROR"),
        (4, 0, 0, b"\0\2\0\0\0\2", "PROTOCOL_ERROR"),
        (6, 0, 0, bytes(7), "FRAME_SIZE_ERROR"),
        (7, 0, 3, bytes(8), "PROTOCOL_ERROR"),
        (8, 0, 3, b"\x7f\xff\xff\xff", "FLOW_CONTROL_ERROR"),
        (9, 4, 3, b"", "PROTOCOL_ERROR"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_frame_that_breaks_a_rule_ends_the_connection(server, kind, flags, number, payload, code):
    client = Client(server)
    client.h2.send_headers(3, head())
    frame = struct.pack(">IBI", len(payload) << 8 | kind, flags, number) + payload
    client.socket.sendall(client.h2.data_to_send() + frame)
    client.until(lambda: isinstance(client.events[-1], h2.events.ConnectionTerminated))
    assert client.events[-1].error_code.name == code
    client.socket.close()


def frame(kind, flags, number, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, number) + payload


def headers(number, fields, flags=0):
    return frame(1, 4 | flags, number, hpack.Encoder().encode(fields))


NO_SETTINGS = frame(4, 0, 0)


def outcome(server, sent, settings=NO_SETTINGS):
    """How the server ends the connection or stream 1. It takes frames that h2 would never send."""
    host, port = server.addresses["grpc"].split(":")
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + settings + sent)
        with connection.makefile("rb") as received:
            while True:
                found, size = hyperframe.frame.Frame.parse_frame_header(
                    memoryview(received.read(9))
                )
                found.parse_body(memoryview(received.read(size)))
                if hasattr(found, "error_code"):
                    kind = "stream" if found.stream_id else "connection"
                    return f"{kind}: {h2.errors.ErrorCodes(found.error_code).name}"
                if "END_STREAM" in found.flags:
                    return f"status {dict(hpack.Decoder().decode(found.data))['grpc-status']}"


LIVE, MESSAGE = head("ServerLive"), framed(b"")
MALFORMED = {
    **{f"no {name}": [x for x in LIVE if x[0] != name] for name in (":method", ":scheme", ":path")},
    **{f"{field[0]} twice": [field, *LIVE] for field in LIVE[:4]},
    "no pseudo-headers": LIVE[4:],
    "an empty path": [*LIVE[:3], (":path", ""), *LIVE[4:]],
    "a response's pseudo-header": [(":status", "200"), *LIVE],
    "a late pseudo-header": [*LIVE[1:], LIVE[0]],
    "capitals": [*LIVE, ("Note", "a")],
    "a space in a name": [*LIVE, ("a note", "a")],
    "a line break": [*LIVE, ("note", "a\r\nb: c")],
    "a space around a value": [*LIVE, ("note", "a ")],
    "a header of HTTP/1": [*LIVE, ("connection", "keep-alive")],
    "an encoding": [*LIVE, ("te", "trailers, deflate")],
    **{f"a length of {x}": [*LIVE, ("content-length", x)] for x in ("4", "6", "-5", "five")},
    "two lengths": [*LIVE, ("content-length", "6"), ("content-length", "5")],
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_request_has_its_stream_reset(server, fault):
    sent = headers(1, MALFORMED[fault]) + frame(0, 1, 1, MESSAGE)
    assert outcome(server, sent) == "stream: PROTOCOL_ERROR"


@pytest.mark.parametrize(
    ("length", "trailers", "expected"),
    [
        ("5", [("note", "a b")], "status 0"),
        ("6", [("note", "a b")], "stream: PROTOCOL_ERROR"),
        ("5", [(":method", "POST")], "stream: PROTOCOL_ERROR"),
        ("5", LIVE, "stream: PROTOCOL_ERROR"),
    ],
)
def test_trailers_end_a_request_and_padding_is_no_content(server, length, trailers, expected):
    sent = headers(1, [*LIVE, ("te", "trailers"), ("content-length", length), ("note", "")])
    sent += frame(0, 8, 1, b"\2" + MESSAGE + bytes(2)) + headers(1, trailers, flags=1)
    assert outcome(server, sent) == expected


def test_a_connection_begins_with_settings(server):
    assert outcome(server, headers(1, LIVE), settings=b"") == "connection: PROTOCOL_ERROR"


def test_stream_numbers_only_rise(server):
    assert outcome(server, headers(3, LIVE) + headers(1, LIVE)) == "connection: PROTOCOL_ERROR"


def test_new_settings_cannot_overflow_a_window(server):
    sent = headers(1, LIVE) + frame(8, 0, 1, struct.pack(">I", 1))
    sent += frame(4, 0, 0, struct.pack(">HI", Setting.INITIAL_WINDOW_SIZE, 2**31 - 1))
    assert outcome(server, sent) == "connection: FLOW_CONTROL_ERROR"
