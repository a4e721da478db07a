"""Rebuilds the pump example's model: python -m models.pump_wear

The data is simulated. Its features come from the example's own SQL, run by the gateway's engine.
"""

import random
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import gateway  # noqa: F401 - turns onnxruntime's telemetry off before skl2onnx can import it

# isort: split
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gateway.core.log import Origin
from gateway.examples.catalog import example_folder
from gateway.examples.pump.devices import measure
from models.features import model_inputs

PUMPS, READINGS_PER_PUMP = 600, 30
WORN_FROM = 0.25


def simulated_features(seed: int) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """A row for each reading of many pumps, each at its own load and wear, and whether that pump is worn."""
    rng, events, labels = random.Random(seed), [], []
    for pump in range(PUMPS):
        load, wear = rng.uniform(0.3, 1.0), rng.choice([0.0, rng.random(), rng.random() / 2])
        origin = Origin("readings", captures=(f"pump-{pump}",))
        events += [(origin, measure(rng, load, wear)) for _ in range(READINGS_PER_PUMP)]
        labels += [wear > WORN_FROM] * READINGS_PER_PUMP
    return model_inputs(example_folder("pump"), "health", events), np.array(labels)


def build(file: Path) -> float:
    """Gives the accuracy on simulated pumps that it was not trained on."""
    features, labels = simulated_features(seed=1)
    classifier = make_pipeline(StandardScaler(), LogisticRegression(C=0.05)).fit(features, labels.astype(int))
    exported = to_onnx(classifier, features[:1], target_opset={"": 17, "ai.onnx.ml": 3}, options={"zipmap": False})
    exported.graph.name = "pump_wear"
    file.write_bytes(exported.SerializeToString())
    return float(classifier.score(*simulated_features(seed=2)))


if __name__ == "__main__":
    print(f"accuracy on other simulated pumps: {build(example_folder('pump') / 'wear.onnx'):.3f}")
