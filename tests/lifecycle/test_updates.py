"""Updates, trials and their ends, on a real gateway."""

import json
import threading

import pytest

from gateway.bundles import keys
from hil.harness import wait_until
from tests.lifecycle import support
from tests.lifecycle.support import act, alarms, bundle, failing_from_10, launched, looping, push, scores, state, times
from tests.mqtt import raw
from tests.mqtt.helpers import crash


@pytest.fixture
def running(site):
    return lambda *options, **more: launched(site(support.site(*options, **more)))


def until_live(gateway, label):
    wait_until(lambda: state(gateway)["live"] == label, f"version {label} to be live")


def happenings(gateway):
    return [(each["version"], each["what"]) for each in state(gateway)["history"]]


def test_every_decision_names_the_version_that_made_it_and_none_is_lost(running):
    gateway, sent, is_done = running(), [], threading.Event()

    def load():
        while not is_done.is_set():
            sent.extend(scores(gateway, 1, 1, 1))

    (thread := threading.Thread(target=load)).start()
    for version in (2, 3, 4):
        assert push(gateway, bundle(times(version), version))["live"] == str(version)
    is_done.set()
    thread.join()
    sent.extend(scores(gateway, 1))
    stored = gateway.sql("SELECT y, _model_version FROM p ORDER BY _seq")
    assert [y for y, _ in stored] == sent == sorted(sent)
    assert set(stored) == {(float(version), str(version)) for version in (1, 2, 3, 4)}


def test_an_update_outlives_restarts_and_reloads_until_the_file_changes(running):
    gateway, second = running(), bundle(times(2), 2)
    assert (push(gateway, second)["changed"], push(gateway, second)["changed"]) == (True, False)
    crash(gateway)
    gateway.cli("reload")
    assert (scores(gateway, 1), state(gateway)["trial"]) == ([2], "probation")
    (rows := gateway.folder / "rows.csv").write_text("k,x\na,1\n")
    assert json.loads(gateway.cli("batch", "--input", f"s={rows}", "--output", "p").stdout)["y"] == 2
    (gateway.folder / "m.bundle").write_bytes((other := bundle(times(7), 2)).to_bytes())
    gateway.cli("reload")
    assert (scores(gateway, 1), state(gateway)["live"]) == ([7], f"2+{other.digest[:8]}")
    assert gateway.cli("model", "rollback", "m").stdout == "m: version 2 is live\n"
    crash(gateway)
    assert scores(gateway, 1) == [2]


def test_a_file_that_was_pushed_into_shadow_stays_there_through_a_restart(running):
    gateway, second = running(), bundle(times(2), 2)
    (gateway.folder / "m.bundle").write_bytes(second.to_bytes())
    push(gateway, second, "?stage=shadow")
    crash(gateway)
    assert (scores(gateway, 1), state(gateway)["candidate"]) == ([1], "2")


def test_a_bare_file_is_a_version_too(site):
    gateway = site(support.site(model='inputs = ["x"]\noutputs = ["y"]').replace("m.bundle", "m.onnx"))
    (file := gateway.folder / "m.onnx").write_bytes(times(1))
    first = state(gateway.start())["live"]
    file.write_bytes(times(2))
    crash(gateway)
    assert (scores(gateway, 1), act(gateway, "rollback")["live"], scores(gateway, 1)) == ([2], first, [1])
    assert first.startswith("sha-")
    assert push(gateway, bundle(times(3), 1))["live"] == "1"


def test_rollback_goes_back_step_by_step_and_a_replay_cannot_undo_it(running):
    gateway, third = running(), bundle(times(3), 3)
    push(gateway, bundle(times(2), 2)), push(gateway, third)
    assert [act(gateway, "rollback")["live"] for _ in range(2)] == ["2", "1"]
    assert act(gateway, "rollback") == "there is no earlier version to go back to"
    assert "has had version 3" in push(gateway, third)
    assert "no version is in shadow" in act(gateway, "promote")
    assert (act(gateway, "promote", version=3)["trial"], scores(gateway, 1)) == (None, [3])


def test_only_so_many_versions_are_kept(running):
    gateway = running("keep = 1")
    for version in (2, 3):
        push(gateway, bundle(times(version), version))
    assert [each["version"] for each in state(gateway)["kept"]] == ["2", "3"]
    assert len(list(gateway.data_dir.glob("models/m/*.bundle"))) == 2


def test_a_trusted_key_from_the_configuration(site):
    gateway = site()
    key = gateway.folder / "fleet.key"
    key.write_bytes(keys.new_private_key())
    gateway.file.write_text(support.site(f'trusted_keys = "{keys.public_key(key)}"'))
    assert push(launched(gateway), keys.signed(bundle(times(2), 2), key).to_bytes())["live"] == "2"


def test_a_shadow_decides_nothing_and_its_comparison_outlives_a_crash(running):
    gateway = running()
    assert push(gateway, bundle(times(50), 2), "?stage=shadow")["trial"] == "shadow"
    assert scores(gateway, *[1, 3] * 150) == [1, 3] * 150
    wait_until(
        lambda: gateway.stored("SELECT 1 FROM _meta WHERE value LIKE '%\"rows\":300%'"), "the figures to be saved"
    )
    crash(gateway)
    found = state(gateway)["comparison"]
    expected = {"rows": 300, "new_mean": 100, "old_mean": 2, "mean_difference": 98, "new_alarm_rate": 0.5, "errors": 0}
    assert found.items() >= expected.items()
    assert "it alarms on 150 of 300 rows" in found["fault"]
    assert "They differ by 98 on average, and only one alarms on 50.00%" in gateway.cli("model", "list", "m").stdout
    assert gateway.sql("SELECT count(*) FROM alarms") == [(0,)]
    assert "version 2 is live, on probation" in gateway.cli("model", "promote", "m").stdout
    assert scores(gateway, 1) == [50]


def test_a_canary_takes_whole_machines(running):
    gateway = running()
    push(gateway, bundle(times(2), 2), "?canary=0.25")
    for _ in range(2):
        gateway.post("s", [{"k": f"pump-{n}", "x": 1} for n in range(400)])
        crash(gateway)
    by_machine = gateway.sql("SELECT min(y), max(y), min(_model_version) FROM p GROUP BY k")
    assert set(by_machine) == {(1, 1, "1"), (2, 2, "2")}
    assert 70 < by_machine.count((2, 2, "2")) < 130
    assert (act(gateway, "rollback")["candidate"], set(scores(gateway, 1, k="pump-1"))) == (None, {1})


@pytest.mark.parametrize("query", ["", "?canary=0.999"])
def test_errors_take_a_version_back_and_cost_no_event(running, query):
    gateway = running()
    push(gateway, bundle(failing_from_10(), 2), query)
    assert scores(gateway, *range(30)) == list(range(30))
    wait_until(lambda: state(gateway)["trouble"])
    assert gateway.sql("SELECT _model_version, count(*) FROM p GROUP BY 1") == [("1", 20), ("2", 10)]
    assert "no answer for 20 of 30 rows: the model failed" in state(gateway)["trouble"]
    wait_until(lambda: alarms(gateway, "_model") == [("m", False)])
    crash(gateway)
    assert (state(gateway)["live"], state(gateway)["trial"], alarms(gateway, "_model")) == ("1", None, [("m", False)])
    push(gateway, bundle(times(3), 3))
    wait_until(lambda: alarms(gateway, "_model") == [("m", True)])


def test_a_jump_in_alarms_takes_a_version_back_but_a_real_fault_does_not(running):
    gateway = running()
    push(gateway, bundle(times(2), 2))
    scores(gateway, *[500] * 50)
    assert state(gateway)["comparison"]["fault"] is None
    push(gateway, bundle(times(1_000), 3))
    scores(gateway, *[1] * 50)
    assert scores(gateway, 1) == [2]
    until_live(gateway, "2")
    assert "it alarms on 50 of 50 rows, and the version before on 0" in state(gateway)["trouble"]


def test_alarm_when_stands_in_where_a_procedure_decides(running):
    gateway = running('alarm_when = "y > 5"', pipeline="")
    push(gateway, bundle(times(9), 2))
    scores(gateway, *[1] * 50)
    until_live(gateway, "1")


def test_slowness_takes_a_version_back(running):
    gateway = running()
    push(gateway, bundle(looping(), 2))
    assert [scores(gateway, 30_000)[0] for _ in range(5)] == [30_000] * 5
    until_live(gateway, "1")
    assert "5 of 5 runs took over `max_latency`" in state(gateway)["trouble"]


@pytest.mark.parametrize("query", ["", "?stage=shadow"])
def test_a_version_that_hangs_on_one_row_is_stopped(running, query):
    gateway = running()
    push(gateway, bundle(looping(), 2), query)
    assert scores(gateway, 1, 2.0**50, 3) == [1, 2.0**50, 3]
    assert "ran for more than 2 s" in wait_until(lambda: state(gateway)["trouble"])
    assert (state(gateway)["live"], state(gateway)["trial"]) == ("1", None)


def test_a_version_in_which_the_gateway_keeps_dying_is_taken_back(running):
    gateway = running()
    push(gateway, bundle(looping(), 2), "?stage=shadow")
    for _ in range(2):
        assert state(gateway)["candidate"] == "2"
        device = raw.RawClient(gateway.mqtt_port).connect()
        device.send(raw.publish(raw.V5, "in", '{"x": 1e15}', qos=0))
        wait_until(lambda: (gateway.data_dir / "models" / "m" / "running").read_bytes()[0], "it to be running")
        crash(gateway)
        device.close()
    assert scores(gateway, 1e15) == [pytest.approx(1e15)]
    assert "died 2 times in a row" in wait_until(lambda: state(gateway)["trouble"])


def test_a_good_version_goes_from_shadow_through_probation_by_itself(running):
    gateway = running('stage = "shadow"\npromote_after = "1s"\nprobation = "1s"\nmin_rows = 20')
    push(gateway, bundle(times(2), 2))
    wait_until(lambda: scores(gateway, 1) and ("2", "passed") in happenings(gateway))
    assert happenings(gateway)[2:] == [("2", "received"), ("2", "shadow"), ("2", "live"), ("2", "passed")]
    assert gateway.sql("SELECT count(*) >= 20 FROM p GROUP BY _model_version") == [(True,), (True,)]


def test_a_candidate_that_a_reload_leaves_without_inputs_is_dropped(running):
    gateway = running()
    push(gateway, bundle(times(2), 2, inputs=["other"]), "?stage=shadow")
    gateway.file.write_text(gateway.file.read_text().replace("x, other FROM", "x FROM"))
    assert gateway.cli("reload").returncode == 0
    assert (scores(gateway, 1), state(gateway)["candidate"]) == ([1], None)
    assert "takes `other`" in state(gateway)["trouble"]


def test_a_disk_that_cannot_be_written_changes_nothing_but_a_bad_version_still_stops(running):
    gateway = running()
    push(gateway, bundle(times(1_000), 2))
    (obstacle := gateway.data_dir / "models" / "m" / ".state.json.new").mkdir()
    assert "cannot write" in act(gateway, "rollback")
    assert set(scores(gateway, *[1] * 50)) == {1_000}
    assert (scores(gateway, 1), state(gateway)["live"]) == ([1], "2")
    obstacle.rmdir()
    until_live(gateway, "1")


def test_a_damaged_shelf_is_named(running):
    gateway = running()
    gateway.stop()
    assert "version 1 is live" in gateway.cli("model", "list").stdout
    (file,) = gateway.data_dir.glob("models/m/*.bundle")
    file.write_bytes(file.read_bytes()[:100])
    assert "to start again from the model's `path`" in gateway.cli("check").stderr


def test_a_model_that_is_not_trained_yet_gives_nulls_until_one_comes(start):
    gateway = start(
        support.site(model='inputs = ["x"]\noutputs = ["y"]\ntrain = { task = "regressor", label = "other" }')
    )
    assert scores(gateway, 1) == [None]
    assert push(gateway, bundle(times(2), 1))["trial"] is None
    crash(gateway)
    assert scores(gateway, 1) == [2]
