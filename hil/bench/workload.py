"""Simulated readings, the model that scores them, and the scores that must come out."""

from pathlib import Path

import msgspec
import numpy as np
import onnxruntime
from numpy.typing import NDArray
from skl2onnx import to_onnx
from sklearn.ensemble import GradientBoostingRegressor

DEVICES, CHANNELS, WINDOW, TREES = 1_000, 8, 32, 100
FEATURES = [f"{kind}{channel}" for kind in ("v", "mean", "deviation") for channel in range(CHANNELS)]
_FIRST_MILLISECOND = 1_767_225_600_000
_TRAINING_ROWS = 5_000
# A side that is faster than this finishes early.
READINGS_PER_SECOND_OF_CEILING = 80_000


class Workload:
    """The devices report in turn, so reading N is from device N % DEVICES."""

    def __init__(self, folder: Path, readings: int) -> None:
        self.model = folder / "model.onnx"
        _train(self.model)
        values = simulate(-(-readings // DEVICES), seed=2)
        session = onnxruntime.InferenceSession(self.model)
        self.scores: NDArray[np.float32] = session.run(None, {"X": features_of(values)[:readings]})[0].ravel()
        names = ["id", "ts", *FEATURES[:CHANNELS]]
        self.payloads = [
            msgspec.json.encode(dict(zip(names, [number, _FIRST_MILLISECOND + number, *row.tolist()], strict=True)))
            for number, row in enumerate(values.reshape(-1, CHANNELS)[:readings])
        ]


def simulate(rounds: int, seed: int) -> NDArray[np.float64]:
    """By round, device and channel. Each channel has its own level and its own noise."""
    dice = np.random.default_rng(seed)
    level, noise = dice.uniform(20, 80, (DEVICES, CHANNELS)), dice.uniform(0.5, 5, (DEVICES, CHANNELS))
    return np.round(dice.normal(level, noise, (rounds, DEVICES, CHANNELS)), 3)


def features_of(values: NDArray[np.float64]) -> NDArray[np.float32]:
    windows = (values[max(0, end - WINDOW) : end] for end in range(1, len(values) + 1))
    return np.vstack([np.hstack([each[-1], each.mean(0), each.std(0)]) for each in windows], dtype=np.float32)


def _train(file: Path) -> None:
    """The score depends on every feature, so that a fault in any of them shows."""
    features = np.random.default_rng(0).permutation(features_of(simulate(2 * WINDOW, seed=1)))[:_TRAINING_ROWS]
    target = np.tanh((features - features.mean(0)) / features.std(0)).sum(1)
    trees = GradientBoostingRegressor(n_estimators=TREES, max_depth=4, max_features="sqrt", random_state=0)
    model = to_onnx(trees.fit(features, target), features[:1], target_opset={"": 17, "ai.onnx.ml": 3})
    file.write_bytes(model.SerializeToString())
