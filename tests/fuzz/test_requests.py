"""A spoiled request is answered or refused, and is never the server's own fault."""

import gzip
import struct
import zlib

import grpc
import httpx
import hypothesis.strategies as st
import pytest
import zoo
from fuzz.noise import fuzzing, spoiled_bytes, spoiled_json, to_json
from fuzz.replies import JSON, check
from hypothesis import given
from support import wait_until
from tritonclient.grpc import service_pb2

from inferry.protocols.tfserving_grpc.tensors import TYPES, shape_message, write_tensor
from inferry.repository.tfserving.protos import message_class

SAMPLING = {"max_tokens": 3, "temperature": 1, "top_k": 5, "top_p": 0.9, "min_p": 0, "seed": 1}
PENALTIES = {"presence_penalty": 1, "repetition_penalty": 2, "logit_bias": {"1": 2}}
BEAMS = {"num_beams": 2, "n": 2, "length_penalty": 1, "early_stopping": "never", "min_tokens": 1}
MESSAGES = [
    {"role": "system", "content": "a"},
    {"role": "user", "content": [{"type": "text", "text": "b"}]},
]
QUESTION = {"input": ["a", ["b", "c"]], "labels": ["d", "e"], "multi_label": True, "threshold": 0}
PROMPT = {"text_input": "a", "sampling_parameters": '{"max_tokens": 2}', "stream": False}


def tensor(datatype, *data, **more):
    return {
        "name": datatype,
        "datatype": datatype,
        "shape": [1, len(data)],
        "data": [*data],
        **more,
    }


def raw_tensor(datatype, count, size):
    where = {"parameters": {"binary_data_size": size}}
    return {"name": datatype, "datatype": datatype, "shape": [1, count], **where}


RANKED = {"name": "FP32_out", "parameters": {"classification": 2, "binary_data": False}}
INFERENCE = {"inputs": [tensor("FP32", 1.5, 2)], "outputs": [RANKED], "id": "a"}
BINARY = {"inputs": [raw_tensor("INT16", 2, 4), raw_tensor("BYTES", 1, 5)]}
RAW = bytes(4) + struct.pack("<I", 1) + b"a"
OPENAI = [
    ("completions", {"model": "tiny", "prompt": ["a", [1, 2]], "stop": ["b"], **SAMPLING}),
    ("completions", {"model": "tiny", "prompt": "a 渡", "echo": True, "logprobs": 2, **PENALTIES}),
    ("completions", {"model": "bart", "prompt": [1, 2], "no_repeat_ngram_size": 1, **BEAMS}),
    (
        "chat/completions",
        {"model": "tiny", "messages": MESSAGES, "max_completion_tokens": 2, "top_logprobs": 1}
        | {"logprobs": True, "stream": True, "stream_options": {"include_usage": True}},
    ),
    ("embeddings", {"model": "embed", "input": ["a", [2, 3]], "dimensions": 2, "truncate": True}),
    ("embeddings", {"model": "embed", "input": [2, 1, 3], "encoding_format": "base64"}),
    (
        "rerank",
        {"model": "rerank", "query": "a", "documents": ["b", {"text": "c"}], "top_n": 1}
        | {"return_documents": True, "truncation": True},
    ),
    ("classify", {"model": "nli", "input": [["a", "b"]]}),
    ("zero-shot", {"model": "nli", "input": "a", "labels": ["b"], "hypothesis_template": "a {}"}),
    ("zero-shot", {"model": "utc", **QUESTION, "max_length": 32}),
]
ROW = {"age": None, "city": "Lima", "plan": 10, "member": True}
CELLS = {"name": "input", "datatype": "BYTES", "shape": [1, 4], "data": [*ROW.values()]}
COLUMNS = [
    {"name": name, "datatype": datatype, "shape": [1], "data": [cell]}
    for (name, cell), datatype in zip(ROW.items(), ["FP32", "BYTES", "INT8", "BOOL"], strict=True)
]
ROWS = [
    ("/v1/models/{}:predict", {"instances": [ROW, ROW]}),
    ("/v1/models/{}:predict", {"instances": [[1.5, "Oslo", "20", 0]]}),
    ("/predictions/{}", [*ROW.values()]),
    ("/predictions/{}", {name: [cell] * 2 for name, cell in ROW.items()}),
    ("/v2/models/{}/infer", {"inputs": [CELLS]}),
    ("/v2/models/{}/infer", {"inputs": COLUMNS, "outputs": [{"name": "predict"}]}),
]
GOOD = {
    "openai": [(f"/v1/{route}", body) for route, body in OPENAI],
    "kserve": [
        ("/v2/models/echo/infer", INFERENCE),
        ("/v2/models/echo/infer", {"inputs": [tensor("BYTES", "a"), tensor("BOOL", True)]}),
        (
            "/v2/models/echo/infer",
            {"inputs": [tensor("BF16", 1), tensor("UINT64", 1)], "parameters": {"a": 1}},
        ),
        (
            "/v2/models/free/infer",
            {"inputs": [{"name": "x", "datatype": "FP32", "shape": [0, 1], "data": []}]}
            | {"outputs": [{**RANKED, "name": "y"}]},
        ),
        ("/v2/models/echo/generate", {"FP16": [1, 2], "BYTES": {"a": 1}, "id": 1, "b": [2]}),
        ("/v2/models/tiny/generate", PROMPT),
        ("/v2/models/tiny/generate_stream", {"text_input": "a", "parameters": SAMPLING}),
        ("/v2/repository/index", {"ready": True}),
    ],
    "tfserving": [
        ("/v1/models/pair:predict", {"instances": [{"a": [1, 2], "b": 3}] * 2}),
        ("/v1/models/pair:predict", {"inputs": {"a": [[1, 2]], "b": [3]}, "signature_name": ""}),
        ("/v1/models/free:predict", {"instances": [[1], [2]]}),
        ("/v1/models/echo:predict", {"instances": [{"BYTES": ["a"], "INT8": [1]}]}),
        ("/v1/models/text:predict", {"instances": ["a", {"b64": "aGk="}]}),
        ("/v1/models/tiny:predict", {"instances": [PROMPT, PROMPT]}),
        ("/v1/models/same:predict", {"instances": [{"a": {"b64": "aGk="}}, 1]}),
        ("/v1/models/embed:predict", {"instances": ["a", {"input": "b"}]}),
        ("/v1/models/utc:predict", {"inputs": [QUESTION]}),
    ],
    "torchserve": [
        ("/predictions/pair", {"a": [1, 2], "b": 3}),
        ("/predictions/free", {"data": [[1, 2]]}),
        ("/predictions/text", ["a"]),
        ("/predictions/tiny", PROMPT),
        ("/predictions/same", {"a": [1]}),
        ("/predictions/rerank", {"query": "a", "documents": ["b"]}),
        ("/predict/same", {"a": [1]}),
    ],
    "tables": [
        (path.format(model), body) for model in ("churn", "pipeline") for path, body in ROWS
    ],
}
FORMS = [
    httpx.Request("POST", "http://a", data={"a": "[1, 2]", "b": "3"}),
    httpx.Request(
        "POST",
        "http://a",
        files={"a": (None, "[1, 2]", "application/json"), "b": ("b.txt", "3", "text/plain")},
        headers={"content-type": "multipart/form-data; boundary=x"},
    ),
    httpx.Request("POST", "http://a", content="[1, 2]", headers={"content-type": "text/plain"}),
]


def test_the_requests_are_good_until_they_are_spoiled(whole_server):
    for path, body in (each for requests in GOOD.values() for each in requests):
        reply = whole_server.http.post(path, json=body)
        assert reply.status_code == 200, (path, reply.text)


@pytest.mark.parametrize("protocol", GOOD)
@fuzzing(120)
@given(st.data())
def test_json(whole_server, protocol, data):
    path, body = data.draw(st.sampled_from(GOOD[protocol]))
    check(whole_server.http.post(path, content=data.draw(spoiled_json(body)), headers=JSON))


@fuzzing(100)
@given(
    st.sampled_from(["echo", "echo", "echo", "text", "free"]),
    st.just(to_json(BINARY).encode()) | spoiled_json(BINARY),
    st.just(RAW) | spoiled_bytes(RAW),
    st.sampled_from([None] * 4 + ["0", "1", "", "-1", "9" * 30]),
    st.sampled_from([None, None, gzip.compress, zlib.compress]),
    st.data(),
)
def test_binary_tensors(whole_server, model, head, raw, length, compress, data):
    body, headers = head + raw, {"inference-header-content-length": length or str(len(head))}
    if compress:
        body = zlib.compress(body) if compress is zlib.compress else compress(body, mtime=0)
        body = data.draw(st.just(body) | spoiled_bytes(body))
        headers["content-encoding"] = "gzip"
    check(whole_server.http.post(f"/v2/models/{model}/infer", content=body, headers=headers))


@fuzzing(100)
@given(st.sampled_from(["pair", "text", "same", "embed"]), st.sampled_from(FORMS), st.data())
def test_forms(whole_server, model, form, data):
    body, kind = form.read(), form.headers["content-type"].encode()
    if data.draw(st.integers(0, 4)):
        body = data.draw(spoiled_bytes(body))
    else:
        kind = bytes(max(byte, 32) for byte in data.draw(spoiled_bytes(kind)) if byte != 127)
    headers = {b"content-type": kind.strip()}
    check(whole_server.http.post(f"/predictions/{model}", content=body, headers=headers))


@fuzzing(60, share=0.4)
@given(st.data())
def test_spool_files(whole_server, data):
    good = data.draw(st.sampled_from([{"model": "echo", **INFERENCE}, *(x for _, x in OPENAI)]))
    encoding = data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]))
    ending = data.draw(st.sampled_from([".json", ".json", ""]))
    text = to_json(good) if ending else "A ferry 渡船\r\n"
    content = data.draw(spoiled_json(good) | spoiled_bytes(text.encode(encoding)))
    folder = whole_server.folder / "requests"
    (folder / "draft").write_bytes(content)
    (folder / "draft").rename(folder / f"a.request{ending}")
    outcomes = [folder / f"a.back{ending}", folder / "a.error"]
    outcome = wait_until(lambda: next(filter(lambda file: file.exists(), outcomes), None))
    answer = outcome.read_text()
    outcome.unlink()
    assert answer
    assert "Its log has the rest" not in answer
    if outcome.name == "a.error":
        assert (folder / f"a.failed{ending}").read_bytes() == content


sizes = st.sampled_from([1, 1, 1, 2, 2, 0, -1, 2**31, 2**62])
parameters = st.dictionaries(
    st.sampled_from(["a", "classification", "priority", "timeout", "sequence_id", "max_tokens"])
    | st.sampled_from(["shared_memory_region", "sequence_start", "stop", "triton_a"]),
    st.one_of(
        st.just({}),
        st.fixed_dictionaries({"int64_param": sizes}),
        st.just({"uint64_param": 2**64 - 1}),
        st.fixed_dictionaries({"double_param": st.floats()}),
        st.fixed_dictionaries({"string_param": st.text(max_size=2)}),
        st.fixed_dictionaries({"bool_param": st.booleans()}),
    ),
    max_size=1,
)


@st.composite
def inference_messages(draw):
    model, name, datatype, shape = draw(
        st.sampled_from([("echo", each, each, [1, 2]) for each in zoo.DATATYPES])
        | st.sampled_from([("tiny", "text_input", "BYTES", [1]), ("free", "x", "FP32", [2, 1])])
    )
    message = service_pb2.ModelInferRequest(model_name=model, parameters=draw(parameters))
    if model == "tiny":
        message.parameters["max_tokens"].int64_param = 2
    sample = zoo.sample(datatype, shape)
    shape = draw(st.just(shape) | st.lists(sizes, max_size=3))
    added = message.inputs.add(name=name, datatype=datatype, shape=shape)
    if draw(st.booleans()):
        content = RAW[4:] * sample.size if datatype == "BYTES" else sample.tobytes()
        message.raw_input_contents.append(draw(st.just(content) | spoiled_bytes(content)))
    else:
        field = draw(st.sampled_from([each.name for each in added.contents.DESCRIPTOR.fields]))
        getattr(added.contents, field).extend([b"\xff" if "bytes" in field else 200] * sample.size)
    if draw(st.booleans()):
        message.outputs.add(
            name={"free": "y"}.get(model, f"{name}_out"), parameters=draw(parameters)
        )
    return message.SerializeToString(deterministic=True)


@pytest.fixture(scope="module")
def channel(whole_server):
    with grpc.insecure_channel(
        whole_server.address("gRPC"), [("grpc.enable_http_proxy", 0)]
    ) as made:
        yield made


METHODS = list(service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name)


@fuzzing(200)
@given(st.sampled_from(["ModelInfer", "ModelStreamInfer"] * 20 + METHODS), st.data())
def test_grpc_messages(channel, method, data):
    good = data.draw(inference_messages()) if "Infer" in method else b"\n\x04echo\x12\x011"
    message = data.draw(st.just(good) | spoiled_bytes(good))
    check_call(channel, f"/inference.GRPCInferenceService/{method}", message)


@st.composite
def predict_messages(draw):
    model, name, datatype, shape = draw(
        st.sampled_from([("echo", each, each, [1, 2]) for each in zoo.DATATYPES])
        | st.sampled_from([("text", "text", "BYTES", [2]), ("free", "x", "FP32", [2, 1])])
        | st.sampled_from([("churn", "input", each, [1, 4]) for each in ("BYTES", "FP16")])
    )
    spec = draw(st.sampled_from(SPECS))
    outputs = draw(st.sampled_from([[], [], [], ["y"], ["y", "y"], [""]]))
    message = message_class("PredictRequest")(model_spec={"name": model, **spec})
    message.output_filter.extend(outputs)
    sample = zoo.sample(datatype, shape)
    write_tensor(sample, added := message.inputs.add(name=name).contents)
    act = draw(st.sampled_from(["nothing", "shape", "shape", "type", "bytes"]))
    if act == "shape":
        added.ClearField(draw(st.sampled_from(["tensor_content", TYPES[datatype][1]])))
        added.tensor_shape = shape_message(draw(st.lists(sizes, max_size=3))).SerializeToString()
    elif act == "type":
        added.dtype = draw(st.integers(-1, 24))
    elif act == "bytes":
        content = RAW if datatype == "BYTES" else sample.tobytes()
        added.tensor_content = draw(st.just(content) | spoiled_bytes(content))
    return message.SerializeToString()


SPECS = [{}] * 8 + [{"version": {"value": x}} for x in (1, 0, -1, 2**62)]
SPECS += [{"version_label": "²"}, {"signature_name": "a"}]
OTHER_MESSAGES = {
    "PredictionService/GetModelMetadata": b"\n\x0a\n\x04echo\x12\x02\x08\x01\x12\x0dsignature_def",
    "ModelService/GetModelStatus": b"\n\x0a\n\x04echo\x12\x02\x08\x01",
}


@fuzzing(150)
@given(st.sampled_from(["PredictionService/Predict"] * 6 + [*OTHER_MESSAGES]), st.data())
def test_tf_servings_messages(channel, method, data):
    good = OTHER_MESSAGES.get(method) or data.draw(predict_messages())
    message = data.draw(st.just(good) | spoiled_bytes(good))
    check_call(channel, f"/tensorflow.serving.{method}", message, "RESOURCE_EXHAUSTED")


TRACE = {
    b"traceparent": b"00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01",
    b"tracestate": b"a=1,b@c=2",
}


@fuzzing(60)
@given(st.sampled_from([*TRACE]), st.data())
def test_no_trace_context_fails_a_request(whole_server, name, data):
    value = bytes(max(byte, 32) for byte in data.draw(spoiled_bytes(TRACE[name])) if byte != 127)
    reply = whole_server.http.post("/predict/same", json=1, headers=TRACE | {name: value.strip()})
    assert (reply.status_code, reply.json()) == (200, 1)


def check_call(channel, path, message, *also_allowed):
    call = channel.unary_stream(path)(message, timeout=60)
    try:
        answers = list(call)
    except grpc.RpcError:
        answers = [call.details().encode()]
    allowed = ["OK", "INVALID_ARGUMENT", "NOT_FOUND", "UNIMPLEMENTED", *also_allowed]
    assert call.code().name in allowed + ["UNAVAILABLE"] * ("Repository" in path), answers
    assert len(answers) == 1
    assert b"Its log has the rest" not in answers[0]
