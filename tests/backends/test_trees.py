"""XGBoost's, LightGBM's and scikit-learn's files in a `Runtime`, beside the libraries' answers."""

import json
import pickle
from pathlib import Path

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
import zoo
from numpy.testing import assert_allclose, assert_array_equal
from skl2onnx import to_onnx
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    ExtraTreesRegressor,
    HistGradientBoostingClassifier,
    IsolationForest,
    RandomForestClassifier,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.svm import LinearSVC
from tree_models import (
    CATEGORICAL,
    CHURNED,
    FRAME,
    GAPS,
    LABELS,
    TARGETS,
    X,
    boosted,
    pipeline,
    records,
    save,
)

import inferry
from inferry.backends import Entry, Format, ModelFile, Options, catalog
from inferry.backends.trees import ubjson
from inferry.repository.standalone import serve_runtime
from inferry.tools.tune import TuningJob, tune

SUFFIXES = {"xgboost": ".ubj", "lightgbm": ".txt"}
each_library = pytest.mark.parametrize("library", SUFFIXES)


def assert_same(results, model, rows, tolerance=0.0):
    assert results
    for method, actual in results.items():
        expected = getattr(model, method)(rows)
        assert actual.shape == expected.shape
        if expected.dtype.kind == "f":
            assert_allclose(actual, expected, rtol=tolerance)
        else:
            assert_array_equal(actual, expected)


def assert_same_both_ways(runtime, model, frame, tolerance=0.0):
    rows = records(frame)
    by_position = {"input": [list(row.values()) for row in rows]}
    by_name = {name: [row[name] for row in rows] for name in reversed(frame.columns)}
    for inputs in (by_position, by_name, dict(frame)):
        assert_same(runtime.infer(inputs), model, frame, tolerance)


def pickled(model, folder, **options):
    joblib.dump(model, folder / "model.joblib")
    return inferry.Runtime(folder / "model.joblib", **options)


@pytest.mark.parametrize(
    ("library", "name"),
    [("xgboost", "m.ubj"), ("xgboost", "m.json"), ("lightgbm", "m.txt"), ("lightgbm", "m.bst")],
)
@pytest.mark.parametrize("target", TARGETS)
def test_a_boosters_file_gives_its_librarys_answers(library, name, target, tmp_path):
    model = boosted(library, "Regressor" if target == "number" else "Classifier")
    save(model.fit(GAPS, TARGETS[target]), tmp_path / name)
    runtime = inferry.Runtime(tmp_path)
    assert runtime.backend == library
    results = runtime.infer({"input": GAPS})
    assert list(results) == ["predict", "predict_proba"][: 1 if target == "number" else 2]
    assert_same(results, model, GAPS)


@pytest.mark.parametrize(
    ("kind", "target", "options"),
    [
        ("Classifier", TARGETS["three"], {"objective": "multi:softmax"}),
        ("Classifier", TARGETS["two"], {"booster": "gblinear"}),
        ("Classifier", TARGETS["two"], {"booster": "dart", "rate_drop": 0.3}),
        ("Classifier", X[:, :3] > 0, {}),
        ("Regressor", X[:, :2], {}),
        ("Regressor", TARGETS["two"], {"objective": "binary:logistic"}),
    ],
)
def test_xgboosts_other_kinds_of_model(kind, target, options, tmp_path):
    model = boosted("xgboost", kind, **options).fit(X, target)
    results = inferry.Runtime(save(model, tmp_path / "m.ubj")).infer({"input": X})
    assert_same(results, model, X, 1e-6)


def test_early_stopping_counts_as_it_does_for_the_class_that_saved_the_file(tmp_path):
    model = boosted("xgboost", "Regressor", n_estimators=30, early_stopping_rounds=3)
    model.fit(X, TARGETS["number"], eval_set=[(X, -TARGETS["number"])], verbose=False)
    stopped, whole = model.predict(X), model.get_booster().inplace_predict(X)
    assert not np.allclose(stopped, whole)
    for saved, expected in ((model, stopped), (model.get_booster(), whole)):
        runtime = inferry.Runtime(save(saved, tmp_path / "m.json"))
        assert_array_equal(runtime.infer({"input": X})["predict"], expected)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@each_library
def test_a_booster_takes_categories_and_missing_values(library, tmp_path):
    model = boosted(library).fit(CATEGORICAL, CHURNED)
    file = save(model, tmp_path / f"m{SUFFIXES[library]}")
    assert_same_both_ways(inferry.Runtime(file), model, CATEGORICAL)
    assert_same_both_ways(pickled(model, tmp_path), model, CATEGORICAL)
    booster = model.get_booster() if library == "xgboost" else model.booster_
    assert_same_both_ways(pickled(booster, tmp_path), model, CATEGORICAL)


def scaling_age():
    columns = ColumnTransformer([("n", StandardScaler(), ["age"])], remainder="passthrough")
    return columns.set_output(transform="pandas")


WRAPPERS = {
    "search": lambda model: GridSearchCV(model, {"max_depth": [3]}, cv=2),
    "calibration": lambda model: CalibratedClassifierCV(model, cv=2),
    "pipeline": lambda model: make_pipeline(scaling_age(), model),
}


@each_library
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_booster_inside_another_estimator_takes_its_categories(library, wrapper, tmp_path):
    frame = CATEGORICAL.assign(plan=FRAME.plan.astype("int32").astype("category"))
    model = WRAPPERS[wrapper](boosted(library)).fit(frame, CHURNED)
    assert_same_both_ways(pickled(model, tmp_path), model, frame, 1e-12)


def test_a_booster_for_each_target_takes_its_categories(tmp_path):
    model = MultiOutputRegressor(boosted("lightgbm", "Regressor")).fit(CATEGORICAL, X[:, :2])
    assert_same_both_ways(pickled(model, tmp_path), model, CATEGORICAL)


def one_hot():
    return make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression())


@pytest.mark.parametrize("library", [*SUFFIXES, "sklearn"])
def test_ids_that_a_float_would_round_stay_apart(library, tmp_path):
    frame = pd.DataFrame({"id": FRAME.plan + 2**60}, dtype="category")
    model = (boosted(library) if library in SUFFIXES else one_hot()).fit(frame, FRAME.plan == 20)
    runtime = pickled(model, tmp_path)
    assert_same_both_ways(runtime, model, frame, 1e-12)
    ids = [str(2**60 + 10), str(2**60 + 20)]
    assert_array_equal(runtime.infer({"id": ids})["predict"], [0, 1])
    with pytest.raises(inferry.InvalidRequestError, match="as an integer or as text"):
        runtime.infer({"id": [2.0**60]})


@pytest.mark.parametrize("gap", [np.nan, None])
def test_an_encoder_of_booleans_with_gaps(gap, tmp_path):
    frame = FRAME[["member"]].astype(object).where(FRAME.age.notna(), gap)
    model = one_hot().fit(frame, CHURNED)
    assert_same_both_ways(pickled(model, tmp_path), model, frame, 1e-12)


def test_pandas_own_null_is_a_missing_value(tmp_path):
    frame = CATEGORICAL.assign(member=FRAME.member.astype("boolean").where(FRAME.age > 0))
    model = boosted("xgboost").fit(frame, CHURNED)
    given = dict(frame.astype({"city": "string"}))
    assert_same(pickled(model, tmp_path).infer(given), model, frame)


def test_an_imputer_may_add_columns(tmp_path):
    columns = ColumnTransformer([("c", OneHotEncoder(), [-1])], remainder="passthrough")
    model = make_pipeline(SimpleImputer(add_indicator=True), columns, Ridge()).fit(GAPS, CHURNED)
    assert_same(pickled(model, tmp_path).infer({"input": GAPS}), model, GAPS, 1e-12)


def test_an_unknown_category_is_missing_to_lightgbm_and_an_error_to_xgboost(tmp_path):
    frame = CATEGORICAL.head(1).assign(city=pd.Categorical(["Bern"]))
    model = boosted("lightgbm").fit(CATEGORICAL, CHURNED)
    assert_same(inferry.Runtime(save(model, tmp_path / "m.txt")).infer(dict(frame)), model, frame)
    runtime = inferry.Runtime(
        save(boosted("xgboost").fit(CATEGORICAL, CHURNED), tmp_path / "m.ubj")
    )
    with pytest.raises(inferry.InvalidRequestError, match=r"'city' holds 'Bern'.*'Lima', 'Oslo'"):
        runtime.infer(dict(frame))


def test_categories_that_a_file_cant_place_are_codes_until_they_are_declared(tmp_path, caplog):
    frame = CATEGORICAL.assign(city=CATEGORICAL.city.cat.as_ordered())
    model = boosted("lightgbm").fit(frame, CHURNED)
    file = save(model, tmp_path / "m.txt")
    with pytest.raises(inferry.InvalidRequestError, match="isn't a number"):
        inferry.Runtime(file).infer(dict(frame))
    assert "doesn't tell which" in caplog.text
    assert_same_both_ways(inferry.Runtime(file, inputs=[("city", "BYTES", [-1, 1])]), model, frame)


@each_library
def test_categories_beyond_ascii_are_right_or_are_asked_for_as_codes(library, tmp_path, caplog):
    frame = pd.DataFrame({"city": CATEGORICAL.city.cat.rename_categories(["Åre", "東京", "Pune"])})
    model = boosted(library).fit(frame, FRAME.city == "Oslo")
    runtime = inferry.Runtime(save(model, tmp_path / f"m{SUFFIXES[library]}"))
    codes = frame.city.cat.codes.replace(-1, np.nan)
    results = runtime.infer({"city": codes if "garbles" in caplog.text else frame.city})
    assert_array_equal(results["predict"], FRAME.city == "Oslo")


@pytest.mark.parametrize(
    ("model", "target", "methods"),
    [
        (RandomForestClassifier(5, n_jobs=-1), LABELS, ["predict", "predict_proba"]),
        (RandomForestClassifier(5), X[:, :2] > 0, ["predict"]),
        (LinearSVC(), TARGETS["three"], ["predict", "decision_function"]),
        (Ridge(), X[:, :2], ["predict"]),
        (IsolationForest(n_estimators=5), None, ["predict", "decision_function"]),
        (PCA(2), None, ["transform"]),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_estimators_outputs_are_its_methods(model, target, methods, tmp_path):
    runtime = pickled(model.fit(X, target), tmp_path)
    results = runtime.infer({"input": X})
    assert list(results) == methods
    assert all(spec.fits(results[spec.name].shape) for spec in runtime.outputs)
    assert_same(results, model, X, 1e-12)


@pytest.mark.parametrize("kind", [RandomForestClassifier, ExtraTreesRegressor])
def test_a_forest_gives_the_same_bits_as_by_itself(kind, tmp_path):
    model = kind(9, max_depth=3).fit(X, TARGETS["three"])
    assert_same(pickled(model, tmp_path).infer({"input": X}), model, X)
    with pytest.raises(inferry.InvalidRequestError, match="infinity"):
        pickled(model, tmp_path).infer({"input": [[np.inf] * 4]})


def test_a_pipelines_encoders_tell_which_columns_hold_strings(tmp_path):
    search = GridSearchCV(pipeline(), {"logisticregression__C": [1]}, cv=2).fit(FRAME, LABELS)
    forest = HistGradientBoostingClassifier(max_iter=4).fit(CATEGORICAL, LABELS)
    for model, frame in ((pipeline(), FRAME), (search, FRAME), (forest, CATEGORICAL)):
        runtime = pickled(model, tmp_path)
        types = [spec.datatype for spec in runtime.inputs]
        assert types == ["BYTES", "FP64", "BYTES", "FP64", "FP64"]
        assert_same_both_ways(runtime, model, frame, 1e-12)


def test_a_pipeline_of_an_array_with_strings(tmp_path):
    rows = FRAME[["city", "plan"]].dropna().to_numpy(object)
    columns = ColumnTransformer([("c", OrdinalEncoder(), [0])], remainder="passthrough")
    model = make_pipeline(columns, boosted("xgboost")).fit(rows, rows[:, 0] == "Oslo")
    assert_same(pickled(model, tmp_path).infer({"input": rows.tolist()}), model, rows)


def test_text_alone_or_beside_a_column_that_is_dropped(tmp_path):
    frame = pd.DataFrame({"id": ["a", "b", "c"], "text": ["fine ferry", "late", "ferry, läte"]})
    words = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(frame.text, [1, 0, 0])
    assert_same(pickled(words, tmp_path).infer({"text": frame.text}), words, frame.text)
    columns = ColumnTransformer([("t", TfidfVectorizer(), "text")])
    model = make_pipeline(columns, LogisticRegression()).fit(frame, [1, 0, 0])
    runtime = pickled(model, tmp_path)
    assert_same_both_ways(runtime, model, frame)
    assert_same(runtime.infer({"text": frame.text}), model, frame)


def test_a_column_of_strings_that_no_encoder_shows_can_be_declared(tmp_path):
    frame = FRAME[["city"]].fillna("none")
    model = make_pipeline(FunctionTransformer(), OrdinalEncoder(), Ridge()).fit(frame, CHURNED)
    with pytest.raises(inferry.InvalidRequestError, match=r"'city' holds .* isn't a number"):
        pickled(model, tmp_path).infer(dict(frame))
    runtime = pickled(model, tmp_path, inputs=[("city", "BYTES", [-1, 1])])
    assert_same_both_ways(runtime, model, frame)


def test_a_step_that_looks_across_rows_isnt_batched(tmp_path):
    across = make_pipeline(FunctionTransformer(np.cumsum, kw_args={"axis": 0}), Ridge())
    for model, batches in ((Ridge(), True), (across, False)):
        runtime = pickled(model.fit(X, TARGETS["number"]), tmp_path)
        assert bool(serve_runtime("m", runtime).max_batch_size) == batches


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({}, "either whole rows"),
        ({"input": [[1, "Oslo", 10, 0]], "age": [1]}, "either whole rows"),
        ({"input": [[1, "Oslo", 10]]}, r"must have \[-1, 4\]"),
        ({"input": [["old", "Oslo", 10, 0]]}, "'age' holds 'old', which isn't a number"),
        ({"input": [[1, 2, 10, 0]]}, "'city' holds 2, which isn't a string"),
        ({"input": [[1, b"\xfe", 10, 0]]}, "aren't UTF-8"),
        ({"input": [[1, "Bern", 10, 0]]}, "unknown categories.*Bern"),
        ({"input": [[1, "Oslo", 10, None]]}, "NaN"),
        ({"age": [1], "city": ["Oslo"]}, r"needs the columns \['plan', 'member'\]"),
        ({"age": [1, 2], "city": ["Oslo"], "plan": [10], "member": [0]}, "same number of rows"),
    ],
)
def test_bad_rows_are_the_callers_fault(inputs, words, tmp_path):
    with pytest.raises(inferry.InvalidRequestError, match=words):
        pickled(pipeline(), tmp_path).infer(inputs)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["model.pkl", "model.ubj", "model.bst", "model.json", "model"])
def test_a_pickle_runs_only_if_it_is_named_and_its_name_says_so(name, tmp_path):
    (file := tmp_path / name).write_bytes(pickle.dumps(Touches(sign := tmp_path / "ran")))
    tries = [(tmp_path, True), (file, False), *[(file, True)] * (name != "model.pkl")]
    for path, is_allowed in tries:
        with pytest.raises(inferry.LoadError):
            inferry.Runtime(path, allow_pickle=is_allowed)
    assert not sign.exists()
    with pytest.raises(inferry.LoadError, match="holds a NoneType"):
        inferry.Runtime(file.rename(tmp_path / "trusted.pkl"))
    assert sign.exists()


@pytest.mark.parametrize(("name", "compress"), [("m.joblib", 3), ("m.pkl.gz", 0), ("m.pkl", "xz")])
def test_a_compressed_pickle(name, compress, tmp_path, caplog):
    joblib.dump(model := Ridge().fit(X, X[:, 0]), tmp_path / name, compress)
    assert_same(inferry.Runtime(tmp_path / name).infer({"input": X}), model, X)
    assert "runs whatever code it holds" in caplog.text


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"cno_such_module\nModel\n.", "needs code that isn't here"),
        (pickle.dumps(Ridge()), "fit it"),
    ],
)
def test_a_pickle_that_cant_serve(content, words, tmp_path):
    (tmp_path / "m.pkl").write_bytes(content)
    with pytest.raises(inferry.LoadError, match=words):
        inferry.Runtime(tmp_path / "m.pkl")


@pytest.mark.parametrize("name", ["m.ubj", "m.json", "m.txt"])
def test_a_file_that_is_cut_off_is_refused(name, tmp_path):
    model = boosted("lightgbm" if name == "m.txt" else "xgboost").fit(CATEGORICAL, CHURNED)
    content = (file := save(model, tmp_path / name)).read_bytes()
    for size in [*range(20, len(content) - 4, 97), len(content) - 5]:
        file.write_bytes(content[:size])
        with pytest.raises(inferry.LoadError, match="cut off"):
            inferry.Runtime(file)


@pytest.mark.parametrize("name", ["m.bst", "m.ubj", "m.json", "m.txt", "m.pkl"])
@pytest.mark.parametrize("content", [b"", b"\n", b"\xef\xbb\xbf "])
def test_a_blank_file_is_refused(name, content, tmp_path):
    (file := tmp_path / name).write_bytes(content)
    with pytest.raises(inferry.LoadError, match=name):
        inferry.Runtime(file)


def test_only_all_of_a_ubjson_file_is_read():
    model = xgboost.train({}, xgboost.DMatrix(X[:4], X[:4, 0]), 1)
    content, expected = bytes(model.save_raw("ubj")), json.loads(model.save_raw("json"))
    assert ubjson.decode(content)["learner"]["objective"] == expected["learner"]["objective"]
    for size in range(len(content)):
        with pytest.raises(ValueError):  # noqa: PT011 - NumPy words some of them
            ubjson.decode(content[:size])


@pytest.mark.parametrize("name", ["m.json", "m.txt"])
def test_a_file_that_windows_has_saved_again(name, tmp_path):
    model = boosted("lightgbm" if name == "m.txt" else "xgboost").fit(CATEGORICAL, CHURNED)
    file = save(model, tmp_path / name)
    file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert_same_both_ways(inferry.Runtime(file), model, CATEGORICAL)


def test_xgboosts_json_with_its_keys_in_another_order(tmp_path):
    file = save(model := boosted("xgboost").fit(X, TARGETS["two"]), tmp_path / "m.json")
    file.write_text(json.dumps(dict(reversed(json.loads(file.read_text()).items())), indent=2))
    assert_same(inferry.Runtime(file).infer({"input": X}), model, X)


def test_a_lightgbm_booster_with_an_objective_of_its_own(tmp_path):
    options = {"objective": lambda y, data: (y - data.get_label(), np.ones(len(y))), "verbose": -1}
    model = lightgbm.train(options | {"num_threads": 1}, lightgbm.Dataset(X, X[:, 0]), 2)
    assert_same(inferry.Runtime(save(model, tmp_path / "m.txt")).infer({"input": X}), model, X)


def test_another_packages_backend_for_unknown_files_still_gets_these(monkeypatch, tmp_path):
    added = Entry("own", "own:Own", [Format.OTHER], {"cpu": ()})
    monkeypatch.setattr(catalog, "_added", lambda: [added])
    file = ModelFile(Format.XGBOOST, tmp_path / "m.ubj")
    chosen = [catalog.choose(name, file, Options()).name for name in (None, "own", "xgboost")]
    assert chosen == ["own", "own", "xgboost"]


def test_a_tree_model_can_be_tuned(tmp_path):
    file = save(boosted("xgboost").fit(CATEGORICAL, CHURNED), tmp_path / "m.ubj")
    assert tune(TuningJob(file, threads=[1], seconds=0.01)).tuning.backend == "xgboost"


def exported(model, folder):
    (folder / "m.onnx").write_bytes(to_onnx(model, X[:1].astype(np.float32)).SerializeToString())
    return inferry.Runtime(folder / "m.onnx")


@pytest.mark.parametrize("target", [TARGETS["three"], np.array(["z", "é", "B"])[TARGETS["three"]]])
def test_zipmap_gives_a_column_for_each_class(target, tmp_path):
    runtime = exported(model := LogisticRegression().fit(X, target), tmp_path)
    assert runtime.outputs[1][:3] == ("output_probability", "FP32", (-1, 3))
    results = runtime.infer({"X": X})
    assert_array_equal(results["output_label"], model.predict(X))
    assert_allclose(results["output_probability"], model.predict_proba(X), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*zipmap")
def test_a_sequence_of_targets_gives_an_output_for_each(tmp_path):
    targets = np.column_stack([TARGETS["two"], TARGETS["three"]])
    model = MultiOutputClassifier(LogisticRegression()).fit(X, targets)
    runtime = exported(model, tmp_path)
    assert [spec.shape for spec in runtime.outputs[1:]] == [(-1, 2), (-1, 3)]
    results = runtime.infer({"X": X})
    for index, expected in enumerate(model.predict_proba(X)):
        assert_allclose(results[f"probabilities.{index}"], expected, atol=1e-5)


def test_any_other_sequence_is_stacked_if_its_shapes_agree(tmp_path):
    text = "(float[N, 4] x, int64 size) => (seq(float[M, 4]) y) { y = SplitToSequence(x, size) }"
    runtime = inferry.Runtime(zoo.graph(tmp_path / "m.onnx", text))
    rows = X[:6].astype(np.float32)
    assert_array_equal(runtime.infer({"x": rows, "size": 2})["y"], rows.reshape(3, 2, 4))
    with pytest.raises(inferry.InferryError, match="differ in shape"):
        runtime.infer({"x": rows, "size": 4})
