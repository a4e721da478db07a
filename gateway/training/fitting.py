"""From rows to an exported model, which is checked against what was fitted."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gateway.config.training import Train
from gateway.errors import GatewayError
from gateway.scoring.model import Model
from gateway.training.judging import classes_of, numbers
from gateway.training.rows import LABEL, Rows, count, scored, take

_ROWS_COMPARED = 5_000
_TOLERANCE = 1e-3
# ONNX holds a tree's thresholds as float32, so a value right beside one may take the other branch.
_MOST_DIFFERING = 0.01


@dataclass(frozen=True)
class Fitted:
    onnx: bytes
    model: Model
    about: dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    train: Train
    features: Sequence[str]
    outputs: Sequence[str]
    accepts_nan: bool

    def fit(self, rows: Rows) -> Fitted:
        for name in (name for name in self.features if np.isnan(rows[name]).all()):
            raise GatewayError(f"`{name}` is NULL in every row that it would learn from\n  Leave it out of `inputs`.")
        spread = np.linspace(0, count(rows) - 1, min(count(rows), _ROWS_COMPARED)).astype(int)
        compared = take(rows, spread)
        fitted, expected = (self._detector if self.train.task == "anomaly" else self._trees)(rows, compared)
        score = next(name for name, kind in fitted.model.outputs.items() if kind == "float")
        found = np.asarray(scored(fitted.model, compared)[score])
        differing = float(np.mean(~np.isclose(found, expected, _TOLERANCE, _TOLERANCE * expected.std() + 1e-6)))
        if differing > _MOST_DIFFERING:
            fix = "Its inputs may need more than the 7 digits of a float32: subtract their usual value in the sql."
            raise GatewayError(f"the exported model differs from the fitted one on {differing:.1%} of rows\n  {fix}")
        return fitted

    def _detector(self, rows: Rows, compared: Rows) -> tuple[Fitted, NDArray[np.float64]]:
        from gateway.training.anomaly import fit_detector

        key, gives_risk, drivers = self.train.key, self.train.score == "risk", len(self.outputs) - 1
        detector = fit_detector(rows, self.features, key)
        onnx = detector.to_onnx(drivers, gives_risk)
        picks = dict(zip(self.outputs, ["score", *(f"drivers[{place}]" for place in range(drivers))], strict=True))
        model = Model(onnx, [key, *self.features] if key else self.features, picks, self.accepts_nan)
        about = {"threshold": 0.5 if gives_risk else detector.threshold, "baselines": len(detector.machines)}
        expected = detector.deviations(compared)
        return Fitted(onnx, model, about), detector.as_risk(expected) if gives_risk else expected

    def _trees(self, rows: Rows, compared: Rows) -> tuple[Fitted, NDArray[np.float64]]:
        trees, classes = load_trees(), []
        about: dict[str, Any] = {"algorithm": self.train.algorithm}
        if self.train.task == "classifier":
            about["classes"] = classes = classes_of(rows[LABEL])
            places = {each: place for place, each in enumerate(classes)}
            targets: NDArray[Any] = np.array([places[each] for each in rows[LABEL].tolist()])
        else:
            targets = numbers(rows[LABEL], "A regressor's label is a number.")
        estimator = trees.fit_trees(self.train, self._matrix(rows), targets)
        onnx = trees.trees_to_onnx(estimator, classes)
        given = ["prediction", "probability"][-len(self.outputs) :] if classes else ["prediction"]
        model = Model(onnx, self.features, dict(zip(self.outputs, given, strict=True)), self.accepts_nan)
        return Fitted(onnx, model, about), trees.predict(estimator, self._matrix(compared))

    def _matrix(self, rows: Rows) -> NDArray[np.float32]:
        return np.column_stack([rows[name].astype(np.float32) for name in self.features])


def load_trees() -> ModuleType:
    try:
        from gateway.training import trees
    except ModuleNotFoundError as error:
        fix = "Install the gateway with its extra `train`: pip install '.[train]' in its source folder."
        raise GatewayError(f"this task needs scikit-learn and skl2onnx, and {error.name} is missing\n  {fix}") from None
    return trees
