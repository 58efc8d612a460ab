"""Ways of spoiling good input. `FUZZ_EXAMPLES` asks for that many examples, from fresh seeds."""

import json
import os
import re
from itertools import pairwise

import hypothesis
import hypothesis.strategies as st

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))


def fuzzing(quick, share=1.0):
    """A test that is slow, or is one of many, takes only a `share` of `FUZZ_EXAMPLES`."""
    return hypothesis.settings(
        max_examples=max(quick, int(EXAMPLES * share)),
        derandomize=not EXAMPLES,
        print_blob=True,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


class Verbatim(str):
    """Text that goes into a document as it is."""


_NUMBERS = [0, 1, -1, 2, 3, 255, 256, 2**31, 2**32, 2**63, -(2**63) - 1, 2**64, 10**30, 0.5, 1e39]
_TEXTS = ["", " ", "a", "NaN", "null", "\0", "\ud800", "渡", "{}", "{0}{x}", "aGk=", "²", "<end>"]
_TEXTS += ["FP32", "BYTES", "BF16", "a " * 300, '\\"', "1", '{"n": 2}']
_VERBATIM = ["NaN", "-Infinity", "1e999", "-0", "1e-999", "9" * 400, "9" * 5000, "[]", "[[]]", "{}"]
_VERBATIM += [a * n + "0" + b * n for a, b in ("[]", ('{"a":', "}")) for n in (33, 120, 900, 5000)]
_KEYS = ["b64", "data", "text", "type", "id", "parameters", "name", "a", "", "1", "²", "-1", "self"]
_KEYS += ["task", "inputs", "classification", "binary_data", "binary_data_size", "timeout", "stop"]
_KEYS += ["priority", "sequence_id", "shared_memory_region", "model", "stream", "n", "num_beams"]
_BITS = [bytes([byte]) for byte in b'\0\xff\x80"\\[]{},:- \r\n;=%&*'] + [
    b"\xef\xbb\xbf",
    b"\xff" * 4,
]

keys = st.sampled_from(_KEYS)
_leaves = st.one_of(
    st.sampled_from([None, True, False, *_NUMBERS]),
    st.sampled_from(_TEXTS),
    st.sampled_from(_VERBATIM).map(Verbatim),
    st.integers(-2, 400) | st.floats() | st.text(max_size=8),
)
values = st.one_of(
    _leaves,
    st.recursive(
        _leaves,
        lambda x: st.lists(x, max_size=3) | st.dictionaries(keys, x, max_size=2),
        max_leaves=5,
    ),
)


def to_json(value):
    if isinstance(value, Verbatim):
        return value
    if isinstance(value, list):
        return f"[{','.join(map(to_json, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(k)}:{to_json(v)}" for k, v in value.items()) + "}"
    return json.dumps(value)


def _places(container):
    for key in list(container) if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], list | dict):
            yield from _places(container[key])


@st.composite
def spoiled_values(draw, good):
    """With some of its parts replaced, wrapped, removed or added to."""
    root = [json.loads(json.dumps(good))]
    for _ in range(draw(st.sampled_from([1, 1, 1, 2, 3]))):
        container, key = draw(st.sampled_from(list(_places(root))[::-1]))
        act = draw(st.sampled_from(["replace", "replace", "wrap", "remove", "add"]))
        if act == "wrap":
            container[key] = [container[key]]
        elif act == "replace" or container is root:
            container[key] = draw(values)
        elif act == "remove":
            del container[key]
        elif isinstance(container, dict):
            container[draw(keys)] = draw(values)
        else:
            container.append(json.loads(json.dumps(container[key])))
    return root[0]


@st.composite
def spoiled_bytes(draw, good):
    content = bytearray(good)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        end = start + draw(st.sampled_from([0, 1, 1, 4, len(content)]))
        content[start:end] = draw(st.sampled_from([b"", *_BITS]) | st.binary(max_size=4))
    return bytes(content)


_WORDS = [str(each).encode() for each in (*_NUMBERS, -2, 7, 40, 10**6, 2**31 - 1, "9" * 5000)]
_WORDS += [b"", b"nan", b"inf", b"true", b"a", b"..", b"~a", b"\\0", b"[1]", b"1 1", b"1979-05-27"]
_WORDS += ["²".encode(), "٢".encode(), b"a" * 300, b"[" * 2000, b"XFD1048576"]


@st.composite
def spoiled_words(draw, good):
    """With some words or numbers replaced, which mostly leaves its syntax whole."""
    pieces = re.split(rb"([\w.+-]+)", good)
    for _ in range(draw(st.sampled_from([1, 1, 1, 2, 3]))):
        place = 2 * draw(st.sampled_from(range(len(pieces) // 2))) + 1
        pieces[place] = draw(st.sampled_from(_WORDS) | st.sampled_from(pieces[1::2]))
    return b"".join(pieces)


def spoiled_json(good):
    by_value = spoiled_values(good).map(lambda value: to_json(value).encode())
    by_byte = spoiled_bytes(to_json(good).encode())
    return st.sampled_from([by_value] * 4 + [by_byte]).flatmap(lambda strategy: strategy)


@st.composite
def pieces_of(draw, content):
    cuts = sorted(draw(st.sets(st.integers(0, len(content)), max_size=4)) | {0, len(content)})
    return [content[start:end] for start, end in pairwise(cuts)]


class Transport:
    """Stands in for a socket whose peer reads all that it is sent."""

    def __init__(self):
        self.written, self.is_closed, self.is_reading = b"", False, True

    def write(self, data):
        assert not self.is_closed
        self.written += data

    def close(self):
        self.is_closed = True

    def is_closing(self):
        return self.is_closed

    def pause_reading(self):
        self.is_reading = False

    def resume_reading(self):
        self.is_reading = True

    def get_extra_info(self, name, default=None):
        return default
