"""XGBoost and LightGBM follow a file's indices blindly, so a wrong one must be refused first."""

import json
import warnings
from contextlib import suppress
from functools import cache

import hypothesis.strategies as st
import numpy as np
import pytest
import xgboost
from fuzz.noise import fuzzing, spoiled_bytes, spoiled_json, spoiled_words
from hypothesis import given
from tree_models import CATEGORICAL, CHURNED, GAPS, TARGETS, X, boosted

import inferry

ROWS = GAPS[:40]
CELLS = CATEGORICAL[:40].astype(object).to_numpy()


@cache
def good_files():
    """Each kind of tree, with the rows that it takes."""
    small, files = {"n_estimators": 2, "max_depth": 2}, []
    pruned = {"tree_method": "exact", "gamma": 60, "max_depth": 3, "n_estimators": 1}
    vectors = xgboost.XGBRegressor(multi_strategy="multi_output_tree", **small)
    for model, rows in (
        (boosted("xgboost", **small).fit(CATEGORICAL, CHURNED), CELLS),
        (boosted("xgboost", booster="dart", **small).fit(X, TARGETS["three"]), ROWS),
        (xgboost.XGBClassifier(booster="gblinear", n_estimators=1).fit(X, TARGETS["three"]), ROWS),
        (xgboost.XGBRegressor(**pruned).fit(X, 3 * X[:, 0] * X[:, 1]), ROWS),
        (vectors.fit(X, X[:, :2]), ROWS),
    ):
        files += [(bytes(model.get_booster().save_raw(kind)), rows) for kind in ("json", "ubj")]
    for model, rows in (
        (boosted("lightgbm", **small).fit(CATEGORICAL, CHURNED), CELLS),
        (boosted("lightgbm", **small).fit(X, TARGETS["three"]), ROWS),
        (boosted("lightgbm", "Regressor", linear_tree=True, **small).fit(X, X[:, 0]), ROWS),
        (boosted("lightgbm", "Regressor", min_child_samples=500).fit(X, X[:, 0]), ROWS),
    ):
        files.append((model.booster_.model_to_string().encode(), rows))
    return files


def predict(file, content, rows):
    file.write_bytes(content)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return inferry.Runtime(file).infer({"input": rows})["predict"]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("trees") / "model.bst"


def test_the_files_are_good_until_they_are_spoiled(file):
    for content, rows in good_files():
        assert np.isfinite(predict(file, content, rows)).all()


def spoiled(content):
    if content.startswith(b"{L"):
        return spoiled_bytes(content) | with_a_byte_changed(content)
    if content.startswith(b"{"):
        return spoiled_words(content) | spoiled_json(json.loads(content))
    trees, mark, rest = content.partition(b"end of trees")
    in_trees = (spoiled_words(trees) | spoiled_bytes(trees)).map(lambda x: x + mark + rest)
    return in_trees | spoiled_words(content)


@st.composite
def with_a_byte_changed(draw, content):
    place = draw(st.integers(0, len(content) - 1))
    byte = draw(st.sampled_from([0, 1, 2, 9, 127, 255]))
    return content[:place] + bytes([byte]) + content[place + 1 :]


@fuzzing(300)
@given(st.data())
def test_a_spoiled_file_gives_an_answer_for_each_row_or_is_refused(file, data):
    content, rows = good_files()[data.draw(st.integers(0, len(good_files()) - 1))]
    with suppress(inferry.LoadError, inferry.InvalidRequestError):
        assert len(predict(file, data.draw(spoiled(content)), rows)) == len(rows)
