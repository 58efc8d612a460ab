"""Small models of a table, each trained by its own library."""

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

_random = np.random.default_rng(0)
X = _random.standard_normal((240, 4))
GAPS = np.where(_random.random(X.shape) < 0.2, np.nan, X)
TARGETS = {
    "two": (X[:, 0] + X[:, 1] > 0).astype(int),
    "three": X[:, :3].argmax(1),
    "number": X[:, 0] * 3 + X[:, 2],
}
FRAME = pd.DataFrame(
    {
        "age": GAPS[:, 0],
        "city": _random.choice(np.array(["Oslo", "Lima", "Pune", np.nan], object), len(X)),
        "plan": _random.choice([10, 20, 35], len(X)),
        "member": X[:, 1] > 0,
    }
)
CATEGORICAL = FRAME.astype({"city": "category", "plan": "category"})
CHURNED = ((FRAME.city == "Oslo") ^ (FRAME.plan == 20) | (FRAME.age > 1)).to_numpy(int)
LABELS = np.array(["stays", "leaves"])[CHURNED]


def boosted(library, kind="Classifier", **options):
    options = {"n_estimators": 6, "n_jobs": 1, **options}
    if library == "xgboost":
        return getattr(xgboost, f"XGB{kind}")(enable_categorical=True, **options)
    return getattr(lightgbm, f"LGBM{kind}")(verbose=-1, min_data_per_group=5, **options)


def save(model, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    getattr(model, "booster_", model).save_model(file)
    return file


def pipeline():
    """Its encoder refuses a city that it doesn't know."""
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    cities = make_pipeline(SimpleImputer(strategy="constant", fill_value="none"), OneHotEncoder())
    steps = [("n", numbers, ["age"]), ("c", cities, ["city"]), ("p", OneHotEncoder(), ["plan"])]
    columns = ColumnTransformer(steps, remainder="passthrough")
    return make_pipeline(columns, LogisticRegression()).fit(FRAME, LABELS)


def records(frame):
    """As JSON has them, with None for what is missing."""
    return frame.astype(object).where(frame.notna(), None).to_dict("records")
