"""Checking a model's counts and indices before its library sees them.

XGBoost and LightGBM follow them unchecked, so a wrong one would end the process, or send it round a
tree for ever. Thresholds and leaves' values can't be checked.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from inferry.backends.formats import damaged
from inferry.backends.trees import ubjson
from inferry.core.tensors import Array

Fields = dict[str, Any]

_MOST_FEATURES = 1 << 25
_MOST_OUTPUTS = 1 << 20
_MOST_CATEGORIES = 1 << 24  # XGBoost's own limit, since a code is a float32
_BY_NODE = ("right_children", "parents", "split_indices", "split_conditions", "default_left")
_STATISTICS = ("base_weights", "loss_changes", "sum_hessian")


def check_xgboost(path: Path, content: bytes) -> None:
    """`content` is JSON or UBJSON."""
    with _refusing(path, "an XGBoost model"):
        if content.startswith(b"{L"):
            document = ubjson.decode(content)
        else:
            document = json.loads(content.decode(errors="surrogateescape"), object_hook=_compact)
        learner = document.get("Model", document)["learner"]
        sizes, booster = learner["learner_model_param"], learner["gradient_booster"]
        features = _count(sizes["num_feature"], _MOST_FEATURES)
        outputs = max(_count(sizes.get(x, 1), _MOST_OUTPUTS) for x in ("num_class", "num_target"))
        if booster["name"] == "gblinear":
            _require(len(booster["model"]["weights"]) == (features + 1) * max(outputs, 1))
            return
        model = booster.get("gbtree", booster)["model"]
        _check_forest(model, features, max(outputs, 1))
        _require(len(booster.get("weight_drop", model["trees"])) == len(model["trees"]))


def check_lightgbm(path: Path, text: str) -> None:
    with _refusing(path, "a LightGBM model"):
        trees, _, rest = text.partition("\nend of trees")
        _require("\nend of parameters" in rest and "\0" not in text)
        head, *blocks = map(_entries, re.split(r"^Tree=.*\n", trees, flags=re.MULTILINE))
        features = _count(head["max_feature_idx"], _MOST_FEATURES) + 1
        outputs = _count(head["num_class"], _MOST_OUTPUTS)
        _require(int(head.get("num_tree_per_iteration", outputs)) == outputs > 0)
        _require(len(blocks) % outputs == 0)
        if "objective" in head:
            _, *options = head["objective"].split()
            _require(all(x == f"num_class:{outputs}" for x in options if "num_class" in x))
        for block in blocks:
            _check_lightgbm_tree(block, features)


def _compact(fields: Fields) -> Fields:
    """As lists, a large model's numbers would take several times its size."""
    if "tree_param" not in fields:
        return fields
    return {key: np.array(x) if isinstance(x, list) else x for key, x in fields.items()}


def _check_forest(model: Fields, features: int, outputs: int) -> None:
    trees = model["trees"]
    _require(int(model["gbtree_model_param"]["num_trees"]) == len(trees))
    _require(sorted(tree["id"] for tree in trees) == [*range(len(trees))])
    _require(len(_indices(model["tree_info"], outputs)) == len(trees))
    if "iteration_indptr" in model:
        _check_offsets(model["iteration_indptr"], len(trees))
    if "cats" in model and (encodings := model["cats"]["enc"]):
        cats, ends = model["cats"], [0]
        for each in encodings:
            if len(offsets := each.get("offsets", ())):
                _indices(offsets, len(each["values"]) + 1)
                _require((np.diff(offsets) >= 0).all())
            ends.append(ends[-1] + (len(offsets) - 1 if len(offsets) else len(each["values"])))
        _require(len(encodings) == features and [*cats["feature_segments"]] == ends)
        _require(len(_indices(cats["sorted_idx"], ends[-1])) == ends[-1])
    for tree in trees:
        _check_xgboost_tree(tree, features, outputs)


def _check_xgboost_tree(tree: Fields, features: int, outputs: int) -> None:
    left, right = np.asarray(tree["left_children"]), np.asarray(tree["right_children"])
    nodes, width = (int(tree["tree_param"][x]) for x in ("num_nodes", "size_leaf_vector"))
    _require({len(left), *(len(tree[each]) for each in _BY_NODE)} == {nodes} and nodes > 0)
    _require(width in (0, 1, outputs))
    splits = np.flatnonzero(left != -1)
    children = _indices(np.concatenate([left[splits], right[splits]]), nodes)
    _require(_are_distinct(children) and children.all())  # so no path from the root has a cycle
    _require((_indices(tree["parents"][1:], nodes)[children - 1] == np.tile(splits, 2)).all())
    _require(tree["parents"][0] in (-1, 2**31 - 1))
    _indices(tree["split_indices"][splits], features)
    if width <= 1 or "leaf_weights" in tree:
        _require(all(len(tree[each]) >= nodes for each in _STATISTICS))
    if "leaf_weights" in tree:  # where a leaf's right child would be is the number of its vector
        _indices(right[left == -1], len(tree["leaf_weights"]) // width)
    else:
        _require((right[left == -1] == -1).all() and len(tree["base_weights"]) >= nodes * width)
    if "split_type" in tree:
        _check_category_splits(tree, nodes)


def _check_category_splits(tree: Fields, nodes: int) -> None:
    kinds, listed = _indices(tree["split_type"], 2), _indices(tree["categories_nodes"], nodes)
    _require(len(kinds) == nodes and np.array_equal(np.flatnonzero(kinds), listed))
    count = len(_indices(tree["categories"], _MOST_CATEGORIES))
    starts, sizes = (_indices(tree[f"categories_{x}"], count + 1) for x in ("segments", "sizes"))
    _require(len(starts) == len(sizes) == len(listed) and (starts + sizes <= count).all())


def _entries(block: str) -> dict[str, str]:
    """LightGBM reads a tree up to the first empty line."""
    pairs = [line.partition("=")[::2] for line in block.partition("\n\n")[0].split("\n")]
    _require(len(entries := dict(pairs)) == len(pairs))
    return entries


def _check_lightgbm_tree(tree: dict[str, str], features: int) -> None:
    def integers(key: str, count: int) -> Array:
        _require(re.fullmatch("[-0-9 ]*", tree[key]))
        _require(len(values := np.array(tree[key].split(), np.int64)) == count)
        return values

    [leaves], [sets] = integers("num_leaves", 1), integers("num_cat", 1)
    _require(len(tree["leaf_value"].split()) == leaves > 0 and sets >= 0)
    if "is_linear" in tree and integers("is_linear", 1).any():
        terms = _indices(integers("num_features", leaves), features + 1).sum()
        _indices(integers("leaf_features", terms), features)
        _require([len(tree[x].split()) for x in ("leaf_const", "leaf_coeff")] == [leaves, terms])
    if not (splits := leaves - 1):
        return
    # Each leaf, as ~INDEX, and each split but the root is the child of one split.
    children = np.concatenate([integers(x, splits) for x in ("left_child", "right_child")])
    _require(np.array_equal(np.sort(children), np.delete(np.arange(-leaves, splits), leaves)))
    _indices(integers("split_feature", splits), features)
    is_categorical = integers("decision_type", splits) & 1 == 1
    _indices(np.array(tree["threshold"].split())[is_categorical].astype(np.int64), sets)
    if sets:
        _check_offsets(integers("cat_boundaries", sets + 1), len(tree["cat_threshold"].split()))


def _count(given: Any, most: int) -> int:
    _require(re.fullmatch("[0-9]+", str(given)) and int(given) <= most)
    return int(given)


def _indices(given: Any, end: int) -> Array:
    values = np.asarray(given)
    if values.size:
        _require(values.ndim == 1 and values.dtype.kind in "iu")
        _require(values.min() >= 0 and values.max() < end)
    return values.astype(np.int64)


def _check_offsets(given: Any, end: int) -> None:
    offsets = _indices(given, end + 1)
    _require(offsets[0] == 0 and offsets[-1] == end and (np.diff(offsets) >= 0).all())


def _are_distinct(values: Array) -> bool:
    return len(np.unique(values)) == len(values)


def _require(holds: object) -> None:
    if not holds:
        raise ValueError("Its counts and indices don't agree.")


@contextmanager
def _refusing(path: Path, kind: str) -> Iterator[None]:
    """Any part may be missing, or of another type."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise damaged(path, kind) from error
