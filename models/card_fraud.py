"""Rebuilds the card-fraud example's model: python -m models.card_fraud

The payments are simulated, and so are the thefts that it learns.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import gateway  # noqa: F401 - turns onnxruntime's telemetry off before skl2onnx can import it

# isort: split
from skl2onnx import to_onnx
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.metrics import average_precision_score

from gateway.core.log import Origin
from gateway.examples.card_fraud.devices import as_reading, labelled_payments
from gateway.examples.catalog import example_folder
from models.features import model_inputs

_START_MS = 1_767_225_600_000


def simulated_features(seed: int) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    payments = list(labelled_payments(seed))
    events = [
        (Origin("payments", captures=(f"till-{payment.terminal}",)), as_reading(payment, number, _START_MS).body)
        for number, payment in enumerate(payments)
    ]
    return model_inputs(example_folder("card-fraud"), "authorise", events), np.array(
        [payment.is_fraud for payment in payments]
    )


def build(file: Path) -> float:
    """Gives the average precision on simulated cards that it was not trained on."""
    features, labels = simulated_features(seed=1)
    trees = GradientBoostingClassifier(n_estimators=30, learning_rate=0.2, min_samples_leaf=10, random_state=0)
    trees.fit(features, labels.astype(int))
    exported = to_onnx(trees, features[:1], target_opset={"": 17, "ai.onnx.ml": 3}, options={"zipmap": False})
    exported.graph.name = "card_fraud"
    file.write_bytes(exported.SerializeToString())
    features, labels = simulated_features(seed=2)
    return float(average_precision_score(labels, trees.predict_proba(features)[:, 1]))


if __name__ == "__main__":
    print(f"average precision on other simulated cards: {build(example_folder('card-fraud') / 'fraud.onnx'):.3f}")
