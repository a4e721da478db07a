"""Retraining by the daemon itself, on simulated readings."""

import random

from gateway.bundles.format import read_bundle
from hil.harness import wait_until
from tests.lifecycle.support import alarms, bundle, launched, push, state, times

SITE = """
[streams.s]
fields = { k = "text", x = "float" }
[models.m]
path = "m.bundle"
inputs = ["x"]
train = { task = "anomaly", before_alarm = "0s" }
updates = { probation = "1s", min_rows = 50 }
%s
[pipelines.p]
sql = "SELECT k, x FROM s"
model = "m"
alarm = { key = "k", when = "x > 500" }
"""
RNG = random.Random(1)


def feed(gateway, mean, count=100, k="a"):
    return gateway.post("s", [{"k": k, "x": RNG.gauss(mean, 1)} for _ in range(count)])[1]


def until(gateway, mean, condition):
    wait_until(lambda: feed(gateway, mean) and condition(state(gateway)), seconds=150)


def training_rows(gateway):
    """Their summary, from the newest bundle."""
    files = gateway.data_dir.glob("models/m/*.bundle")
    manifests = [read_bundle(file.read_bytes(), 10**6).manifest for file in files]
    return max(manifests, key=lambda each: (each.version, each.revision)).statistics["x"]


def test_on_a_schedule_it_trains_shadows_and_promotes_and_learns_nothing_from_an_alarm(start):
    gateway = start(SITE % 'retrain = { every = "3s" }')
    feed(gateway, 1_000, 300, k="broken")
    until(gateway, 0, lambda model: model["live"])
    history = [(each["version"], each["what"]) for each in state(gateway)["history"]]
    assert history[:3] == [("0.1", "received"), ("0.1", "shadow"), ("0.1", "live")]
    assert gateway.post("s", {"k": "a", "x": 50})[1]["p"][0]["score"] > 20
    gateway.stop()
    assert abs(training_rows(gateway).mean) < 0.5


def test_drift_sets_it_off_and_a_person_may_have_the_last_word(start):
    rules = 'drift = { window = "1s", min_rows = 300 }\nretrain = { on_drift = true, pause = "1s", promote = false }'
    gateway = start(SITE % rules)
    feed(gateway, 0, 1_000)
    assert gateway.cli("model", "train", "p").returncode == gateway.cli("reload").returncode == 0
    until(gateway, 0, lambda model: model["drift"])
    assert state(gateway)["retraining"] is None
    feed(gateway, 4, 3_000)
    until(gateway, 4, lambda model: model["candidate"] and model["comparison"]["seconds"] > 2)
    found = state(gateway)
    assert (found["live"], found["candidate"], alarms(gateway, "_drift")) == ("1", "1.1", [("m", False)])
    assert found["comparison"]["new_mean"] < found["comparison"]["old_mean"]


def test_a_training_that_fails_is_reported_and_changes_nothing(start):
    gateway = start(SITE % 'retrain = { every = "1s" }')
    wait_until(lambda: "retraining failed: there are 0 rows" in gateway.log, seconds=150)
    assert state(gateway)["history"] == []


def test_it_waits_for_the_end_of_a_probation(site):
    gateway = launched(site(SITE % ""))
    push(gateway, bundle(times(2), 2))
    gateway.file.write_text(gateway.file.read_text().replace("updates =", 'retrain = { every = "1s" }\nupdates ='))
    assert gateway.request("/v1/reload", {})[0] == 200
    began = state(gateway)["comparison"]["seconds"]
    wait_until(lambda: state(gateway)["comparison"]["seconds"] > began + 2)
    assert state(gateway)["retraining"] is None


def test_a_folder_that_cannot_be_used_fails_the_training_and_not_the_gateway(site):
    gateway = site(SITE % 'retrain = { every = "1s" }')
    (gateway.data_dir / "models" / "m" / "retrained").mkdir(parents=True)
    gateway.start()
    wait_until(lambda: "retraining failed" in gateway.log or gateway.process.poll(), seconds=150)
    assert feed(gateway, 0, 1)
