"""TF Serving's and TorchServe's routes."""

import json
import math

import httpx
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st
from support import serving

from inferry.protocols.forms import read_fields

FUNCTIONS = """
def tell(items):
    if "fail" in items:
        raise KeyError("no")
    return [x[::-1] if isinstance(x, bytes | str) else {"got": x} for x in items]
"""
PAIR = "(float[N, 2] a, int64[N] b) => (float[N, 2] y, int64[N] z) { y = Neg(a) z = Neg(b) }"
TEXT = "(string[N] text) => (string[N] same_bytes) { same_bytes = Identity(text) }"


@pytest.fixture(scope="module")
def served(tmp_path_factory, llama):
    folder = tmp_path_factory.mktemp("protocols")
    (folder / "functions.py").write_text(FUNCTIONS)
    root = folder / "models"
    for version in (1, 2):
        zoo.onnx_model(
            root, "m", zoo.times(version + 1, "N, 2"), "version_policy { all {} }", version
        )
    zoo.onnx_model(root, "pair", PAIR)
    zoo.onnx_model(root, "text", TEXT)
    utc = zoo.PYTHON_MODEL.with_name("data") / "utc"
    models = [f"{folder}/functions.py:tell", f"org/tiny={llama}", utc]
    with serving(*models, "--model-repository", root) as server:
        yield server


def test_status_suits_both_kinds_of_client(served):
    assert served.client.models.retrieve("org/tiny").id == "org/tiny"
    ok = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    for path, versions in (
        ("models/m", "21"),
        ("models/m/versions/1", "1"),
        ("model/m/version/2", "2"),
    ):
        statuses = served.http.get(f"/v1/{path}").json()["model_version_status"]
        assert statuses == [{"version": each, **ok} for each in versions]
    assert served.http.get("/v1/models/none").json()["error"]["code"] == "model_not_found"
    assert "It has: 1, 2" in served.http.get("/v1/models/m/versions/3").json()["error"]


def test_metadata(served):
    answer = served.http.get("/v1/models/m/versions/1/metadata").json()
    assert answer["model_spec"] == {"name": "m", "signature_name": "", "version": "1"}
    x = answer["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"]["x"]
    assert (x["dtype"], [each["size"] for each in x["tensor_shape"]["dim"]]) == (
        "DT_FLOAT",
        ["-1", "2"],
    )


@pytest.mark.parametrize(
    ("path", "body", "answer"),
    [
        ("models/m", {"instances": [[1, 2], [3, 4]]}, [[3, 6], [9, 12]]),
        ("model/m/version/1", {"instances": [{"x": [1, 2]}]}, [[2, 4]]),
        (
            "models/m",
            {"inputs": [[1, math.inf]], "signature_name": "serving_default"},
            [[3, math.inf]],
        ),
        (
            "models/pair",
            {"inputs": {"a": [[1, 2]], "b": [2**60]}},
            {"y": [[-1, -2]], "z": [-(2**60)]},
        ),
        ("models/pair", {"instances": [{"a": [1, 2], "b": 3}] * 9}, [{"y": [-1, -2], "z": -3}] * 9),
        ("models/text", {"instances": [{"b64": "aGk="}, "é"]}, [{"b64": "aGk="}, {"b64": "w6k="}]),
        ("models/tell", {"instances": ["ab", [1]]}, ["ba", {"got": [1]}]),
    ],
)
def test_predict(served, path, body, answer):
    reply = served.http.post(f"/v1/{path}:predict", content=json.dumps(body))
    assert reply.json() == {"predictions" if "instances" in body else "outputs": answer}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("m:predict", "{", 400, "not JSON"),
        ("m:predict", "[]", 400, "must be an object"),
        ("m:predict", '{"instances": [[1, 2]], "inputs": [[1, 2]]}', 400, "either"),
        ("m:predict", '{"instances": [ ]}', 400, "isn't empty"),
        ("m:predict", '{"instances": [[1, 2], [3]]}', 400, "different lengths"),
        ("m:predict", '{"instances": [1, 2]}', 400, "For a batch of one"),
        ("m:predict", '{"instances": [[1, 2]], "signature_name": "x"}', 400, "serving_default"),
        ("pair:predict", '{"instances": [[1, 2]]}', 400, "the inputs a, b"),
        ("pair:predict", '{"instances": [{"a": [1, 2], "b": 1}, {"b": 1}]}', 400, "Every instance"),
        ("pair:predict", '{"inputs": {"a": [[1, 2]], "b": [1.5]}}', 400, "INT64"),
        ("text:predict", '{"instances": [{"b64": "!"}]}', 400, "not base64"),
        ("none:predict", "{}", 404, "no model 'none'"),
        ("m:regress", "{}", 501, "Use :predict"),
        ("m", "{}", 405, "GET"),
    ],
)
def test_predict_refuses(served, path, body, status, words):
    reply = served.http.post(f"/v1/models/{path}", content=body)
    assert (reply.status_code, words in reply.json()["error"]) == (status, True), reply.text


@pytest.mark.parametrize(
    ("path", "sent", "answer"),
    [
        ("m", {"json": [1, 2]}, b"[3.0,6.0]"),
        ("m/1.0", {"json": {"data": [[1, 2], [3, 4]]}}, b"[[2.0,4.0],[6.0,8.0]]"),
        ("m", {"content": "[1, 2]"}, b"[3.0,6.0]"),
        ("pair", {"json": {"a": [1, 2], "b": 3}}, b'{"y":[-1.0,-2.0],"z":-3}'),
        ("pair", {"data": {"a": "[1, 2]", "b": "3"}}, b'{"y":[-1.0,-2.0],"z":-3}'),
        ("text", {"content": "渡し船"}, "渡し船".encode()),
        ("tell", {"content": b"\x00\xff"}, b"\xff\x00"),
        ("tell", {"files": {"data": b"\x00\r\n"}}, b"\n\r\x00"),
        ("tell", {"content": "aé", "headers": {"content-type": "text/plain"}}, "éa".encode()),
        ("tell", {"json": {"k": 1}}, b'{"got":{"k":1}}'),
    ],
)
def test_predictions(served, path, sent, answer):
    for method in ("POST", "PUT"):
        reply = served.http.request(method, f"/predictions/{path}", **sent)
        assert (reply.content, "x-request-id" in reply.headers) == (answer, True)


def test_ping_and_errors(served):
    assert served.http.get("/ping").json() == {"status": "Healthy"}
    for path, item, code, kind in (
        ("none", 1, 404, "ModelNotFoundException"),
        ("m", "a", 400, "BadRequestException"),
        ("tell", "fail", 503, "InternalServerException"),
    ):
        reply = served.http.post(f"/predictions/{path}", json=item)
        assert (reply.status_code, reply.json()["code"], reply.json()["type"]) == (code, code, kind)


def test_text_models(served):
    question = {"input": "汤很香", "labels": ["好评", "差评"]}
    labels = served.http.post("/v1/zero-shot", json={"model": "utc", **question}).json()["data"][0][
        "labels"
    ]
    assert served.http.post("/predictions/utc", json=question).json() == labels
    rows = served.http.post("/v1/models/utc:predict", json={"instances": [question]}).json()
    assert rows == {"predictions": [labels]}
    options = {"max_tokens": 4, "temperature": 0}
    text = served.client.completions.create(model="tiny", prompt="The", **options).choices[0].text
    prompt = {
        "text_input": "The",
        "sampling_parameters": json.dumps(options),
        "exclude_input_in_output": True,
    }
    assert served.http.post("/predictions/org/tiny", json=prompt).text == text
    rows = served.http.post("/v1/models/org/tiny:predict", json={"instances": [prompt] * 2}).json()
    assert rows == {"predictions": [text] * 2}


@given(
    st.dictionaries(
        st.from_regex(r"\w{1,8}", fullmatch=True).filter(str.isascii), st.binary(), min_size=1
    )
)
def test_any_form_is_read_back(fields):
    request = httpx.Request("POST", "http://a", files=fields)
    found = read_fields(request.read(), request.headers["content-type"])
    assert {name: content for name, (content, _) in found.items()} == fields


def test_nan_is_a_number_and_no_string(served):
    headers = {"content-type": "application/json"}
    item = '[NaN,"NaN",-Infinity]'
    reply = served.http.post("/predictions/tell", content=item, headers=headers)
    assert reply.text == f'{{"got":{item}}}'
    reply = served.http.post("/v1/models/tell:predict", content=f'{{"instances":[{item}]}}')
    assert reply.text == f'{{"predictions":[{{"got":{item}}}]}}'
    reply = served.http.post("/v1/models/text:predict", content='{"instances":["a",NaN]}')
    assert "NaN and Infinity are numbers" in reply.json()["error"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/predictions/tell", [1]),
        ("/v1/models/tell:predict", {"instances": [1, 2]}),
        ("/v1/models/m:predict", {"instances": [[1, 2]]}),
    ],
)
def test_the_console_counts_each_request_once(served, path, body):
    before = served.http.get("/console/state").json()["totals"]["requests"]
    assert served.http.post(path, json=body).is_success
    assert served.http.get("/console/state").json()["totals"]["requests"] == before + 1


@pytest.mark.parametrize("path", ["/models/{}/invoke", "/invocations?model_name={}"])
def test_sagemakers_routes_are_torchserves_own(served, path):
    reply = served.http.post(path.format("tell"), json={"a": 1})
    assert reply.json() == {"got": {"a": 1}}
    assert served.http.post(path.format("none"), json=1).status_code == 404
    assert "must be one of" in served.http.post("/invocations", json=1).json()["message"]
