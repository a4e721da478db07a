"""A good version stays, and a bad one goes, however the rows come."""

import asyncio
import time

import numpy as np

from gateway.bundles.make import model_of
from gateway.config.load import load_settings
from gateway.config.models import Drift
from gateway.core.frame import Frame
from gateway.core.log import Effects, Instant
from gateway.core.site import Site
from gateway.core.steps.score import Score
from gateway.lifecycle.drift import DriftWatch
from gateway.lifecycle.keeper import Keeper
from gateway.scoring import watchdog
from gateway.scoring.slot import Slot, Trial, Version
from hil.harness import wait_until
from tests.lifecycle import support
from tests.lifecycle.support import act, bundle, launched, looping, push, scores, state, times


def version(made):
    return Version(made.manifest.label, model_of(made), made.manifest)


def test_a_version_that_loses_one_of_its_outputs_is_taken_back(site):
    old, new = (
        bundle(support.with_a_second_output(operator), number, outputs=["y", "z"])
        for number, operator in enumerate(["Abs", "Sqrt"], 1)
    )
    gateway = launched(site(support.site()), old)
    push(gateway, new)
    assert [each["p"][0]["z"] for each in gateway.post("s", [{"x": 4}] + [{"x": -4}] * 20)[1]] == [2] + [4] * 20
    assert "no answer for 20 of 21 rows" in wait_until(lambda: state(gateway)["trouble"])


def test_a_large_batch_is_not_taken_for_a_hang(monkeypatch):
    old, new = version(bundle(times(1), 1)), version(bundle(looping(), 2))
    monkeypatch.setattr(watchdog, "RUN_SECONDS", 0.2)
    score = new.model.score
    # As with nearest neighbours, the whole batch takes much longer than any row of it.
    endless = Frame({"_seq": [0], "x": [2.0**50]})
    monkeypatch.setattr(new.model, "score", lambda rows: score(endless if len(rows) > 2 else rows))
    slot = Slot("m", new, {"y": "float"}, Trial(new, old, 1, 10_000))
    rows = Frame({"_seq": range(5), "x": [1.0] * 5})
    scored = Score(None, "p", "", slot, None, []).run(rows, Effects(Instant(0, 0)))
    assert (slot.trial.has_hung, scored.values("_model_version")) == (False, ["2"] * 5)


def test_time_without_the_processor_is_not_taken_for_a_hang(monkeypatch):
    monkeypatch.setattr(watchdog, "RUN_SECONDS", 0.05)
    with watchdog.watched(options := type("Options", (), {"terminate": False})()):
        time.sleep(0.6)
        assert not options.terminate
        wait_until(lambda: sum(range(10**6)) and options.terminate)


def test_machines_that_take_turns_do_not_look_like_drift():
    levels = np.random.default_rng(0).normal(size=1_000) + np.arange(1_000) % 2 * 10
    live = version(bundle(times(1), 1, rows={"x": levels.tolist()}))
    watch = DriftWatch(Slot("m", live, {"y": "float"}), live, Drift(window="0s", min_rows=100), 0)
    watch.see(Frame({"_seq": range(1_000), "x": levels, "y": levels}), 0)
    watch.tick(1)
    assert max(watch.indexes.values()) < 0.1


def test_a_wider_canary_still_goes_live_by_itself(site):
    gateway = launched(site(support.site('stage = "canary"\npromote_after = "1s"\nmin_rows = 20')))
    push(gateway, bundle(times(2), 2))
    assert act(gateway, "promote", canary=0.5)["share"] == 0.5
    wait_until(lambda: scores(gateway, *[1] * 10) and state(gateway)["live"] == "2", seconds=15)


def test_rolling_back_a_version_that_is_being_taken_back_goes_one_step(site):
    gateway = launched(site(support.site()))
    push(gateway, bundle(times(2), 2)), push(gateway, bundle(times(3), 3))
    gateway.stop()
    keeper = Keeper("m", Site(load_settings(gateway.file)), asyncio.Lock())
    keeper.stop_trial("it alarms")
    asyncio.run(keeper.roll_back())
    assert keeper.slot.live.label == "2"
