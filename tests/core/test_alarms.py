import json
import random

import pytest

from gateway.errors import ConfigError
from tests.core.bench import SECOND, T0


def site(alarm, rest=""):
    return f"""
        [streams.s]
        time = "ts"
        fields = {{ k = "text", ts = "time", x = "float" }}
        [pipelines.heat]
        sql = "SELECT k, x FROM s"
        alarm = {alarm}
        {rest}
    """


def readings(*values, k="a", first=0):
    return [{"k": k, "ts": T0 // SECOND + 10 * at, "x": x} for at, x in enumerate(values, first)]


def history(gateway):
    return gateway.rows(f"SELECT key, (raised_at - {T0}) / {SECOND}, (cleared_at - {T0}) / {SECOND} FROM alarms")


HOT = '{ key = "k", when = "x > 9", clear = "x < 5", severity = "critical" }'


def test_hysteresis_and_null_neither_raises_nor_clears(bench):
    gateway = bench(site(HOT))
    gateway.feed(*readings(None, 7, 10, 7, None, 11, 4, 7, 10), *readings(10, k="b/+%"))
    assert history(gateway) == [("a", 20, 60), ("a", 80, None), ("b/+%", 0, None)]
    assert [topic for topic, _ in gateway.published] == ["alarms/heat/a"] * 3 + ["alarms/heat/b%2F%2B%25"]
    assert json.loads(gateway.published[1][1]) == {
        "name": "heat",
        "key": "a",
        "severity": "critical",
        "raised_at": "2026-01-01T00:00:20Z",
        "cleared_at": "2026-01-01T00:01:00Z",
        "acknowledged_at": None,
        "state": "cleared",
    }


def test_a_fault_across_a_restart_is_one_alarm(bench):
    gateway = bench(site('{ key = "k", when = "x > 9" }'))
    gateway.fail_to_commit(*readings(10, k="b"))
    gateway.feed(*readings(10))
    gateway.fail_to_commit(*readings(0))
    gateway.restart()
    gateway.feed(*readings(10, 9, first=1), *readings(0, k="b"))
    assert history(gateway) == [("a", 0, 20)]


def test_hold_counts_event_time_and_begins_again_after_a_good_reading(bench):
    gateway = bench(site('{ key = "k", when = "x > 9", hold = "30s" }'))
    for reading in readings(10, 10, 10, 0, 10, None, 10, 10, 0):
        gateway.feed(reading)
        gateway.restart()
    assert history(gateway) == [("a", 70, 80)]


def test_hold_runs_out_though_the_device_says_no_more(bench):
    stop = 'publish = [{ topic = "stop/{k}", on = "raise" }, { topic = "go/{k}", on = "clear", payload = "{x}" }]'
    gateway = bench(site('{ key = "k", when = "x > 9", hold = "30s" }', stop))
    gateway.feed(*readings(10), *readings(10, 0, k="b"))
    gateway.wait(20)
    assert history(gateway) == []
    gateway.wait(20)
    gateway.feed(*readings(1, first=9))
    assert history(gateway) == [("a", 30, 90)]
    assert [sent for sent in gateway.published if "alarms" not in sent[0]] == [
        ("stop/a", '{"k":"a","x":10.0}'),
        ("go/a", "1.0"),
    ]


def test_silence_is_timed_by_running_time_and_cleared_by_the_next_reading(bench):
    gateway = bench(site(f'[{HOT}, {{ name = "quiet", key = "k", silent = "1m" }}]'))
    gateway.feed(*readings(0), *readings(0, k="b"))
    gateway.wall += 86_400 * SECOND
    gateway.wait(40)
    gateway.wall -= 86_400 * SECOND
    gateway.feed(*readings(0))
    gateway.wait(40)
    assert history(gateway) == [("b", 80, None)]
    gateway.engine.save_age(gateway.age)
    gateway.restart()
    gateway.wait(40)
    gateway.feed(*readings(0, k="b"))
    gateway.wait(40)
    assert history(gateway) == [("b", 80, 120), ("a", 160, None)]


def test_an_event_that_is_rejected_raises_nothing(bench):
    gateway = bench(site(HOT, 'publish = "out/{k}"'))
    gateway.feed(*readings(10), *readings(10, k=None), *readings(0, first=1))
    assert history(gateway) == [("a", 0, 10)]


def test_an_alarm_taken_out_of_the_configuration_is_cleared_and_history_is_bounded(bench):
    gateway = bench("limits.alarms = 3" + site(HOT))
    gateway.feed(*readings(10, k="b"), *readings(*[10, 0] * 9))
    gateway.wait(1)
    assert [key for key, _, _ in history(gateway)] == ["b", "a", "a", "a"]
    gateway.restart(site("[]"))
    assert gateway.rows("SELECT count(*) FROM alarms WHERE cleared_at IS NULL") == [(0,)]


def test_the_keys_watched_for_silence_are_bounded(bench):
    gateway = bench("limits.watched_keys = 2" + site('{ key = "k", silent = "1m" }'))
    gateway.feed(*({"k": key} for key in "abcab"))
    gateway.wait(100)
    assert [key for key, _, _ in history(gateway)] == ["a", "b"]
    assert gateway.engine.counts["heat", "unwatched"] == 1


def test_a_long_key_counts_as_several(bench):
    gateway = bench("limits.watched_keys = 5" + site('{ key = "k", silent = "1m" }'))
    gateway.feed(*({"k": key} for key in ["a" * 800, "b", "c"]))
    gateway.wait(100)
    assert [key[0] for key, _, _ in history(gateway)] == ["a", "b"]


def test_the_keys_that_wait_out_a_hold_are_bounded_and_raised_ones_make_room(bench):
    gateway = bench("limits.watched_keys = 2" + site('{ key = "k", when = "x > 9", hold = "30s" }'))
    gateway.feed(*({"k": key, "ts": T0 // SECOND, "x": 10} for key in "abc"))
    gateway.wait(100)
    gateway.feed(*readings(10, 10, 10, 10, k="d"))
    assert [key for key, _, _ in history(gateway)] == ["a", "b", "d"]
    assert gateway.engine.counts["heat", "unwatched"] == 1


@pytest.mark.parametrize("seed", range(4))
def test_raised_keys_leave_memory_and_no_answer_changes(bench, seed):
    chance, roomy, tight = random.Random(seed), bench(site(HOT)), bench("limits.watched_keys = 3" + site(HOT))
    for at in range(150):
        batch = [readings(chance.choice([0, 7, 10, 10]), k=str(chance.randrange(40)), first=at)[0] for _ in range(5)]
        if chance.random() < 0.2:
            tight.fail_to_commit(*({**each, "x": 10 - each["x"]} for each in batch))
        if chance.random() < 0.05:
            tight.restart()
        roomy.feed(*batch)
        tight.feed(*batch)
        assert len(tight.engine._alarms[0]._keys.states) <= 3
    assert (history(tight), tight.published) == (history(roomy), roomy.published)
    assert sum(cleared is None for _, _, cleared in history(tight)) > 10


def test_at_the_end_of_the_input_a_hold_that_has_run_out_is_raised(bench):
    gateway = bench(site('{ key = "k", when = "x > 9", hold = "30s" }'))
    gateway.wall += 40 * SECOND
    gateway.feed(*readings(10), *readings(10, k="b", first=4))
    gateway.finish()
    assert history(gateway) == [("a", 30, None)]


def test_a_condition_can_name_columns_that_are_keywords(bench):
    names = ["on", "order", "group", "index", "from", "null"]
    selected = ", ".join(f'x AS "{name}"' for name in names)
    alarm = "{{ key = 'k', when = '{}' }}".format(" AND ".join(f'"{name}" > 9' for name in names))
    gateway = bench(site(alarm).replace('"SELECT k, x FROM s"', f"'SELECT k, {selected} FROM s'"))
    gateway.feed(*readings(1, 10, 1))
    assert history(gateway) == [("a", 10, 20)]


def test_a_condition_of_thousands_of_terms_is_refused_in_words(bench):
    with pytest.raises(ConfigError, match=r"too long|too large|too deeply"):
        bench(site(f"{{ when = '{' OR '.join(['x = 1'] * 3_000)}' }}"))
