import numpy as np
import onnxruntime
import pytest

from hil.firmware.vibration import simulated_signals
from models import motor_bearing

SHIPPED = motor_bearing.SITE / "bearing.onnx"


def risks(file, features):
    return onnxruntime.InferenceSession(file).run(["probabilities"], {"X": features})[0][:, 1]


def test_the_recipe_rebuilds_the_shipped_model(tmp_path):
    assert motor_bearing.build(tmp_path / "bearing.onnx") > 0.95
    features, _ = motor_bearing.simulated_features(seed=3)
    assert risks(tmp_path / "bearing.onnx", features) == pytest.approx(risks(SHIPPED, features), abs=0.02)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_rigs_signals_are_told_apart_wherever_a_block_begins(seed):
    def every_block(name):
        samples = simulated_signals(seed)[name].samples
        starts = np.arange(0, len(samples), 7)[:, None]
        blocks = samples.take(starts + np.arange(motor_bearing.SAMPLES_PER_BLOCK), mode="wrap")
        return risks(SHIPPED, motor_bearing.features_of(blocks))

    assert every_block("healthy").max() < 0.5
    assert every_block("bearing-fault").min() > 0.9
