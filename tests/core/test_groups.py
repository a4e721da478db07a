"""GROUP BY: event-time windows, and current rows."""

import json
import random
import statistics
from collections import defaultdict
from datetime import datetime
from itertools import pairwise

import pytest

from gateway.times import format_time
from tests.core.bench import SECOND, T0

START = T0 // SECOND
ANY_YEAR = 'earliest = "1900-01-01"'


def site(sql, options="", rest="", top=""):
    return f"""
        {top}
        [streams.s]
        time = "ts"
        {options}
        fields = {{ k = "text", ts = "time", x = "int" }}
        [pipelines.p]
        sql = '''{sql} '''
        {rest}
    """


def at(second, x=1, k="a"):
    return {"k": k, "ts": START + second, "x": x}


COUNTS = "SELECT k, window_start, window_end, sum(x) AS total FROM s GROUP BY k, {}"
MINUTES = COUNTS.format("tumble(ts, INTERVAL '1' MINUTE)")


def windows(gateway):
    return gateway.rows(f"SELECT k, window_start / {SECOND} - {START}, total FROM p")


def fixed(size, slide):
    def split(events):
        groups = defaultdict(list)
        for event in events:
            for start in range(event["ts"] // slide * slide, event["ts"] - size, -slide):
                groups[start, start + size].append(event)
        return groups

    return split


def sessions(events):
    runs = []
    for event in events:
        if not runs or event["ts"] >= runs[-1][-1]["ts"] + 6:
            runs.append([])
        runs[-1].append(event)
    return {(run[0]["ts"], run[-1]["ts"] + 6): run for run in runs}


def ewma(values):
    mean = values[0]
    for value in values[1:]:
        mean += 0.25 * (value - mean)
    return mean


AGGREGATES = {
    "count(*)": len,
    "avg(x)": statistics.mean,
    "min(x)": min,
    "median(x)": statistics.median,
    "count(DISTINCT x)": lambda values: len(set(values)),
    "stddev_pop(x)": statistics.pstdev,
    "first(x) - last(x)": lambda values: values[0] - values[-1],
    "count(*) FILTER (WHERE x > 4)": lambda values: sum(value > 4 for value in values),
    "increase(x)": lambda values: sum(b - a if b >= a else b for a, b in pairwise(values)),
    "ewma(x, 0.25)": ewma,
    "baseline(x, 2)": lambda values: statistics.mean(values[:2]),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("window", "split"),
    [
        ("tumble(ts, INTERVAL '30' SECOND)", fixed(30, 30)),
        ("hop(ts, INTERVAL '7' SECOND, INTERVAL '30' SECOND)", fixed(30, 7)),
        ("session(ts, INTERVAL '6' SECOND)", sessions),
    ],
)
def test_arrival_order_within_lateness_changes_no_result(bench, eager_snapshots, window, split, seed):
    rng = random.Random(seed)
    events = [at(second, rng.randrange(9), key) for key in "ab" for second in range(500) if rng.random() < 0.3]
    items = ", ".join(f"{call} AS c{number}" for number, call in enumerate(AGGREGATES))
    sql = f"SELECT k, window_start, window_end, {items} FROM s GROUP BY k, {window} HAVING c0 > 1 AND max(x) > 2"
    gateway = bench(site(sql, 'lateness = "20s"', top=f"limits.window_memory = '{['1B', '9MB'][seed % 2]}'"))
    arriving = sorted(events, key=lambda event: event["ts"] + rng.uniform(0, 20))
    while arriving:
        size = rng.choice([1, 5, 90])
        gateway.fail_to_commit(at(10_000), *arriving[: size * 2])
        gateway.feed(*arriving[:size])
        arriving = arriving[size:]
        if rng.random() < 0.3:
            gateway.restart()
    assert gateway.rows("SELECT count(*) > 10 FROM p") == [(1,)]
    gateway.finish()

    expected = [
        (key, start * SECOND, end * SECOND, *(compute(values) for compute in AGGREGATES.values()))
        for key in "ab"
        for (start, end), run in sorted(split([event for event in events if event["k"] == key]).items())
        if len(values := [event["x"] for event in run]) > 1 and max(values) > 2
    ]
    rows = [tuple(row.values())[3:] for row in gateway.dicts("p ORDER BY k, window_start")]
    assert [row[:3] for row in rows] == [row[:3] for row in expected]
    assert [row[3:] for row in rows] == [pytest.approx(row[3:]) for row in expected]
    assert gateway.rows("SELECT * FROM _late") == []


def test_a_window_closes_on_its_own_keys_time_and_a_late_event_is_kept_visible(bench):
    gateway = bench(site(MINUTES, rest='publish = "out"'))
    gateway.feed(at(10), at(5, 2), at(30, k="b"), at(60, 4), at(59, 8), at(40, 16, "b"), at(3_600, 32), at(61, 64))
    assert windows(gateway) == [("a", 0, 3), ("a", 60, 4)]
    assert json.loads(gateway.published[0][1])["window_end"] == "2026-01-01T00:01:00Z"
    assert gateway.rows("SELECT x, pipeline, key FROM _late JOIN s USING (_seq)") == [
        (8, "p", '["a"]'),
        (64, "p", '["a"]'),
    ]
    assert gateway.engine.counts["p", "late"] == 2


@pytest.mark.parametrize("leap", [2 * 10**9, 10**7, -START + 9])
@pytest.mark.parametrize("place", [0, 3])
def test_one_wild_time_spoils_nothing(bench, leap, place):
    gateway, events = bench(site(MINUTES, ANY_YEAR)), [at(second) for second in range(0, 200, 10)]
    for event in [*events[:place], at(leap, 100), *events[place:]]:
        gateway.feed(event)
        gateway.restart()
    assert [row for row in windows(gateway) if row[2] < 100] == [("a", 0, 6), ("a", 60, 6), ("a", 120, 6)]
    assert len(windows(gateway)) + len(gateway.rows("SELECT * FROM _late")) == 4


@pytest.mark.parametrize("wild", [[400_000], range(10**8, 10**8 + 500, 10)])
def test_a_key_whose_clock_comes_back_is_not_wedged(bench, wild):
    gateway = bench(site(MINUTES))
    gateway.feed(at(0), *map(at, wild), *(at(second) for second in range(10, 310, 10)))
    assert windows(gateway)[-2:] == [("a", 180, 6), ("a", 240, 6)]
    gateway.finish()
    assert sum(row[2] for row in windows(gateway)) + len(gateway.rows("SELECT * FROM _late")) == 31 + len(wild)


def test_a_wrong_clock_on_the_box_loses_nothing(bench):
    gateway = bench(site(MINUTES))
    gateway.wall = 0
    gateway.feed(at(0), at(10), at(60))
    assert windows(gateway) == [("a", 0, 2)]


def test_an_idle_key_closes_once_even_across_restarts_and_not_while_paused(bench):
    gateway = bench(site(MINUTES, 'idle = "100s"'))
    gateway.feed(at(0), at(0, k="b"))
    gateway.wait(60)
    gateway.feed(at(1, k="b"))
    gateway.engine.hold("s", True, gateway.age)
    gateway.wait(1_000)
    gateway.engine.hold("s", False, gateway.age)
    gateway.wait(20)
    assert windows(gateway) == []
    gateway.wait(30)
    assert windows(gateway) == [("a", 0, 1)]
    gateway.restart()
    gateway.wait(200)
    gateway.restart()
    gateway.feed(at(70), at(2))
    assert windows(gateway) == [("a", 0, 1), ("b", 0, 2)]
    assert len(gateway.rows("SELECT * FROM _late")) == 1


@pytest.mark.parametrize(
    ("size", "time", "start", "end"),
    [
        ("1' DAY", "2026-03-29T12:00", "2026-03-28T23:00:00Z", "2026-03-29T22:00:00Z"),
        ("1' DAY", "2026-10-25T22:30", "2026-10-24T22:00:00Z", "2026-10-25T23:00:00Z"),
        ("1' HOUR", "2026-10-25T01:30", "2026-10-25T01:00:00Z", "2026-10-25T02:00:00Z"),
        ("1' MONTH", "2026-03-31T21:59", "2026-02-28T23:00:00Z", "2026-03-31T22:00:00Z"),
        ("3' MONTH", "1969-12-01T00:00", "1969-09-30T23:00:00Z", "1969-12-31T23:00:00Z"),
    ],
)
def test_windows_follow_a_zones_calendar(bench, size, time, start, end):
    gateway = bench(site(COUNTS.format(f"tumble(ts, INTERVAL '{size}, 'Europe/Berlin')"), ANY_YEAR))
    gateway.feed({"ts": datetime.fromisoformat(time).isoformat()})
    gateway.finish()
    assert [tuple(map(format_time, row)) for row in gateway.rows("SELECT window_start, window_end FROM p")] == [
        (start, end)
    ]


def test_windows_stack_and_all_close_at_the_end(bench):
    hours = "SELECT max(total) AS peak, count(*) AS n FROM p GROUP BY tumble(window_start, INTERVAL '1' HOUR)"
    hours = f'[pipelines.h]\nsql = "{hours}"'
    rank = "[pipelines.r]\nsql = 'SELECT total - lag(total) OVER () AS change FROM p'"
    gateway = bench(site(COUNTS.format("hop(ts, INTERVAL '1' MINUTE, INTERVAL '2' MINUTE)"), rest=f"{hours}\n{rank}"))
    gateway.feed(at(60), at(120, 2), at(600, 4))
    gateway.restart()
    gateway.finish()
    assert gateway.rows("SELECT peak, n FROM h") == [(4, 5)]
    assert gateway.column("SELECT change FROM r") == [None, 2, -1, 2, 0]


def test_a_closed_window_that_cannot_be_sent_is_set_aside_and_wedges_nothing(bench):
    gateway = bench(site(MINUTES, 'idle = "1m"', 'publish = "out/{total}"'))
    gateway.feed(at(0, None), at(60, 5), at(120, None))
    gateway.wait(100)
    gateway.wait(100)
    assert gateway.rows("SELECT count(*) FROM s") == [(3,)]
    assert [topic for topic, _ in gateway.published] == ["out/5"]
    assert gateway.column("SELECT stream FROM rejects") == ["p", "p"]


def test_a_plain_group_by_keeps_one_current_row_for_each_key(bench):
    sql = "SELECT upper(k) AS name, sum(x) AS total, max(ts) AS latest FROM s GROUP BY 1 HAVING total < 10"
    after = "publish = 'out'\n[pipelines.q]\nsql = 'SELECT name, total FROM p'"
    gateway = bench(site(sql, 'keep = "1m"', after))
    gateway.feed(at(0, 1), at(1, 2, "A"), at(2, 5, "b"), at(3, 5, "b"), at(4, 3, None))
    assert gateway.rows("SELECT name, total FROM q") == [("A", 1), ("A", 3), ("B", 5), (None, 3)]
    assert json.loads(gateway.published[1][1]) == {"name": "A", "total": 3, "latest": "2026-01-01T00:00:01Z"}
    gateway.wait(600)
    gateway.restart()
    gateway.feed(at(5, 4))
    assert gateway.rows("SELECT name, total FROM p ORDER BY 1") == [(None, 3), ("A", 7)]


def test_a_group_may_look_its_key_up_in_a_table(bench):
    sql = "SELECT s.k, sum(x) * (SELECT rate FROM rates WHERE rates.k = s.k) AS cost FROM s GROUP BY k"
    gateway = bench(site(sql, top="tables.rates.columns = 'k TEXT PRIMARY KEY, rate INT'"))
    gateway.db.execute("INSERT INTO rates VALUES ('a', 10), ('b', 100)")
    gateway.feed(at(0, 1), at(0, 2, "b"), at(1, 3))
    assert gateway.rows("SELECT k, cost FROM p") == [("a", 40), ("b", 200)]
