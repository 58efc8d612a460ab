"""The readers of JSON against the standard library's, and those of Redis's messages."""

import asyncio
import builtins
import json
from contextlib import suppress
from unittest import mock

import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import msgspec
import numpy as np
from fuzz.noise import fuzzing, spoiled_bytes, spoiled_values, to_json
from hypothesis import assume, given

from inferry.batching.redis import messages
from inferry.core import errors
from inferry.core.errors import InvalidRequestError
from inferry.protocols import json_tensors
from inferry.protocols.json_documents import decode_document, decode_value, encode_document
from inferry.protocols.kserve.grpc import decoding
from inferry.repository import protos
from inferry.tasks.text_stream import TextStream

RAW = msgspec.json.Decoder(msgspec.Raw)
shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
words = st.lists(st.sampled_from(["NaN", "-Infinity", "\\", '"', "null", "u004E", ",", "["])).map(
    "".join
)
documents = st.recursive(
    st.none() | st.floats() | st.integers(-9, 9) | words,
    lambda x: st.lists(x, max_size=3) | st.dictionaries(words, x, max_size=3),
    max_leaves=8,
)


def outcome(read, *arguments):
    try:
        return read(*arguments)
    except InvalidRequestError:
        return None


@fuzzing(100)
@given(documents)
def test_nan_and_the_word_nan_stay_apart(value):
    text = json.dumps(value)
    part = bytes(decode_document(text.encode(), RAW))
    for read in (
        decode_value(text.encode()),
        decode_value(part),
        json.loads(encode_document(value)),
    ):
        assert json.dumps(read) == text


@fuzzing(200)
@given(shapes, st.sampled_from(["FP32", "INT8", "UINT64", "BF16"]), st.integers(1, 9), st.data())
def test_a_tensor_reads_the_same_in_pieces(shape, datatype, piece, data):
    good = np.arange(np.prod(shape, dtype=int)).reshape(shape).tolist()
    text = to_json(data.draw(st.just(good) | spoiled_values(good))).encode()
    text = text.replace(b"]", data.draw(st.sampled_from([b"]", b" ]\n"])))
    raw = outcome(decode_document, text, RAW)
    assume(raw)
    whole = outcome(json_tensors.decode_data, "x", datatype, raw)
    with mock.patch.object(json_tensors, "PIECE_BYTES", piece):
        pieced = outcome(json_tensors.decode_data, "x", datatype, raw)
    assert (whole is None) == (pieced is None)
    if whole is not None:
        assert (pieced.shape, pieced.tobytes()) == (whole.shape, whole.tobytes())


@fuzzing(100)
@given(
    hnp.arrays(np.float32, shapes) | hnp.arrays(object, shapes, elements=words), st.integers(1, 9)
)
def test_a_tensor_is_written_the_same_in_pieces(array, piece):
    with mock.patch.object(json_tensors, "PIECE_VALUES", piece):
        text = encode_document({"null": json_tensors.plain("x", array)})
    assert json.dumps(json.loads(text)) == json.dumps({"null": array.tolist()})


@fuzzing(120)
@given(st.lists(st.sampled_from([*" '.?nvretsmx", " n't", " ' ", " 've"]), max_size=12))
def test_gaps_close_the_same_however_the_text_is_cut(pieces):
    stream = TextStream(closes_gaps=True)
    text = "".join(map(stream.push, pieces)) + stream.push("", last=True)
    assert text == TextStream(closes_gaps=True).push("".join(pieces), last=True)


VALUE = messages.encode({"a": [np.ones((2, 1), "f2"), np.array(["b"]), 1.5, b"c", None]}, "item")
MESSAGES = [
    (messages.Item("caller", 1, 60.0, 0, VALUE), messages.Item),
    (
        [messages.ItemAnswer(1, VALUE), messages.ItemAnswer(2, VALUE, ("a", "b", "c"))],
        list[messages.ItemAnswer],
    ),
]
arrays = st.tuples(
    st.from_regex(r"[<>|][biufcSUOV](0|1|2|3|4|8|16|999999999)", fullmatch=True),
    st.lists(st.sampled_from([-2, -1, 0, 1, 2, 2**40, 2**64 - 1]), max_size=3),
    st.sampled_from([b"", b"a\0\0\0", b"\xff" * 4, b"\2" * 16]),
).map(lambda parts: msgspec.msgpack.encode(msgspec.msgpack.Ext(1, msgspec.msgpack.encode(parts))))


@fuzzing(200)
@given(st.sampled_from(MESSAGES), st.data())
def test_a_redis_message_is_read_or_refused(good, data):
    message, kind = good
    read = outcome(messages.decode, data.draw(spoiled_bytes(msgspec.msgpack.encode(message))), kind)
    parts = [each.value for each in (read if isinstance(read, list) else [read]) if each]
    for part in (*parts, data.draw(arrays | spoiled_bytes(bytes(VALUE)))):
        value = outcome(messages.decode, part)
        if isinstance(value, np.ndarray) and value.size:  # and what is read can be used
            assert np.array(value.tolist(), value.dtype).shape == value.shape


def test_an_error_of_any_name_reaches_its_caller():
    async def deliver(name):
        future = asyncio.get_running_loop().create_future()
        future.set_exception(messages.rebuild(name, "the cause", ""))
        assert "the cause" in str(future.exception())

    for name in (*dir(builtins), *dir(errors)):
        asyncio.run(deliver(name))


@fuzzing(200)
@given(st.data())
def test_reading_the_outline_first_changes_no_message(data):
    kind = protos.ModelInferRequest
    parameters = {"a": {"double_param": 1}, "b": {"int64_param": -1}}
    given = {"name": "x", "shape": [1, 300], "contents": {"int_contents": [1, -1]}}
    good = kind(id="i", inputs=[given], parameters=parameters, raw_input_contents=[bytes(200)])
    assert decoding.decode(kind, good.SerializeToString(), 100) == good
    content = data.draw(spoiled_bytes(good.SerializeToString()))
    with suppress(InvalidRequestError):  # it may refuse more, such as the groups of proto2
        outlined = decoding.decode(kind, content, max(0, len(content) - 1))
        assert outlined.SerializeToString() == kind.FromString(content).SerializeToString()
