"""What a reload or a restart must leave as it is."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from hil.harness import wait_until
from tests.lifecycle import support
from tests.lifecycle.support import alarms, bundle, launched, push, scores, state, times
from tests.mqtt.helpers import crash


@pytest.fixture
def bare(site):
    config = support.site(model='inputs = ["x"]\noutputs = ["y"]', pipeline="")
    gateway = site(config.replace("m.bundle", "m.onnx"))
    (gateway.folder / "m.onnx").write_bytes(times(1))
    return gateway.start()


def reloaded(gateway, old="", new=""):
    gateway.file.write_text(gateway.file.read_text().replace(old, new))
    status, body = gateway.request("/v1/reload", {})
    assert status == 200, body


def test_a_bare_file_that_changed_before_an_update_does_not_undo_it(bare):
    (bare.folder / "m.onnx").write_bytes(times(5))
    push(bare, bundle(times(2), 2))
    crash(bare)
    assert scores(bare, 1) == [2]


def test_the_names_for_a_bare_file_undo_an_update_only_if_it_lacks_the_outputs(bare):
    push(bare, bundle(times(2), 2))
    reloaded(bare, 'inputs = ["x"]', 'inputs = ["x", "other"]')
    assert scores(bare, 1) == [2]
    reloaded(bare, '["x", "other"]\noutputs = ["y"]', '["x"]\noutputs = ["z"]')
    assert bare.post("s", {"x": 1})[1]["p"][0]["z"] == 1
    reloaded(bare, 'inputs = ["x"]', 'inputs = ["other"]')
    assert bare.post("s", {"x": 1, "other": 3})[1]["p"][0]["z"] == 3


def test_a_model_that_is_removed_during_a_check_takes_no_update(site):
    gateway = launched(site(support.site()))
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(push, gateway, bundle(times(2), 2))
        wait_until((gateway.data_dir / "models" / "m" / "incoming").exists)
        reloaded(gateway, support.site(), "# none")
        reloaded(gateway, "# none", support.site())
        # On a busy machine the check may end before the first reload.
        expected = [1] if "removed" in answer.result() else [2]
    assert scores(gateway, 1) == expected
    crash(gateway)
    assert scores(gateway, 1) == expected


def test_drift_stands_through_a_reload(site):
    gateway = launched(site(support.site(model='drift = { window = "1s", min_rows = 100 }')))
    push(gateway, bundle(times(1), 2))
    wait_until(lambda: scores(gateway, *[50] * 100) and alarms(gateway, "_drift"))
    reloaded(gateway)
    scores(gateway, 50)
    assert state(gateway)["drifted"]
    reloaded(gateway, "min_rows = 100", "min_rows = 100_000")
    scores(gateway, 50)
    assert alarms(gateway, "_drift") == [("m", False)]


def test_outputs_can_be_chosen_anew(site):
    both = bundle(support.with_a_second_output("Neg"), 1, outputs=["y", "z"])
    gateway = launched(site(support.site(model='outputs = ["y", "z"]')), both)
    assert gateway.post("s", {"x": 1})[1]["p"][0]["z"] == -1
    reloaded(gateway, '["y", "z"]', '["y"]')
    assert [gateway.post("s", {"x": 1})[1]["p"][0].keys() & {"y", "z"} for _ in range(2)] == [{"y"}] * 2


def test_a_comparison_of_huge_answers_does_not_keep_it_from_starting(site):
    gateway = launched(site(support.site()), bundle(support.in_double_precision(), 1))
    push(gateway, bundle(support.in_double_precision(), 2))
    scores(gateway, *[1.7e308] * 3)
    wait_until(
        lambda: gateway.stored("SELECT 1 FROM _meta WHERE value LIKE '%\"rows\":3,%'"), "the figures to be saved"
    )
    crash(gateway)
    assert state(gateway)["comparison"]["rows"] == 3
