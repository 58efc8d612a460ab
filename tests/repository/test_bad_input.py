"""Bad requests get a 4xx that names the cause."""

import gzip
import json
import os
import struct
from pathlib import Path

import hypothesis
import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import msgspec
import numpy as np
import psutil
import pytest
import tritonclient.grpc
from clients import floats
from tritonclient.utils import InferenceServerException

from inferry.core.errors import InvalidRequestError
from inferry.core.tensors import DTYPES, datatype_of, from_bytes, to_bytes
from inferry.protocols.json_documents import decode_document, encode_document
from inferry.protocols.json_tensors import decode_data, plain

INFER = "/v2/models/echo/infer"


def tensor(name="FP32", shape=(1, 2), **fields):
    return {"name": name, "datatype": name, "shape": shape, **fields}


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (tensor(data=[1]), "has 1 values, and its shape needs 2"),
        (tensor(data=[]), "has 0 values"),
        (tensor(shape=[1, 1], data=[]), "has 0 values"),
        (tensor(shape=[2, 2], data=[[1, 2, 3], [4]]), "rows of different lengths"),
        (tensor("BYTES", [1, 3], data=[["a", "b"], ["c"]]), "rows of different lengths"),
        (tensor(data=[1, "2"]), "doesn't hold FP32"),
        (tensor(data=[1, None]), "doesn't hold FP32"),
        (tensor(data=[1, True]), "doesn't hold FP32"),
        (tensor(data=[1, 1e39]), "doesn't hold FP32"),
        (tensor("INT8", data=[1, 128]), "<= 127"),
        (tensor("INT32", data=[1, 1.5]), "doesn't hold INT32"),
        (tensor("UINT64", data=[1, 2**64]), "UINT64"),
        (tensor("UINT8", data=[1, -1]), ">= 0"),
        (tensor("BOOL", data=[1, 0]), "doesn't hold BOOL"),
        (tensor("BYTES", data=["a", 1]), "doesn't hold BYTES"),
        (tensor(datatype="FP64", data=[1, 2]), "must be FP32"),
        (tensor(shape=[2], data=[1, 2]), "For a batch of one, send [1, 2]"),
        (tensor(shape=[1, -2], data=[1, 2]), "negative"),
        (tensor(shape=[2**40, 2**40], data=[1]), "at most"),
        (tensor(shape=[2**70, 0], data=[]), "at most"),
        (tensor(shape=[1, 2**30], data=[1]), "needs 1073741824"),
        (tensor(shape=[2**30, 0], data=[]), "at most 32768 in a request"),
        (tensor(shape=[0, 2], data=[]), "at least 1"),
        (tensor("BYTES", [1, 2**21], data=["a"]), "the limit is"),
        (tensor(shape=[1, 1.5], data=[1]), "malformed"),
        (tensor(shape=[1, 1], data=json.loads("[" * 40 + "1" + "]" * 40)), "nested 40 deep"),
        (tensor(), "needs one of data"),
        (tensor(parameters={"binary_data_size": 8}), "0 bytes are left"),
        (tensor(parameters={"binary_data_size": -8}), "binary_data_size of -8"),
        (tensor(parameters={"shared_memory_region": "none"}), "no registered region"),
        (tensor("nothing", data=[1]), "has no input"),
    ],
)
def test_a_bad_tensor_is_named(server, given, cause):
    message = refusal(server.raw.post(INFER, json={"inputs": [given]}))
    assert cause in message
    assert given["name"] in message


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"inputs": [tensor(data=[1, 2])] * 2}, "given twice"),
        ({"outputs": [{"name": "nothing"}]}, "no output 'nothing'"),
        ({"outputs": [{"name": "BYTES_out", "parameters": {"classification": 1}}]}, "classified"),
        ({"outputs": [{"name": "FP32_out", "parameters": {"classification": -1}}]}, "a count"),
        ({"parameters": {"priority": "high"}}, "priority must be"),
        ({"parameters": {"sequence_id": -1}}, "sequence_id must be"),
        ({"parameters": {"triton_x": 1}}, "reserved"),
        ({"parameters": {"a": 2**70}}, "can't reach a model"),
        ({"parameters": {"a": [1]}}, "malformed"),
        ({"id": 7}, "malformed"),
    ],
)
def test_a_bad_field(server, fields, cause):
    assert cause in refusal(
        server.raw.post(INFER, json={"inputs": [tensor(data=[1, 2])], **fields})
    )


@pytest.mark.parametrize("route", ["infer", "generate", "generate_stream"])
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff",
        b'{"inputs":' + b"[" * 10**5,
        b'{"FP32": NaN',
        b'{"FP32":"\\ud800"}',
    ],
    ids=lambda body: repr(body[:20]),
)
def test_broken_json(server, route, body):
    assert refusal(server.raw.post(f"/v2/models/echo/{route}", content=body))


@pytest.mark.parametrize(
    ("name", "raw", "length", "cause"),
    [
        ("FP32", bytes(8), "99999", "Length is 99999"),
        ("FP32", bytes(8), "-1", "no length"),
        ("FP32", bytes(8), "10", "not JSON"),
        ("FP32", bytes(8), "0", "must have one input"),
        ("FP32", bytes(7), None, "'FP32' has 7 bytes"),
        ("BYTES", struct.pack("<I", 2**31) + b"a", None, "'BYTES' ends inside string 0"),
        ("BYTES", bytes(4), None, "'BYTES' has 1 strings"),
        ("BYTES", bytes(12), None, "'BYTES' has bytes left over"),
    ],
)
def test_bad_binary_data(server, name, raw, length, cause):
    head = json.dumps(
        {"inputs": [tensor(name, parameters={"binary_data_size": len(raw)})]}
    ).encode()
    headers = {"Inference-Header-Content-Length": length or str(len(head))}
    assert cause in refusal(server.raw.post(INFER, content=head + raw, headers=headers))


def test_bodies_are_bounded(server):
    process = psutil.Process(server.served.process.pid)
    before = process.memory_info().rss
    bomb = gzip.compress(bytes(400 << 20), 1)
    post = server.raw.post
    assert "inflates" in refusal(
        post(INFER, content=bomb, headers={"Content-Encoding": "gzip"}), 413
    )
    assert "4000000" in refusal(post(INFER, content=bytes(4000001)), 413)
    assert "isn't gzip" in refusal(
        post(INFER, content=b"plain", headers={"Content-Encoding": "gzip"})
    )
    assert "br" in refusal(post(INFER, content=b"{}", headers={"Content-Encoding": "br"}), 501)
    assert process.memory_info().rss - before < 50 << 20


def test_unknown_things(server):
    assert "scale" in refusal(server.raw.post("/v2/models/scael/infer", json={}), 404)
    assert "It has: 2, 3" in refusal(server.raw.get("/v2/models/scale/versions/1"), 404)
    assert refusal(server.raw.get("/v2/nothing"), 404)
    assert server.raw.get(INFER).headers["Allow"] == "POST"


@pytest.mark.parametrize(
    ("fields", "raw", "cause"),
    [
        ({"contents": {"int_contents": [1, 300]}}, [], "out of the range"),
        ({"contents": {"int_contents": [1]}}, [], "has 1 values"),
        ({"contents": {"int_contents": [1, 2]}}, [bytes(2)], "then no contents"),
        ({}, [bytes(3)], "has 3 bytes"),
        ({}, [bytes(2)] * 2, "1 more entries"),
        ({"shape": [2**40, 2**40]}, [b""], "at most"),
    ],
)
def test_bad_grpc_tensors(server, fields, raw, cause):
    request = tritonclient.grpc.service_pb2.ModelInferRequest(
        model_name="echo", inputs=[tensor("INT8") | fields], raw_input_contents=raw
    )
    with pytest.raises(tritonclient.grpc.grpc.RpcError, match=cause) as caught:
        server.grpc._client_stub.ModelInfer(request)
    assert caught.value.code().name == "INVALID_ARGUMENT"


def test_a_grpc_message_that_would_swell_is_refused_undecoded(server):
    kind, stub = tritonclient.grpc.service_pb2.ModelInferRequest, server.grpc._client_stub
    swollen = {
        "more fields than the limit": kind(inputs=[{}] * 40_000),
        "limit of 32768": kind(inputs=[{"parameters": {str(n): {} for n in range(20_000)}}]),
        "Send them in raw_input_contents": kind(
            inputs=[{"contents": {"bytes_contents": [bytes(1 << 20)] * 33}}] * 2
        ),
    }
    for cause, request in swollen.items():
        with pytest.raises(tritonclient.grpc.grpc.RpcError, match=cause) as caught:
            stub.ModelInfer(request)
        assert caught.value.code().name == "RESOURCE_EXHAUSTED"
        assert cause in next(stub.ModelStreamInfer(iter([request]))).error_message

    values = {"contents": {"fp32_contents": [2.0] * 100_000}}
    reply = stub.ModelInfer(kind(model_name="echo", inputs=[tensor(shape=[1, 100_000], **values)]))
    assert np.frombuffer(reply.raw_output_contents[0], np.float32).sum() == 200_000


def test_shared_memory_stays_within_its_bounds(server, tmp_path):
    key = f"inferry_test_{os.getpid()}"
    file, link = Path("/dev/shm", key), Path("/dev/shm", f"{key}_link")
    (tmp_path / "private").write_bytes(bytes(16))
    file.write_bytes(bytes(16))
    link.symlink_to(tmp_path / "private")
    try:
        for bad in [(key, 17), (key, 8, 12), (f"../..{tmp_path}/private", 8), (link.name, 8)]:
            with pytest.raises(InferenceServerException, match=r"ends at byte|no key|be opened"):
                server.http.register_system_shared_memory("region", *bad)
        server.http.register_system_shared_memory("region", key, 16)

        def post(size=8, offset=0, **fields):
            where = {"shared_memory_region": "region", "shared_memory_offset": offset}
            given = tensor(parameters={**where, "shared_memory_byte_size": size})
            return server.raw.post(INFER, json={"inputs": [given], **fields})

        assert post().json()["outputs"][0]["data"] == [0, 0]
        assert "which has 16" in refusal(post(offset=12))
        assert "needs 8" in refusal(post(size=4))
        small = {"shared_memory_region": "region", "shared_memory_byte_size": 4}
        assert "was given 4" in refusal(post(outputs=[{"name": "FP32_out", "parameters": small}]))
        os.truncate(file, 0)
        assert "that has 0" in refusal(post())
        assert server.y("scale", floats(1)) == [[3]]
    finally:
        server.http.unregister_system_shared_memory()
        file.unlink()
        link.unlink()


numbers = st.sampled_from([each for name, each in DTYPES.items() if name not in ("BYTES", "BF16")])
shapes = hnp.array_shapes(max_dims=3, max_side=3)
texts = hnp.arrays(object, shapes, elements=st.text().map(str.encode))


@hypothesis.given(hnp.arrays(numbers, shapes) | texts)
def test_tensors_come_back_from_bytes_and_from_json(array):
    datatype = datatype_of(array)
    np.testing.assert_array_equal(from_bytes("x", datatype, array.shape, to_bytes(array)), array)
    raw = decode_document(encode_document(plain("x", array)), msgspec.json.Decoder(msgspec.Raw))
    np.testing.assert_equal(
        plain("x", decode_data("x", datatype, raw, array.size)), plain("x", array)
    )


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)


@hypothesis.given(st.recursive(scalars, st.lists), st.sampled_from(list(DTYPES)), st.integers(0, 4))
def test_any_json_is_a_tensor_of_the_right_size_or_a_refusal(data, datatype, count):
    raw = decode_document(json.dumps(data).encode(), msgspec.json.Decoder(msgspec.Raw))
    try:
        array = decode_data("x", datatype, raw, count)
    except InvalidRequestError as error:
        array = error
    assert "'x'" in str(array) if isinstance(array, Exception) else array.size == count
