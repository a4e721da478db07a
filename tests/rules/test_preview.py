"""A preview gives what the engine would have raised; and a change of rules leaves all else as it was."""

import random

import msgspec
import pytest

from gateway.rules import rehearsal
from gateway.rules.book import RuleBook
from gateway.rules.preview import order_for
from gateway.rules.rule import Rule
from gateway.times import format_time
from tests.core.bench import SECOND, Bench

SITE = """
data_dir = "."

[streams.readings]
time = "ts"
fields = { ts = "time", motor = "text", line = "int", degrees = "float" }

[pipelines.watch]
sql = "SELECT motor, line, avg(degrees) OVER (PARTITION BY motor ROWS 1 PRECEDING) AS degrees FROM readings"
alarm = { name = "filed", key = "motor", silent = "6s" }

[pipelines.lines]
sql = "SELECT line, count(*) % 9 AS degrees FROM readings GROUP BY line"
"""
RULES = {
    "plain": Rule("watch", ["motor"], when="degrees > 6"),
    "band": Rule("watch", ["motor", "line"], when="degrees > 6", clear="degrees < 3"),
    "held": Rule("watch", ["motor"], when="degrees > 4", hold="3s"),
    "whole": Rule("watch", when="degrees > 2", clear="degrees < 2", hold="2s"),
    "quiet": Rule("watch", ["motor"], silent="4s"),
    "current": Rule("lines", ["line"], when="degrees > 5", hold="1s"),
}


def put_in_force(bench, book):
    bench.site = book.site
    bench.engine.change_alarms(book.site, bench.age)


def play(bench, dice, seconds, restarts=0.0, each_second=lambda: None):
    """Devices with wrong clocks, gaps and readings out of order."""
    for _ in range(seconds):
        for motor in dice.sample(["a", "b", "c", None], dice.choice([0, 0, 1, 2, 3])):
            ts = bench.wall + dice.choice([0, 0, 0, -2, 1, -3_600]) * SECOND
            degrees = dice.choice([None, *range(10)])
            bench.feed({"motor": motor, "line": dice.randrange(2), "degrees": degrees, "ts": format_time(ts)})
            if dice.random() < restarts:
                bench.engine.save_age(bench.age)
                bench.restart()
                bench.wall += 500 * SECOND
                bench.feed({"motor": "a", "line": 0, "degrees": 5})
        each_second()
        bench.wait(1)


def previewed(bench, filed, rule):
    order = msgspec.structs.replace(order_for(filed, bench.engine, rule), now=bench.wall)
    return rehearsal.rehearse(msgspec.json.decode(msgspec.json.encode(order), type=rehearsal.Order))


@pytest.mark.parametrize("seed", range(6))
def test_a_preview_equals_what_the_engine_raised(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(rehearsal, "_ROWS_PER_READ", 7)
    bench = Bench(tmp_path, SITE)
    book = RuleBook.load(bench.site)
    for name, rule in RULES.items():
        book = book.plus(name, rule)
    put_in_force(bench, book)
    play(bench, random.Random(seed), 120, restarts=0.02)
    for name, rule in RULES.items():
        live = bench.rows(f"SELECT key, raised_at, cleared_at FROM alarms WHERE name = '{name}'")
        live = [[key, format_time(raised), cleared and format_time(cleared)] for key, raised, cleared in live]
        report = previewed(bench, book.filed, rule)
        assert live, name
        assert sorted((list(each.values()) for each in report["alarms"]), key=repr) == sorted(live, key=repr), name
        assert (report["count"], report["keys"]) == (len(live), len({key for key, _, _ in live}))
        assert (report["rows"], report["complete"]) == (bench.column("SELECT count(*) FROM readings")[0], True)
    bench.close()


def test_a_preview_takes_the_newest_rows_that_it_may(tmp_path, monkeypatch):
    bench, rule = Bench(tmp_path, SITE), RULES["plain"]
    nothing = {"rows": 0, "from": None, "until": None, "complete": True, "count": 0, "keys": 0, "alarms": []}
    assert previewed(bench, bench.site, rule) == nothing
    bench.feed(*({"motor": f"m{n}", "degrees": 9} for n in range(500)))
    monkeypatch.setattr(rehearsal, "FIRST_ROWS", 40)
    monkeypatch.setattr(rehearsal, "MOST_ROWS", 150)
    monkeypatch.setattr(rehearsal, "USUAL_SECONDS", 1_000)
    report = previewed(bench, bench.site, rule)
    assert (report["rows"], report["count"], report["complete"]) == (150, 150, False)
    assert [each["key"] for each in report["alarms"]] == [f"m{n}" for n in range(499, 399, -1)]
    bench.close()


def test_changing_one_rule_disturbs_no_window_timer_or_other_alarm(tmp_path):
    calm, busy = Bench(tmp_path / "calm", SITE), Bench(tmp_path / "busy", SITE)
    empty, dice = RuleBook.load(busy.site), random.Random(0)

    def change():
        put_in_force(busy, dice.choice([empty, empty.plus("other", dice.choice(list(RULES.values())))]))

    play(calm, random.Random(1), 60)
    play(busy, random.Random(1), 60, each_second=change)
    for query in (
        "SELECT motor, line, degrees FROM watch",
        "SELECT line, degrees FROM lines",
        "SELECT key, raised_at, cleared_at FROM alarms WHERE name = 'filed'",
    ):
        assert busy.rows(query) == calm.rows(query) != []
    calm.close()
    busy.close()
