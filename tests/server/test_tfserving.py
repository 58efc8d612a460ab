"""TF Serving's folders and flags, and its own gRPC client."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import click
import numpy as np
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st
from skips import need_modules
from support import serving, wait_until

import inferry
from inferry.cli.serve import serve
from inferry.core.tensors import DTYPES, ColumnSpec, TensorSpec
from inferry.protocols.tfserving_grpc.tensors import TYPES, read_tensor, shape_message, write_tensor
from inferry.repository.tfserving.protos import message_class

ROWS = np.array([[1, 2], [3, 4]], np.float32)
CALL = "__import__('tfserving_client').{}(*arguments)"


@pytest.fixture(scope="module")
def tf():
    """Calls a function of tfserving_client, in a process of its own."""
    need_modules("tensorflow", "tensorflow_serving")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda name, *x: pool.submit(eval, CALL.format(name), {"arguments": x}).result()


def listing(tf, root, **labels):
    versions = {"specific": {"versions": [1, 2]}}
    text = tf(
        "model_list",
        {"name": "saved", "base_path": str(root / "export"), "model_platform": "tensorflow"},
        {"name": "echo", "base_path": str(root / "echo")},
        {
            "name": "times",
            "base_path": str(root / "graphs"),
            "model_version_policy": versions,
            "version_labels": labels,
        },
    )
    (root / "new").write_text(text)
    return (root / "new").rename(root / "models.config")


@pytest.fixture(scope="module")
def served(tf, tmp_path_factory):
    root = tmp_path_factory.mktemp("tfserving")
    tf("save", root / "export/00000123")
    for version in (1, 2, 3):
        zoo.onnx_model(root, "graphs", zoo.times(version, "N, 2"), version=version)
    config = "".join(
        zoo.tensor("input", x, x, [-1, -1], "optional: true")
        + zoo.tensor("output", f"{x}_out", x, [-1, -1])
        for x in zoo.DATATYPES
    )
    zoo.python(root, "echo", "echo", config)
    flags = ["--port=0", "--model_config_file_poll_wait_seconds=0.2", "--enable_batching"]
    with serving(f"--model_config_file={listing(tf, root, stable=1)}", *flags) as served:
        served.root = root
        served.call = lambda name, *arguments: tf(name, served.address("gRPC"), *arguments)
        yield served


def test_predict_runs_a_saved_model_that_has_no_config(served):
    spec, outputs = served.call("predict", {"name": "saved"}, {"x": ROWS})
    assert spec == {"name": "saved", "version": "123", "signature_name": "serving_default"}
    assert {x: outputs[x].tolist() for x in outputs} == {"y": [[3, 6], [9, 12]], "sum": [3, 7]}
    assert [*served.call("predict", {"name": "saved"}, {"x": ROWS}, ["sum"])[1]] == ["sum"]


def test_each_request_chooses_its_signature(served):
    asked = {"name": "saved", "signature_name": "shout"}
    spec, outputs = served.call("predict", asked, {"text": [b"ahoy", b"\xff"]})
    assert (spec["signature_name"], outputs["loud"].tolist()) == ("shout", [b"AHOY", b"\xff"])
    body = {"signature_name": "shout", "instances": ["a", "b"]}
    answer = served.http.post("/v1/models/saved/versions/123:predict", json=body).json()
    assert answer == {"predictions": ["A", "B"]}


def test_metadata_and_status(served):
    signatures = served.call("metadata", {"name": "saved"})
    page = served.http.get("/v1/models/saved/metadata").json()["metadata"]["signature_def"]
    assert signatures.keys() == page["signature_def"].keys() == {"serving_default", "shout"}
    x = signatures["serving_default"]["inputs"]["x"]
    assert (x["dtype"], x["tensor_shape"]) == ("DT_FLOAT", {"dim": [{"size": "-1"}, {"size": "2"}]})
    statuses = served.call("status", {"name": "times"})
    assert [(x["version"], x["state"]) for x in statuses] == [
        ("2", "AVAILABLE"),
        ("1", "AVAILABLE"),
    ]


def test_every_type_comes_back_as_it_went(served):
    arrays = {name: zoo.sample(name) for name in zoo.DATATYPES}
    # One value is sent in the field of its type, and stands for all. More are sent as bytes.
    padded = {name: (x[:1, 1:2], None, [2, 3]) for name, x in arrays.items()}
    repeated = {name: np.tile(x[:1, 1:2], (2, 3)) for name, x in arrays.items()}
    for sent, expected in ((arrays, arrays), (padded, repeated)):
        _, outputs = served.call("predict", {"name": "echo"}, sent)
        for name, array in expected.items():
            np.testing.assert_array_equal(outputs[f"{name}_out"], array, strict=True)


def shaped(*sizes, **fields):
    return {"tensor_shape": {"dim": [{"size": size} for size in sizes]}, **fields}


@pytest.mark.parametrize(
    ("spec", "inputs", "code", "words"),
    [
        ({"name": "none"}, {}, "NOT_FOUND", "no model 'none'"),
        ({}, {}, "INVALID_ARGUMENT", "model_spec.name"),
        ({"name": "times", "version": {"value": 3}}, {}, "NOT_FOUND", "1, 2, stable"),
        (
            {"name": "saved", "signature_name": "x"},
            {},
            "INVALID_ARGUMENT",
            "serving_default, shout",
        ),
        ({"name": "saved"}, {}, "INVALID_ARGUMENT", "'x' is missing"),
        ({"name": "saved"}, {"x": ROWS.astype(int)}, "INVALID_ARGUMENT", "must be FP32"),
        ({"name": "saved"}, {"x": ROWS[0]}, "INVALID_ARGUMENT", "send [1, 2]"),
        ({"name": "saved"}, {"x": shaped(-1, 2, dtype=1)}, "INVALID_ARGUMENT", "negative"),
        ({"name": "saved"}, {"x": shaped(1 << 29, 2, dtype=1)}, "RESOURCE_EXHAUSTED", "padded"),
        ({"name": "saved"}, {"x": shaped(*[1] * 99, dtype=1)}, "INVALID_ARGUMENT", "dimensions"),
        (
            {"name": "saved"},
            {"x": shaped(1, dtype=1, float_val=[1, 2])},
            "INVALID_ARGUMENT",
            "2 values",
        ),
        (
            {"name": "echo"},
            {"INT8": shaped(1, 1, dtype=6, int_val=[200])},
            "INVALID_ARGUMENT",
            "range",
        ),
    ],
)
def test_predict_refuses(served, spec, inputs, code, words):
    status, details = served.call("predict", spec, inputs)
    assert (status, words in details) == (code, True), details


@given(
    st.sampled_from(zoo.DATATYPES),
    st.lists(st.integers(-1, 3) | st.sampled_from([1 << 20, 1 << 62]), max_size=3),
    st.lists(st.integers(0, 1 << 17), max_size=4),
    st.binary(max_size=8),
)
def test_any_tensor_is_read_whole_or_refused(datatype, shape, numbers, content):
    number, field = TYPES[datatype]
    values = {field: [b"%d" % x if datatype == "BYTES" else x for x in numbers]}
    sizes = shape_message(shape).SerializeToString()
    tensor = message_class("Tensor")(
        dtype=number, tensor_shape=sizes, tensor_content=content, **values
    )
    try:
        array = read_tensor(TensorSpec("x", datatype, ()), tensor, 1000)
    except inferry.InvalidRequestError:
        return
    assert (array.dtype, list(array.shape)) == (DTYPES[datatype], shape)
    assert array.nbytes <= 1000 + 8 * len(numbers)


@pytest.mark.parametrize("column", ["FP64", "INT64", "BYTES"])
def test_a_tables_cells_are_read_in_the_type_that_they_were_sent_in(column):
    for datatype in zoo.DATATYPES:
        write_tensor(sent := zoo.sample(datatype), tensor := message_class("Tensor")())
        array = read_tensor(ColumnSpec("x", column, (-1, 3)), tensor, 1000)
        assert (array.dtype, array.tolist()) == (sent.dtype, sent.tolist())


def test_labels_follow_the_list_of_models(tf, served):
    def version_of(**spec):
        said, outputs = served.call("predict", {"name": "times", **spec}, {"x": ROWS})
        np.testing.assert_array_equal(outputs["y"], ROWS * int(said["version"]))
        return said["version"]

    assert [version_of(), version_of(version_label="stable")] == ["2", "1"]
    assert version_of(version={"value": 1}) == "1"
    listing(tf, served.root, stable=2)
    wait_until(lambda: version_of(version_label="stable") == "2", 120)
    assert served.metric("inferry_model_loads_total", model="times") == 2


def test_a_base_path_is_served_under_its_name_and_watched(tmp_path):
    def predictions():
        answer = served.http.post("/v1/models/m:predict", json={"instances": [[1] * 4]})
        return answer.json()["predictions"]

    base = zoo.onnx_model(tmp_path, "export", zoo.times(2), version=1700000000)
    with serving("--port=0", "--model_name", "m", f"--model_base_path={base}") as served:
        assert predictions() == [[2] * 4]
        zoo.onnx_model(tmp_path, "export", zoo.times(5), version=1700000001)
        wait_until(lambda: predictions() == [[5] * 4], 120)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], {"grpc_port": 8500, "http_port": 8501, "repository_poll_secs": 1}),
        (["--port=9000", "--rest_api_port", "9001"], {"grpc_port": 9000, "http_port": 9001}),
        (["--rest_api_port=0", "--host", "::1"], {"allow_http": False, "host": "::1"}),
        (["--file_system_poll_wait_seconds=0"], {"model_control_mode": "none"}),
        (["--tensorflow_intra_op_parallelism=3", "--ssl_config_file="], {"threads": 3}),
    ],
)
def test_flags_are_translated(words, expected, tmp_path):
    (tmp_path / "1").mkdir()
    with serve.make_context("serve", [f"--model_base_path={tmp_path}", *words]) as context:
        assert {name: context.params[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--port=9000"], "No such option"),
        (["--model_base_path={}", "--ssl_config_file=a"], "--tls-cert"),
        (["--model_base_path={}", "--model_name=../m"], "can't name a model"),
        (["--model_base_path={}/1"], "has no version"),
        (["--model_base_path=gs://bucket/m"], "--model-repository"),
        (["--model_config_file={}/models.config"], 'models.config:1:.*no field named "nme"'),
    ],
)
def test_wrong_flags_are_refused(words, complaint, tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "models.config").write_text("model_config_list { config { nme: 'm' } }")
    with pytest.raises((click.UsageError, inferry.LoadError), match=complaint):
        serve.make_context("serve", [each.format(tmp_path) for each in words])
