"""Spellings that users reach for, and mistakes that must not pass."""

import pytest

from gateway.errors import ConfigError
from tests.core.bench import T0
from tests.core.sites import FIELDS, MINUTE, TUMBLE, event, site


def test_timer_star_over_a_pipeline_with_hidden_columns(bench):
    rest = 'columns = ["x"]\npublish = "o/{k}"\n[pipelines.q]\nevery = "1m"\nsql = "SELECT * FROM p"'
    gateway = bench(site("SELECT k, x FROM s", rest, stream='id = "n"'))
    gateway.feed(event())
    gateway.wait(130)
    assert gateway.rows("SELECT x FROM q") == [(1,)]


def test_minutes_roll_up_into_hours(bench):
    hours = "SELECT window_start, sum(tot) AS a FROM p GROUP BY tumble(window_start, INTERVAL '1' HOUR)"
    gateway = bench(site(TUMBLE, f'[pipelines.q]\nsql = "{hours}"'))
    gateway.feed(event(0), event(61), event(122))
    gateway.finish()
    assert gateway.rows("SELECT window_start, a FROM q") == [(T0, 3)]


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (f"SELECT count(*) AS a FROM s GROUP BY k, window_start, tumble(ts, {MINUTE})", [2]),
        ("SELECT n / 10 * 10 AS a FROM s GROUP BY n / 10", [10]),
        ("SELECT k, sum(x) AS x, count(*) AS a FROM s GROUP BY k HAVING x > 3 AND min(x) < 0", [2]),
        ("SELECT avg(x) OVER () AS x, x AS a FROM s QUALIFY x < 3", [-3, 7]),
        ("SELECT x AS a FROM s UNION ALL SELECT n FROM s; -- done", [-3, 12, 7, 13]),
    ],
)
def test_natural_sql(bench, sql, expected):
    gateway = bench(site(sql))
    gateway.feed(event(x=-3, n=12), event(x=7, n=13))
    gateway.finish()
    assert gateway.column("SELECT a FROM p") == expected


@pytest.mark.parametrize("name", ["offset", "window", "lock", "cube", "rollup", "fetch", "grant", "xor", "lateral"])
def test_names_that_sqlite_allows(bench, name):
    gateway = bench(site(f"SELECT {name}, count(*) AS c FROM s GROUP BY {name}", fields=f'{FIELDS}, {name} = "int"'))
    gateway.feed({name: 7})
    assert gateway.rows(f"SELECT {name}, c FROM p") == [(7, 1)]


@pytest.mark.parametrize(
    ("sql", "rest", "reason"),
    [
        ("SELECT sum(x) OVER (PARTITION BY sum(n)) AS a FROM s", "", "itself a window's result"),
        ("SELECT sum(x) FILTER (WHERE x > avg(x) OVER ()) OVER () AS a FROM s", "", "inside another"),
        ("SELECT count(*) AS c FROM s GROUP BY k, tumble(ts, 60)", "", "microseconds"),
        ("SELECT count(*) OVER (ORDER BY ts RANGE 60 PRECEDING) AS c FROM s", "", "microseconds"),
        ("SELECT window_end FROM s GROUP BY tumble(ts, 9223372036854775807 * 4)", "", "1,000 years"),
        ("SELECT k, count(*) AS c FROM s GROUP BY k WITH ROLLUP", "", "pipelines.p.sql"),
        ("SELECT k, count(*) AS c FROM s GROUP BY ROLLUP(k)", "", "pipelines.p.sql"),
        ("SELECT local(ts, 'Europe/Berlinn') AS d FROM s", "", "time zone"),
        ("SELECT k FROM s", 'alarm = { when = "k IN t" }', "only its row"),
        ("SELECT * FROM (VALUES (1, 2))", 'every = "1m"', "List them"),
        ("SELECT sum(n) AS n FROM s GROUP BY k", '[pipelines.q]\nsql = "SELECT last(n) AS a FROM p"', "current rows"),
    ],
)
def test_mistakes_are_refused(bench, sql, rest, reason):
    with pytest.raises(ConfigError, match=reason):
        bench(site(sql, rest))


def test_a_keys_latest_row_is_found_by_an_index(bench):
    sql = "SELECT (SELECT x FROM s o WHERE o.k = s.k AND o._seq < s._seq ORDER BY ts DESC LIMIT 1) AS y FROM s"
    assert bench(site(sql)).column("SELECT name FROM sqlite_schema WHERE name GLOB '_for *'") == ["_for s(k, ts)"]
