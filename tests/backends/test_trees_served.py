"""Models of tables in a server: their rows on each route, FIL's configs, and pickles' guard."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import xgboost
import zoo
from clients import inferry_serving
from numpy.testing import assert_allclose, assert_array_equal
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from tree_models import (
    CATEGORICAL,
    CHURNED,
    FRAME,
    GAPS,
    TARGETS,
    boosted,
    pipeline,
    records,
    save,
)

from inferry.repository.building import BuildOptions
from inferry.tools.check import check

ROWS = GAPS[:20].astype(np.float32)
MODELS = {
    "pipeline": pipeline(),
    "xgb": boosted("xgboost").fit(CATEGORICAL, CHURNED),
    "lgb": boosted("lightgbm").fit(CATEGORICAL, CHURNED),
}
TWO = boosted("xgboost").fit(GAPS, TARGETS["two"])
THREE = boosted("lightgbm").fit(GAPS, TARGETS["three"])
FOREST = make_pipeline(SimpleImputer(), RandomForestClassifier(3, max_depth=3, random_state=0))
FOREST.fit(GAPS, TARGETS["three"])
each_model = pytest.mark.parametrize("name", MODELS)


def fil(dims, rows=(4,), batch=32768, **parameters):
    return (
        f'backend: "fil" max_batch_size: {batch} instance_group [{{ kind: KIND_AUTO }}]'
        + zoo.tensor("input", "input__0", dims=rows)
        + zoo.tensor("output", "output__0", dims=dims)
        + zoo.parameters(**parameters)
    )


XGB, LGB = {"model_type": "xgboost_json"}, {"model_type": "lightgbm"}
SECOND = TWO.predict_proba(ROWS)[:, 1:]
FILS = {
    "class": (fil([1], **XGB, output_class="true", algo="ALGO_AUTO"), SECOND > 0.5),
    "threshold": (fil([1], **XGB, is_classifier="true", threshold=0.2), SECOND > 0.2),
    "both": (fil([2], **XGB, output_class="true", predict_proba="true"), TWO.predict_proba(ROWS)),
    "second": (fil([1], **XGB, output_class="false", predict_proba="true"), SECOND),
    "unbatched": (fil([-1, 1], [-1, 4], 0, **XGB, output_class="false"), SECOND),
    "index": (fil([1], **LGB, output_class="true", cpu_nthread=-1), THREE.predict(ROWS)[:, None]),
    "three": (
        fil([3], **LGB, output_class="true", predict_proba="true"),
        THREE.predict_proba(ROWS),
    ),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("trees")
    joblib.dump(MODELS["pipeline"], zoo.folder(root, "pipeline") / "1/model.joblib")
    save(MODELS["xgb"], root / "xgb/1/model.json")
    shap = fil([1], **XGB, output_class="false") + zoo.tensor("output", "treeshap_output", dims=[5])
    for name, config in {**{name: each[0] for name, each in FILS.items()}, "shap": shap}.items():
        save(TWO, zoo.folder(root, name, config) / "1/xgboost.json")
        save(THREE, root / name / "1/model.txt")
    config = "max_batch_size: 64 dynamic_batching { max_queue_delay_microseconds: 300000 }"
    config += zoo.tensor("output", "predict", "BYTES", [1])
    shutil.copy(root / "pipeline/1/model.joblib", zoo.folder(root, "patient", config) / "1")
    shutil.copytree(root / "pipeline", root / "unnamed")
    onnx = to_onnx(FOREST, ROWS[:1]).SerializeToString()
    (zoo.folder(root, "zipmap") / "1/model.onnx").write_bytes(onnx)
    return root


@pytest.fixture(scope="module")
def server(root, tmp_path_factory):
    lone = save(MODELS["lgb"], tmp_path_factory.mktemp("lone") / "lgb.txt")
    flags = ["--model-control-mode=explicit", "--load-model=*", "--exit-on-error=false"]
    flags += ["--allow-pickle", "pipeline", "--allow-pickle", "patient"]
    with inferry_serving(root, lone, *flags) as clients:
        yield clients


def assert_right(name, answers, count=20):
    frame = (FRAME if name == "pipeline" else CATEGORICAL).head(count)
    assert_array_equal(np.ravel(answers["predict"]), MODELS[name].predict(frame))
    expected = MODELS[name].predict_proba(frame)
    assert_allclose(np.reshape(answers["predict_proba"], (-1, 2)), expected, rtol=1e-12)


def post(server, path, body):
    """Unlike httpx's own JSON, this writes NaN."""
    headers = {"content-type": "application/json"}
    return server.raw.post(path, content=json.dumps(body), headers=headers)


def answer(server, path, body):
    reply = post(server, path, body)
    assert reply.status_code == 200, reply.text
    return reply.json()


@each_model
def test_tf_servings_instances_by_name_or_position(server, name):
    named, path = records(FRAME.head(20)), f"/v1/models/{name}:predict"
    with_nan = FRAME.head(20).to_numpy(object).tolist()
    for rows in (named, [list(row.values()) for row in named], with_nan):
        predictions = answer(server, path, {"instances": rows})["predictions"]
        assert_right(name, {key: [row[key] for row in predictions] for key in predictions[0]})
    columns = {key: [row[key] for row in named] for key in FRAME}
    assert_right(name, answer(server, path, {"inputs": columns})["outputs"])


@each_model
def test_torchserves_route_takes_one_row_or_many(server, name):
    named, path = records(FRAME.head(20)), f"/predictions/{name}"
    for row in (named[0], list(named[0].values())):
        result = answer(server, path, row)
        assert np.shape(result["predict_proba"]) == (2,)
        assert_right(name, result, 1)
    assert_right(name, answer(server, path, [list(row.values()) for row in named]))


@each_model
def test_kserves_json_takes_each_column_in_a_type_of_its_own(server, name):
    named = records(FRAME.head(20))
    types = {"age": "FP64", "city": "BYTES", "plan": "INT64", "member": "BOOL"}
    for shape in ([20], [20, 1]):
        inputs = [
            {"name": key, "datatype": kind, "shape": shape, "data": [row[key] for row in named]}
            for key, kind in types.items()
        ]
        outputs = answer(server, f"/v2/models/{name}/infer", {"inputs": inputs})["outputs"]
        assert_right(name, {each["name"]: each["data"] for each in outputs})


@each_model
@pytest.mark.parametrize("over", ["grpc", "http"])
def test_tritons_client_sends_binary_columns_or_rows_of_text(server, name, over):
    frame = FRAME.head(20)
    columns = {key: frame[[key]].to_numpy() for key in frame}
    columns["city"] = np.where(frame[["city"]].isna(), b"\xff", frame[["city"]].to_numpy(object))
    rows = np.hstack([each.astype(object) for each in columns.values()])
    for inputs in (columns, {"input": rows}):
        result = server.infer(name, inputs, over)
        labels = result.as_numpy("predict").astype(str if name == "pipeline" else int)
        assert_right(name, {"predict": labels, "predict_proba": result.as_numpy("predict_proba")})


def test_a_bad_row_fails_alone_in_its_batch(server):
    rows = records(FRAME.head(12))
    rows[3]["city"], rows[8]["member"] = "Bern", None

    def ask(row):
        return post(server, "/v1/models/patient:predict", {"instances": [row]})

    with ThreadPoolExecutor(len(rows)) as pool:
        replies = list(pool.map(ask, rows))
    assert {i: r.status_code for i, r in enumerate(replies) if r.is_error} == {3: 400, 8: 400}
    assert "Bern" in replies[3].text
    expected = np.delete(MODELS["pipeline"].predict(FRAME.head(12)), [3, 8])
    assert [r.json()["predictions"][0][0] for r in replies if r.is_success] == expected.tolist()
    stats = server.raw.get("/v2/models/patient/stats").json()["model_stats"][0]
    assert stats["execution_count"] < stats["inference_count"] == 10


def test_a_request_of_many_rows(server):
    rows = [list(row.values()) for row in records(FRAME)] * 30
    outputs = answer(server, "/v1/models/xgb:predict", {"inputs": rows})["outputs"]
    assert outputs["predict"] == MODELS["xgb"].predict(CATEGORICAL).tolist() * 30


@pytest.mark.parametrize("name", FILS)
def test_a_fil_config(server, name):
    actual = server.infer(name, {"input__0": ROWS}).as_numpy("output__0")
    assert_array_equal(actual, FILS[name][1].astype(np.float32), strict=True)


def test_fils_shap_values(server):
    expected = TWO.get_booster().predict(xgboost.DMatrix(ROWS), pred_contribs=True)
    actual = server.infer("shap", {"input__0": ROWS}).as_numpy("treeshap_output")
    assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("config", "mend"),
    [
        (fil([1], model_type="treelite_checkpoint"), "model that it was made from"),
        (fil([1], model_type="catboost"), "Write one of xgboost_ubj"),
        (fil([1], [7], **XGB), "Write dims: [4]"),
        (fil([3], **XGB, predict_proba="true"), "Write dims: [2]"),
        (fil([1], **XGB, threshold="high"), "threshold is a number"),
    ],
)
def test_a_wrong_fil_config_is_told_its_mend(config, mend, tmp_path):
    save(TWO, zoo.folder(tmp_path, "m", config) / "1/xgboost.json")
    (verdict,) = check(tmp_path, BuildOptions())
    assert any(each.is_error and mend in each.text for each in verdict.findings)


def test_an_onnx_model_with_zipmap_is_batched_and_takes_null(server):
    assert server.raw.get("/v2/models/zipmap/config").json()["max_batch_size"] > 1
    rows = np.where(np.isnan(ROWS), None, ROWS).tolist()
    predictions = answer(server, "/v1/models/zipmap:predict", {"instances": rows})["predictions"]
    assert [row["output_label"] for row in predictions] == FOREST.predict(ROWS).tolist()
    actual = [row["output_probability"] for row in predictions]
    assert_allclose(actual, FOREST.predict_proba(ROWS), atol=1e-6)


def test_no_client_can_load_a_pickle_that_the_operator_didnt_name(server):
    assert not server.http.is_model_ready("unnamed")
    config = {"backend": "sklearn", "default_model_filename": "model.joblib"}
    for parameters in ({}, {"config": json.dumps(config)}):
        reply = post(server, "/v2/repository/models/unnamed/load", {"parameters": parameters})
        assert "start with --allow-pickle unnamed" in reply.json()["error"]


@pytest.mark.parametrize("name", ["xgb", "pipeline", "zipmap", "both"])
def test_a_completed_config_can_be_sent_back(server, name):
    config = server.http.get_model_config(name)
    server.http.load_model(name, config=json.dumps(config))
    assert server.http.get_model_config(name) == config
