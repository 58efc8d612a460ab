"""A first axis is batched only if a config or a flag says so, or its rows prove independent."""

import numpy as np
import onnxruntime
import pytest
import tiny
import torch
import transformers
import zoo
from clients import inferry_serving

import inferry
from inferry.repository.building import BuildOptions
from inferry.repository.standalone import serve_runtime
from inferry.tools.check import check

pytestmark = pytest.mark.filterwarnings("ignore")


def exported(module, file, inputs, axes):
    file.parent.mkdir(parents=True, exist_ok=True)
    names = {"input_names": list(inputs), "output_names": ["y"]}
    dynamic = dict.fromkeys(inputs, axes) | {"y": {0: axes[0]}}
    arguments = tuple(inputs.values())
    torch.onnx.export(module.eval(), arguments, file, dynamo=False, dynamic_axes=dynamic, **names)
    return file


class First(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments):
        return self.inner(*arguments)[0]


def test_an_lstm_gets_its_whole_sequence(tmp_path):
    torch.manual_seed(0)
    lstm, root = First(torch.nn.LSTM(3, 5)), tmp_path / "models"
    file = exported(lstm, tmp_path / "lone.onnx", {"x": torch.ones(2, 1, 3)}, {0: "steps"})
    for name, config in (("bare", None), ("zero", 'backend: "onnxruntime" max_batch_size: 0')):
        (zoo.folder(root, name, config) / "1/model.onnx").write_bytes(file.read_bytes())
    x = np.random.default_rng(0).random((70, 1, 3), np.float32)
    [expected] = onnxruntime.InferenceSession(file).run(None, {"x": x})
    with inferry_serving(root, file) as clients:
        for name in ("bare", "zero", "lone"):
            np.testing.assert_allclose(clients.y(name, x), expected, atol=1e-6)
        assert all(each["threads"] for each in clients.raw.get("/v1/models").json()["data"])


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        ("(float[3,8,8] x) => (float[3,8,8] y) { y = Relu(x) }", "'x' is [3, 8, 8]"),
        ("(float[N,4] x) => (float[N,4] y) { y = Softmax<axis=0>(x) }", "depends on the rows"),
        ("(int64[N] x) => (int64[N] y) <int64 k = {0}> { y = CumSum(x, k) }", "depends on the"),
        ("(float[N,M] x) => (float[M,N] y) { y = Transpose(x) }", "one row for each row"),
        ("(float[N,4] x) => (float[N,4] y) { y = Sub(x, x) }", "all got one answer"),
        (
            "(float[N,M] x) => (float[N,7] y) <int64[2] k = {0,7}> { y = Reshape(x, k) }",
            "a trial on random inputs failed",
        ),
    ],
)
def test_check_says_why_a_model_is_not_batched(graph, cause, tmp_path):
    zoo.onnx_model(tmp_path / "models", "m", graph)
    for path in (tmp_path / "models", tmp_path / "models/m/1/model.onnx"):
        [verdict] = check(path, BuildOptions())
        [note] = verdict.findings
        assert (verdict.config.max_batch_size, note.is_error) == (0, False)
        assert cause in note.text


def test_whoever_asks_for_batching_or_for_none_gets_it(tmp_path):
    mixing = "(float[N,4] x) => (float[N,4] y) { y = Softmax<axis=0>(x) }"
    zoo.onnx_model(tmp_path, "asked", mixing, "dynamic_batching {}")
    zoo.onnx_model(tmp_path, "none", zoo.times(2), "max_batch_size: 0")
    assert [each.config.max_batch_size for each in check(tmp_path, BuildOptions())] == [4, 0]
    runtime = inferry.Runtime(tmp_path / "asked/1/model.onnx")
    assert [serve_runtime("m", runtime, size).max_batch_size for size in (None, 8)] == [0, 8]


def test_resnet_and_bert_batch_with_no_config(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, 8, 8], depths=[1] * 4)
    resnet = First(transformers.ResNetForImageClassification(config))
    bert = First(tiny.model("bert", "ForSequenceClassification"))
    ids = torch.ones(2, 5, dtype=torch.long)
    for file in (
        exported(
            resnet, tmp_path / "r.onnx", {"x": torch.ones(2, 3, 64, 64)}, {0: "n", 2: "h", 3: "w"}
        ),
        exported(bert, tmp_path / "b.onnx", {"ids": ids, "mask": ids + 0}, {0: "n", 1: "tokens"}),
    ):
        assert serve_runtime("m", inferry.Runtime(file)).max_batch_size == 64
