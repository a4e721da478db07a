"""The anomaly detector, trained from files of simulated readings."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.training.support import FILES, START, answers, bundle_in, healthy, plant, write_rows, write_site

PER_MACHINE = 'task = "anomaly"\nkey = "machine"'


def test_each_machine_has_its_own_baseline_and_the_driver_is_named(model):
    write_site(plant(PER_MACHINE, 'inputs = ["a", "b"]\noutputs = ["score", "first", "second"]'), healthy())
    trained = model("train", "health", *FILES)
    assert (trained["rows"], trained["held_out_rows"], trained["baselines"]) == (600, 120, 2)
    assert trained["metrics"]["false_alarm_rate"] < 0.02
    assert 3 <= trained["threshold"] < 6
    found = answers(machine=["one", "two", "one", "two", "new"], a=[0, 100, 100, 102, 100], b=[5, 5, 5, 6, 5])
    assert found["score"] == pytest.approx([0, 0, 100, 10, 1], rel=0.15, abs=0.3)
    assert (found["first"][2:4], found["second"][2:4]) == (["a", "b"], ["b", "a"])
    assert bundle_in().manifest.about["metrics"] == trained["metrics"]


def test_the_site_runs_before_and_after_training_with_the_same_columns(model, command):
    write_site(plant(PER_MACHINE), healthy(60))
    before = json.loads(command("batch", *FILES, "--output", "health").out.splitlines()[0])
    said = command("model", "train", "health", *FILES).out
    after = json.loads(command("batch", *FILES, "--output", "health").out.splitlines()[0])
    assert list(before) == list(after)
    assert before["score"] is None and after["score"] >= 0 and after["driver"] in ("a", "b")
    assert "Suggested alarm: score >" in said and "gateway reload" in said
    assert model("train", "health", *FILES)["version"] == 2


def test_a_constant_channel_is_quiet_until_it_moves(model):
    write_site(plant(PER_MACHINE), [row | {"b": 0.1 + 0.2} for row in healthy()])
    threshold = model("train", "health", *FILES)["threshold"]
    same, moved = answers(machine=["one"] * 2, a=[0, 0], b=[0.3, 1])["score"]
    assert same < 1 and threshold < moved < 1e4


def test_one_glitch_does_not_blind_a_channel(model):
    rows = healthy()
    rows[10]["a"] = 9_999
    write_site(plant(PER_MACHINE), rows)
    assert model("train", "health", *FILES)["threshold"] < 6
    assert answers(machine=["one"], a=[10], b=[5])["score"] == pytest.approx([10], rel=0.15)


def test_a_risk_is_one_half_at_the_threshold(model):
    write_site(plant('task = "anomaly"'), healthy(machines=["one"]))
    threshold, rows = model("train", "health", *FILES)["threshold"], {"a": [0.5, 3, 30], "b": [5, 5, 5]}
    deviations = np.array(answers(**rows)["score"])
    Path("gateway.toml").write_text(plant('task = "anomaly"\nscore = "risk"'))
    assert model("train", "health", *FILES)["threshold"] == 0.5
    assert answers(**rows)["score"] == pytest.approx(deviations**2 / (deviations**2 + threshold**2))


@pytest.mark.parametrize(("accepts_nan", "rows"), [("false", 450), ("true", 600)])
def test_null_inputs_are_left_out_unless_the_model_takes_them(model, accepts_nan, rows):
    readings = [row | {"b": None} if place % 4 == 0 else row for place, row in enumerate(healthy())]
    write_site(plant(PER_MACHINE, f'inputs = ["machine", "a", "b"]\naccepts_nan = {accepts_nan}'), readings)
    trained = model("train", "health", *FILES)
    assert (trained["rows"], trained["incomplete"]) == (rows, 600 - rows)
    assert answers(machine=["one"], a=[9], b=[None])["driver"] == ["a" if accepts_nan == "true" else None]


def test_where_may_choose_each_machines_first_rows(model):
    rows = healthy(100) + [row | {"a": 50} for row in healthy(100, start=START + 100)]
    write_site(plant(PER_MACHINE + '\nwhere = "row_number() OVER (PARTITION BY machine ORDER BY _seq) <= 100"'), rows)
    assert model("train", "health", *FILES)["rows"] == 200
    assert min(answers(machine=["one", "two"], a=[50, 50], b=[5, 5])["score"]) > 30


def test_past_the_limit_rows_are_sampled_evenly_and_always_alike(model):
    rows = [row | {"b": place} for place, row in enumerate(healthy(5_000))]
    write_site(plant(PER_MACHINE + "\nmax_rows = 1000"), rows)
    trained = model("train", "health", *FILES)
    model("train", "health", *FILES, "--output", "again.bundle")
    assert (trained["rows"], trained["sampled_from"]) == (1_000, 10_000)
    assert bundle_in().manifest.statistics["b"].mean == pytest.approx(5_000, rel=0.07)
    assert bundle_in().onnx == bundle_in("again.bundle").onnx


def test_it_is_accepted_only_if_it_is_quiet_on_the_held_out_rows(model):
    write_site(plant(PER_MACHINE), healthy())
    first = model("train", "health", *FILES, "--against-live", "--version", 0, "--revision", 3)
    assert first["accepted"] and "no model is live" in first["why"] and bundle_in().manifest.label == "0.3"
    write_rows([row | {"b": row["b"] + 3} for row in healthy()])
    moved = model("train", "health", *FILES, "--against-live", "-o", "moved.bundle")
    assert moved["accepted"] and moved["live_metrics"]["false_alarm_rate"] == 1
    write_rows(healthy(240) + [row | {"b": 9} for row in healthy(60, start=START + 240)])
    unsettled = model("train", "health", *FILES, "--against-live", "-o", "unsettled.bundle")
    assert not unsettled["accepted"] and "alarms on 100.0%" in unsettled["why"]


def test_a_model_that_no_longer_fits_its_pipeline_can_be_replaced(model, command):
    write_site(plant(PER_MACHINE), healthy(60))
    model("train", "health", *FILES)
    Path("gateway.toml").write_text(plant(PER_MACHINE, 'inputs = ["c"]', sql="SELECT machine, a AS c FROM readings"))
    assert "passed over" in command("model", "train", "health", *FILES).err
    assert command("check").status == 0


def test_a_bare_onnx_file_is_never_replaced(command):
    assert command("init", ".").status == 0
    shipped, names = Path("wear.onnx").read_bytes(), ("vibration", "temperature", "current", "flow")
    write_rows([{"pump": "p", "ts": row["ts"]} | dict.fromkeys(names, row["a"]) for row in healthy(100, ["p"])])
    assert "wear.bundle" in command("model", "train", "health", *FILES).out
    assert "is not a bundle" in command("model", "train", "health", *FILES, "--output", "wear.onnx").err
    assert Path("wear.onnx").read_bytes() == shipped


_WITHOUT_THE_EXTRA = """
import atexit, os, sys
sys.modules.update(sklearn=None, skl2onnx=None, scipy=None)
atexit.register(lambda: print("priority", os.nice(0), file=sys.stderr))
from gateway.cli.main import main
main()
"""


def test_only_trees_need_the_extra_and_training_gives_way(command):
    def train():
        arguments = [sys.executable, "-c", _WITHOUT_THE_EXTRA, "model", "train", "health", *FILES]
        return subprocess.run(arguments, capture_output=True, text=True)

    write_site(plant(PER_MACHINE), healthy(60))
    assert (done := train()).returncode == 0, done.stderr
    assert int(done.stderr.split()[-1]) >= 10
    Path("gateway.toml").write_text(plant('task = "regressor"\nlabel = "truth"'))
    assert (done := train()).returncode == 1
    assert "extra `train`" in done.stderr and "Traceback" not in done.stderr
