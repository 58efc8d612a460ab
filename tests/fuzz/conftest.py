from pathlib import Path

import joblib
import pictures
import pytest
import tiny
import tree_models
import zoo
from collector import collecting
from support import serving

PAIR = "(float[N, 2] a, int64[N] b) => (float[N, 2] y, int64[N] z) { y = Neg(a) z = Neg(b) }"
TEXT = "(string[N] text) => (string[N] same_bytes) { same_bytes = Identity(text) }"


@pytest.fixture(scope="package")
def whole_server(tmp_path_factory, llama):
    """Every kind of model, none of which fails by itself, behind every protocol."""
    folder = tmp_path_factory.mktemp("fuzz")
    (folder / "functions.py").write_text("def same(items):\n    return items\n")
    root, head = folder / "models", "ForSequenceClassification"
    zoo.onnx_model(root, "pair", PAIR)
    zoo.onnx_model(root, "text", TEXT)
    zoo.onnx_model(
        root,
        "free",
        zoo.times(1, "N, M"),
        "".join(zoo.tensor(*x, dims=[-1, -1]) for x in (("input", "x"), ("output", "y"))),
    )
    config = "".join(
        zoo.tensor("input", each, each, [-1], "optional: true")
        + zoo.tensor("output", f"{each}_out", each)
        for each in zoo.DATATYPES
    )
    zoo.python(root, "echo", "echo", f"max_batch_size: 2\n{config}")
    checkpoints = {
        "embed": tiny.model("bert", ""),
        "rerank": tiny.model("bert", head, num_labels=1),
        "nli": tiny.model("bert", head, id2label={0: "contradiction", 1: "entailment"}),
        "bart": tiny.model("bart", "ForSeq2SeqLM", max_position_embeddings=32),
    }
    models = [tiny.save(model, folder / name) for name, model in checkpoints.items()]
    models += [llama, f"{folder}/functions.py:same", Path(__file__).parents[1] / "data/utc"]
    pictures.save_seeing(folder / "eyes", "idefics3")
    pictures.save(folder / "labels")
    trees = tree_models.boosted("xgboost").fit(tree_models.CATEGORICAL, tree_models.CHURNED)
    tree_models.save(trees, root / "churn/1/model.ubj")
    joblib.dump(tree_models.pipeline(), folder / "pipeline.joblib")
    models += [folder / "eyes", folder / "labels", folder / "pipeline.joblib"]
    flags = ["--model-repository", root, "--spool", folder, "--trace-config", "rate=10"]
    with (
        (folder / "log").open("w") as log,
        collecting() as collector,
        serving(*models, *flags, "--otlp-traces-endpoint", collector.url, stderr=log) as served,
    ):
        served.folder = folder
        yield served


@pytest.fixture(scope="package")
def server_log(whole_server):
    with (whole_server.folder / "log").open() as log:
        yield log


@pytest.fixture(autouse=True)
def _no_new_traceback(request):
    log = "whole_server" in request.fixturenames and request.getfixturevalue("server_log")
    yield
    assert not log or "Traceback" not in (news := log.read()), news[-4000:]
