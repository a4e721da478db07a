"""Forests and boosted trees: scikit-learn fits them, and skl2onnx exports them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper, numpy_helper
from skl2onnx import to_onnx
from sklearn import ensemble

from gateway.config.training import Train
from gateway.training.rows import SEED

# Of each tree in a forest. It bounds the model's size, whatever the number of rows.
MOST_LEAVES = 1_000
_FOREST_LEAF, _BOOSTING_LEAF = 1, 20


def fit_trees(train: Train, features: NDArray[np.float32], targets: NDArray[Any]) -> Any:
    """For a classifier, `targets` number the classes from 0."""
    is_classifier = train.task == "classifier"
    if train.algorithm == "forest":
        estimator = (ensemble.RandomForestClassifier if is_classifier else ensemble.RandomForestRegressor)(
            train.trees,
            min_samples_leaf=train.min_leaf or _FOREST_LEAF,
            max_leaf_nodes=MOST_LEAVES,
            max_features="sqrt" if is_classifier else 1 / 3,
        )
    else:
        kind = ensemble.HistGradientBoostingClassifier if is_classifier else ensemble.HistGradientBoostingRegressor
        estimator = kind(
            max_iter=train.trees,
            learning_rate=train.learning_rate,
            min_samples_leaf=train.min_leaf or _BOOSTING_LEAF,
            # Without it, a leaf that holds only a rare class takes a huge step.
            l2_regularization=1.0,
            # It would validate on random rows.
            early_stopping=False,
        )
    return estimator.set_params(max_depth=train.depth, random_state=SEED).fit(features, targets)


def predict(estimator: Any, features: NDArray[np.float32]) -> NDArray[np.float64]:
    """What the exported model's float output should be."""
    if not hasattr(estimator, "classes_"):
        return np.asarray(estimator.predict(features))
    shares = estimator.predict_proba(features)
    return np.asarray(shares[:, 1] if shares.shape[1] == 2 else shares.max(axis=1))


def trees_to_onnx(estimator: Any, classes: Sequence[int | str]) -> bytes:
    """It gives `prediction`; and a classifier `probability`, of the last of two classes, or else of that predicted."""
    example, options = np.zeros((1, estimator.n_features_in_), np.float32), {"zipmap": False} if classes else None
    model: ModelProto = to_onnx(estimator, example, target_opset={"": 17, "ai.onnx.ml": 3}, options=options)
    graph, node, port = model.graph, helper.make_node, helper.make_tensor_value_info
    graph.name = "trees"  # it would be random
    if hasattr(estimator, "estimators_"):
        _route_missing_values(model, estimator)
    given = [each.name for each in graph.output]
    del graph.output[:]
    if classes:
        names = numpy_helper.from_array(np.array(classes, object if isinstance(classes[0], str) else np.int64), "names")
        graph.initializer.append(names)
        graph.node.append(node("ArgMax", [given[1]], ["likeliest"], axis=1))
        graph.node.append(node("Gather", ["names", "likeliest"], ["prediction"]))
        if len(classes) == 2:
            graph.initializer.append(numpy_helper.from_array(np.array([1], np.int64), "last"))
            graph.node.append(node("Gather", [given[1], "last"], ["probability"], axis=1))
        else:
            graph.node.append(node("ReduceMax", [given[1]], ["probability"], axes=[1]))
        graph.output.append(port("prediction", names.data_type, [None, 1]))
        graph.output.append(port("probability", TensorProto.FLOAT, [None, 1]))
    else:
        graph.node.append(node("Identity", given, ["prediction"]))
        graph.output.append(port("prediction", TensorProto.FLOAT, [None, 1]))
    # The exporter lists them in the order of a set, and at the lowest version that its own nodes need.
    del model.opset_import[:]
    model.opset_import.extend([helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)])
    content: bytes = model.SerializeToString()
    return content


def _route_missing_values(model: ModelProto, forest: Any) -> None:
    """skl2onnx 1.20 sends them all one way, whichever way a forest has learnt to."""
    trees = next(each for each in model.graph.node if each.op_type.startswith("TreeEnsemble"))
    lists = {each.name: each.ints for each in trees.attribute}
    goes_left = [each.tree_.missing_go_to_left for each in forest.estimators_]
    places = zip(lists["nodes_treeids"], lists["nodes_nodeids"], strict=True)
    lists["nodes_missing_value_tracks_true"][:] = [int(goes_left[tree][at]) for tree, at in places]
