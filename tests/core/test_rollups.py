"""GROUP BY over a table, or over current rows."""

import json
import random
import statistics
from unittest.mock import Mock

import pytest

from gateway.batch.run import plan_batch, run_batch
from gateway.core.steps import rollup, watch
from gateway.errors import ConfigError
from tests.core.test_watching import load

WRITES = '''
[streams.writes]
fields = { op = "text", sku = "text", category = "text", store = "int", n = "int", price = "float" }

[tables.stock]
columns = "sku TEXT PRIMARY KEY, category TEXT, store INTEGER, n INTEGER CHECK (n > -5), price REAL"

[pipelines.write]
sql = "SELECT * FROM writes"
procedure = """
REPLACE INTO stock SELECT :sku, :category, :store, :n, :price WHERE :op IN ('put', 'abort');
UPDATE stock SET n = n - :n WHERE :op = 'swap' AND sku = :sku;
UPDATE stock SET n = n + :n WHERE :op = 'swap' AND sku = :category;
UPDATE stock SET n = n - 1, store = :store WHERE :op = 'move' AND category IS :category;
DELETE FROM stock WHERE (:op = 'delete' AND sku = :sku) OR (:op = 'empty' AND store = :store);
SELECT abort('no') WHERE :op = 'abort'
"""
'''
LEVELS = {
    "categories": """SELECT store, category, count(*) AS items, sum(n * price) AS value, min(price) AS least,
        max(sku) AS top, avg(n) AS mean, count(DISTINCT n) AS sizes, count(price) FILTER (WHERE n > 2) AS many
        FROM stock WHERE n IS NOT 4 GROUP BY store, category""",
    "stores": """SELECT store, sum(items) AS items, total(value) AS value, min(least) AS least, max(mean) AS mean
        FROM categories GROUP BY 1 HAVING sum(items) > 1""",
    "chain": "SELECT count(*) AS stores, sum(value) AS value, max(items) - min(items) AS spread FROM stores",
    "sizes": "SELECT items % 2 AS odd, count(*) AS categories FROM categories GROUP BY odd",
}
STACK = WRITES + "".join(f'[pipelines.{name}]\nsql = """{sql}"""\n' for name, sql in reversed(LEVELS.items()))
READERS = """
[pipelines.news]
sql = "SELECT * FROM changes(stores)"
publish = "news/{store}"
alarm = { key = "store", when = "items > 3" }

[pipelines.pace]
sql = "SELECT _op, sku, count(*) OVER (PARTITION BY sku ROWS 5 PRECEDING) AS pace FROM changes(stock)"
publish = "pace/{sku}"
"""


def put(sku, category="c", store=1, n=1, price=1.0):
    return {"op": "put", "sku": sku, "category": category, "store": store, "n": n, "price": price}


def random_write(rng):
    op = rng.choice(["put"] * 9 + ["delete", "delete", "swap", "move", "move", "empty", "abort"])
    sku = rng.choice([*"abcdefghijkl", "not/a/topic"])
    n, price = rng.choice([None, -9, *range(6)]), rng.choice([None, *(rng.randrange(-8, 99) / 4 for _ in range(5))])
    return put(sku, rng.choice(["a", "b", None]), rng.randrange(3), n, price) | {"op": op}


def assert_as_sqlite(site, levels):
    """Each level is worked out from the table, by way of all those below it."""
    named = "WITH " + ", ".join(f"{name} AS ({sql})" for name, sql in levels.items())
    for name in levels:
        query = f"SELECT {', '.join(site.site.pipelines[name].columns)} FROM {name}"
        assert sorted(site.rows(query), key=repr) == sorted(site.rows(f"{named} {query}"), key=repr), name


@pytest.mark.parametrize("seed", range(4))
def test_every_level_equals_sqlites_however_events_are_batched(bench, monkeypatch, seed):
    for module in (watch, rollup):
        monkeypatch.setattr(module, "CHANGES_PER_SLICE", 1 + 2 * seed)
    rng, whole, single = random.Random(seed), bench(STACK + READERS), bench(STACK + READERS, event_by_event=True)
    assert whole.engine._schedule.in_turn == []
    for round_ in range(30):
        writes = [random_write(rng) for _ in range(rng.randint(1, 15))]
        if rng.random() < 0.2:
            for site in (whole, single):
                load(site, "stock", f"sku,category,store,n\nx{round_},a,1,2\ny/{round_},b,2,3\n")
        if rng.random() < 0.3:
            whole.fail_to_commit(*(random_write(rng) for _ in range(5)))
        if rng.random() < 0.2:
            whole.restart()
        whole.feed(*writes)
        for write in writes:
            single.feed(write)
        assert_as_sqlite(whole, LEVELS)
    for table in [*LEVELS, *(f"_log_{name}" for name in LEVELS), "news", "pace", "rejects", "stock"]:
        assert whole.dicts(table) == single.dicts(table), table
    assert whole.dicts("alarms") == single.dicts("alarms") != []
    assert whole.published == single.published
    assert set(whole.column("SELECT _op FROM news")) == {"insert", "update", "delete"}


@pytest.mark.parametrize("seed", range(3))
def test_quantiles_and_spreads_follow_rows_that_come_and_go(bench, seed):
    sql = "SELECT median(price) AS middle, quantile(price, 1) AS most, var_pop(price) AS spread FROM stock"
    rng, site = random.Random(seed), bench(f'{WRITES}[pipelines.prices]\nsql = "{sql}"')
    for _ in range(100):
        site.feed(*(random_write(rng) for _ in range(rng.randint(1, 3))))
        prices = site.column("SELECT price FROM stock WHERE price NOT NULL")
        expected = (statistics.median(prices), max(prices), statistics.pvariance(prices)) if prices else (None,) * 3
        assert site.rows("SELECT middle, most, spread FROM prices") == [expected]


def test_a_huge_value_leaves_no_trace(bench):
    site = bench(STACK)
    site.feed(put("a", price=0.1), put("b", price=0.2), put("c", price=1e300), put("c", price=0.0))
    assert site.column("SELECT value FROM chain") == [0.1 + 0.2]


def test_no_level_shows_half_of_an_event_or_of_a_load(bench):
    site = bench(
        WRITES
        + """
        [pipelines.categories]
        sql = "SELECT category, sum(n) AS n FROM stock GROUP BY category"
        [pipelines.everything]
        sql = "SELECT sum(n) AS n FROM categories"
        alarm = { when = "n != 6" }
        """
    )
    site.feed()
    load(site, "stock", "sku,category,n\na,x,1\nb,y,2\nc,y,3\n")
    site.feed({"op": "swap", "sku": "a", "category": "b", "n": 1}, put("c", "z", n=3))
    assert site.column("SELECT n FROM _log_everything") == [None, 6]
    assert site.column("SELECT category || n FROM _log_categories") == ["x1", "y5", "x0", "y6", "y3", "z3"]
    assert site.rows("SELECT * FROM alarms") == []


def test_it_is_built_from_the_present_rows_when_it_is_new_or_changed_and_never_expires(bench):
    site = bench(WRITES)
    site.feed(put("a"), put("b", "d"), put("c", "d", 2, 2), put("d", "e", 2, 3))
    changed = {name: sql.replace("n IS NOT 4", "n < 3").replace("items % 2", "store") for name, sql in LEVELS.items()}
    for number, levels in enumerate([LEVELS, changed, {}, LEVELS]):
        load(site, "stock", f"sku,category,store,n\nloaded{number},c,1,1\n")
        pipelines = (
            f'[pipelines.{name}]\nsql = """{sql}"""\nkeep = "1s"\nforget = "1s"\n' for name, sql in levels.items()
        )
        site.restart(WRITES + "".join(pipelines))
        site.restart()
        site.feed(put("a", n=number))
        site.wait(3_600)
        site.wait(3_600)
        assert_as_sqlite(site, levels)
    assert (len(site.dicts("categories")), site.dicts("_log_categories")) == (4, [])


def test_a_restart_passes_nothing_on_again(bench):
    site = bench(STACK)
    site.feed(put("a"), put("b"))
    before = site.dicts("_log_chain")
    site.restart(STACK)
    site.feed()
    assert site.dicts("_log_chain") == before


def test_a_loaded_row_that_fails_is_left_out_and_a_failing_stage_leaves_the_totals_right(bench):
    site = bench(
        WRITES
        + """
        [pipelines.categories]
        sql = "SELECT category, sum(json_extract(sku, '$')) AS n FROM stock GROUP BY category"
        publish = "category/{category}"
        [pipelines.everything]
        sql = "SELECT sum(n) AS n FROM categories"
        """
    )
    load(site, "stock", "sku,category\n1,a\n2,b/c\n{,a\n4,d\n")
    site.feed(put("[", "a"))
    assert site.rows("SELECT category, n FROM categories") == [("a", 1), ("b/c", 2), ("d", 4)]
    assert [topic for topic, _ in site.published] == ["category/a", "category/d"]
    assert site.column("SELECT stream FROM rejects") == ["categories", "categories", "writes"]
    assert json.loads(site.column("SELECT payload FROM rejects")[0]) == {"sku": "{", "category": "a"}
    site.feed({"op": "delete", "sku": "{"}, {"op": "delete", "sku": "2"})
    assert (site.column("SELECT n FROM _log_everything"), len(site.reasons())) == ([7, 5], 3)


def test_where_compares_as_the_table_does(bench):
    levels = {"some": "SELECT count(*) AS n FROM stock WHERE category = 'A' AND store = '1'"}
    site = bench(
        WRITES.replace("category TEXT", "category TEXT COLLATE NOCASE") + f'[pipelines.some]\nsql = "{levels["some"]}"'
    )
    site.feed(put("a", "a"), put("b", "A"), put("c", "b"))
    assert site.column("SELECT n FROM some") == [2]


SENSORS = """
[streams.readings]
fields = { sensor = "text", machine = "text", value = "float" }

[pipelines.sensors]
sql = "SELECT sensor, last(machine) AS machine, last(value) AS value FROM readings GROUP BY sensor HAVING value > 0"
forget = "1h"
"""
PLANT = {
    "machines": "SELECT machine, count(*) AS sensors, max(value) AS hottest FROM sensors GROUP BY machine",
    "lines": "SELECT substr(machine, 1, 1) AS line, sum(sensors) AS n, avg(hottest) AS heat FROM machines GROUP BY 1",
}
SENSORS += "".join(f'[pipelines.{name}]\nsql = "{sql}"\n' for name, sql in PLANT.items())


def random_reading(rng):
    return {"sensor": rng.choice("abcdefg"), "machine": rng.choice(["a1", "a2", "b1"]), "value": rng.randrange(-2, 9)}


@pytest.mark.parametrize("seed", range(3))
def test_sensors_roll_up_from_a_stream_until_they_are_forgotten(bench, seed):
    config = SENSORS + '[pipelines.moves]\nsql = "SELECT * FROM changes(sensors)"'
    rng, whole, single = random.Random(seed), bench(config), bench(config, event_by_event=True)
    for _ in range(20):
        readings = [random_reading(rng) for _ in range(rng.randint(1, 20))]
        whole.fail_to_commit(random_reading(rng))
        whole.feed(*readings)
        for reading in readings:
            single.feed(reading)
        if rng.random() < 0.3:
            whole.restart()
        assert_as_sqlite(whole, PLANT)
    for table in ("sensors", "_log_sensors", "moves", "_log_machines", "_log_lines"):
        assert whole.dicts(table) == single.dicts(table), table
    for _ in range(4):
        whole.feed({"sensor": "z", "machine": "c1", "value": 5})
        whole.wait(2_000)
    assert whole.rows("SELECT line, n, heat FROM lines") == [("c", 1, 5.0)]


@pytest.mark.parametrize(
    ("sql", "complaint"),
    [
        ("SELECT last(n) AS n FROM stock GROUP BY store", r"last\(\) needs an order"),
        ("SELECT ewma(n, 0.5) AS n FROM stock", "needs an order"),
        ("SELECT count(*) AS n FROM stock JOIN names ON sku = name", "would go stale"),
        ("SELECT count(*) AS n FROM stock WHERE sku IN names", "would go stale"),
        ("SELECT count(*) AS c FROM stock GROUP BY store HAVING c > (SELECT count(*) FROM stock)", "would go stale"),
        ("SELECT count(*) AS n FROM stock WHERE n < now()", r"now\(\) varies"),
        ("SELECT count(*) AS n FROM stock WHERE sku < date('now')", r"date\(\) varies"),
        ("SELECT count(*) AS n FROM stock WHERE sample(0.5)", "varies"),
        ("SELECT max(_time) AS t FROM categories", "cannot use `_time`"),
        ("SELECT count(*) AS n FROM names GROUP BY name", "COLLATE"),
        ("SELECT max(n.name) AS n FROM names n", "COLLATE"),
        ("SELECT count(*) AS n FROM (SELECT * FROM categories)", "name it alone in FROM"),
        ("SELECT count(*) AS n FROM categories GROUP BY tumble(_time, INTERVAL '1' HOUR)", "use changes"),
        ("SELECT sku FROM stock GROUP BY store", "neither a key"),
        ("SELECT sum(prize) AS n FROM stock", "Did you mean `price`"),
    ],
)
def test_check_refuses(bench, sql, complaint):
    with pytest.raises(ConfigError, match=complaint):
        bench(f'{STACK}[tables.names]\ncolumns = "name TEXT COLLATE NOCASE"\n[pipelines.bad]\nsql = "{sql}"')


def test_a_batch_gives_what_the_daemon_would(bench, tmp_path):
    rng, site = random.Random(0), bench(STACK)
    writes = [random_write(rng) for _ in range(100)]
    (events := tmp_path / "writes.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in writes))
    load(site, "stock", "sku,category,store,n\nloaded,a,7,2\nalso,a,7,3\n")
    for write in writes:
        site.feed(write)
    inputs, output = [f"writes={events}", f"stock={site.folder / 'load.csv'}"], tmp_path / "stores.jsonl"
    run_batch(plan_batch(site.site, inputs, None, [f"stores={output}"], [], print), Mock())
    stores = [tuple(json.loads(line).values()) for line in output.read_text().splitlines()]
    assert stores == site.rows("SELECT store, items, value, least, mean FROM stores ORDER BY store") != []
