"""Rebuilds the firmware rig's model: python -m models.motor_bearing

The vibration is simulated. Its features come from the rig's own SQL, run by the gateway's engine.
"""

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
from hil.firmware.vibration import simulate
from models.features import model_inputs

SITE = Path(__file__).parents[1] / "hil" / "firmware" / "site"
MOTORS, BLOCKS_PER_MOTOR, SAMPLES_PER_BLOCK = 600, 5, 64
LEAST_DAMAGE = 0.4


def simulated_features(seed: int) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """A row for each block of many motors, each with its own speed and noise, and whether its bearing is damaged."""
    dice = np.random.default_rng(seed)
    damages = dice.uniform(LEAST_DAMAGE, 1, MOTORS) * (np.arange(MOTORS) % 2)
    waves = [simulate(dice, damage, BLOCKS_PER_MOTOR * SAMPLES_PER_BLOCK) for damage in damages]
    return features_of(np.concatenate(waves)), np.repeat(damages > 0, BLOCKS_PER_MOTOR)


def features_of(samples: NDArray[np.int16]) -> NDArray[np.float32]:
    """A row for each block, of what the site hands to its model."""
    origin, blocks = Origin("vibration", captures=("simulated",)), samples.reshape(-1, SAMPLES_PER_BLOCK).tolist()
    return model_inputs(SITE, "health", [(origin, {"samples": block}) for block in blocks])


def build(file: Path) -> float:
    """Gives the accuracy on simulated motors that it was not trained on."""
    features, labels = simulated_features(seed=1)
    classifier = make_pipeline(StandardScaler(), LogisticRegression(C=10)).fit(features, labels.astype(int))
    exported = to_onnx(classifier, features[:1], target_opset={"": 17, "ai.onnx.ml": 3}, options={"zipmap": False})
    exported.graph.name = "motor_bearing"
    file.write_bytes(exported.SerializeToString())
    return float(classifier.score(*simulated_features(seed=2)))


if __name__ == "__main__":
    print(f"accuracy on other simulated motors: {build(SITE / 'bearing.onnx'):.3f}")
