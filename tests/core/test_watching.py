"""`FROM changes(table)`."""

import json

import pytest

from gateway.errors import ConfigError
from gateway.operations.tables import load_table
from tests.core.bench import SECOND, T0

STOCK = '''
[streams.orders]
id = "n"
time = "ts"
fields = { n = "int", ts = "time", op = "text", sku = "text", v = "int" }

[tables.stock]
columns = "sku TEXT PRIMARY KEY, v INTEGER CHECK (v >= 0)"

[pipelines.seen]
sql = "SELECT _op, sku, v, _old_v FROM changes(stock)"
publish = "seen/{sku}"

[pipelines.apply]
sql = "SELECT op, sku, v FROM orders"
procedure = """
INSERT INTO stock (sku, v) SELECT :sku, :v WHERE :op != 'delete' ON CONFLICT DO UPDATE SET v = :v;
DELETE FROM stock WHERE sku = :sku AND :op = 'delete';
SELECT abort('no') WHERE :op = 'abort'
"""
'''
SEEN = "SELECT _op, sku, v, _old_v FROM seen"


def orders(*each, first=0):
    return [{"n": n, "op": op, "sku": sku, "v": v} for n, (op, sku, v) in enumerate(each, first)]


def load(site, table, text):
    (file := site.folder / "load.csv").write_text(text)
    load_table(site.site, site.db, table, file)


@pytest.mark.parametrize("event_by_event", [False, True])
def test_each_change_is_a_row_of_its_event_and_a_refusal_makes_none(bench, event_by_event):
    site = bench(STOCK, event_by_event=event_by_event)
    site.feed(*orders(*[("set", "a", v) for v in (1, 1, -1, 2)], ("abort", "a", 3), ("delete", "a", 0)))
    assert site.rows(SEEN) == [("insert", "a", 1, None), ("update", "a", 2, 1), ("delete", "a", 2, 2)]
    assert site.column("SELECT _seq FROM seen") == [1, 4, 6]
    assert json.loads(site.published[1][1]) == {"_op": "update", "sku": "a", "v": 2, "_old_v": 1}


def test_a_change_has_its_events_time_and_is_in_its_answer_but_a_repeat_is_not_news(bench):
    site, order = bench(STOCK), {"n": 1, "ts": "2025-12-31T23:59:59Z", "op": "set", "sku": "a", "v": 1}
    for _ in range(2):
        effects = site.feed(order)
        assert site.engine.answer(range(1), effects)["seen"] == [{"_op": "insert", "sku": "a", "v": 1, "_old_v": None}]
    assert (site.column("SELECT _time FROM seen"), len(site.published)) == ([T0 - SECOND], 1)


def test_a_failing_reader_rejects_the_event_with_its_changes(bench):
    site = bench(STOCK)
    site.feed(*orders(("set", "a", 1), ("set", "b/c", 1), ("set", "d", 1)))
    assert site.column("SELECT sku FROM stock") == site.column("SELECT sku FROM seen") == ["a", "d"]
    assert site.rows("SELECT stream, reason LIKE 'pipeline `seen`: cannot publish%' FROM rejects") == [("orders", 1)]


def test_a_load_outlives_a_crash_and_a_failing_reader_costs_only_that_readers_row(bench):
    config = STOCK + '[pipelines.all_of_them]\nsql = "SELECT * FROM changes(stock)"'
    site = bench(config)
    load(site, "stock", "sku,v\na,1\nb/c,2\nd,3\n")
    site.restart(config.replace("CHECK (v >= 0)", ", note TEXT"))
    site.fail_to_commit()
    site.feed(*orders(("set", "a", 5)))
    assert site.rows(SEEN) == [("insert", "a", 1, None), ("insert", "d", 3, None), ("update", "a", 5, 1)]
    assert site.rows("SELECT sku, _from_peer FROM all_of_them") == [("a", 0), ("b/c", 0), ("d", 0), ("a", 0)]
    ((stream, payload),) = site.rows("SELECT stream, payload FROM rejects")
    assert (stream, json.loads(payload)["sku"]) == ("seen", "b/c")


def test_the_next_event_sees_what_a_reader_wrote(bench):
    site = bench(
        STOCK.replace(
            "SELECT op, sku, v FROM orders", "SELECT op, sku, v, (SELECT count(*) FROM audit) AS n FROM orders"
        )
        + """
        [tables.audit]
        columns = "op TEXT"
        [pipelines.audited]
        sql = "SELECT s._op FROM CHANGES(Stock) s"
        procedure = "INSERT INTO audit VALUES (:_op)"
        """
    )
    site.feed(*orders(*[("set", "a", v) for v in range(3)]))
    assert site.column("SELECT n FROM apply") == [0, 1, 2]


def test_foreign_keys_and_python_make_changes_too(bench, tmp_path):
    (tmp_path / "rules.py").write_text(
        "def drop(row, db):\n    db.execute('DELETE FROM shelves WHERE name = ?', [row.name])\n"
        "def note(row, db):\n    db.execute(f'INSERT INTO {row.target} VALUES (?)', [row.sku])\n"
    )
    site = bench("""
        streams.removals.fields = { name = "text" }
        tables.shelves.columns = "name TEXT PRIMARY KEY"
        tables.items.columns = "sku TEXT, target TEXT, shelf TEXT REFERENCES shelves ON DELETE CASCADE"
        tables.gone.columns = "sku TEXT"
        pipelines.remove = { sql = "SELECT name FROM removals", procedure = "../rules.py:drop" }
        [pipelines.noted]
        sql = "SELECT sku, target FROM changes(items) WHERE _op = 'delete'"
        procedure = "../rules.py:note"
        writes = "gone"
    """)
    site.db.execute("INSERT INTO shelves VALUES ('x'), ('y')")
    site.db.execute("INSERT INTO items VALUES ('a', 'gone', 'x'), ('b', 'gone', 'x'), ('c', 'shelves', 'y')")
    site.feed({"name": "x"}, {"name": "y"})
    assert (site.column("SELECT * FROM gone"), site.column("SELECT * FROM shelves")) == (["a", "b"], ["y"])
    assert "writes `shelves`" in site.reasons()[0]


def test_python_must_name_what_its_foreign_keys_change(bench, tmp_path):
    (tmp_path / "rules.py").write_text("def drop(row, db):\n    db.execute('DELETE FROM shelves')\n")
    site = bench("""
        tables.shelves.columns = "name TEXT PRIMARY KEY"
        tables.items.columns = "shelf TEXT REFERENCES shelves ON DELETE SET NULL"
        [pipelines.loop]
        sql = "SELECT shelf FROM changes(items)"
        procedure = "../rules.py:drop"
        writes = "shelves"
    """)
    site.db.execute("INSERT INTO items VALUES (NULL)")
    site.feed()
    assert "writes `items`" in site.reasons()[0]


def test_a_write_that_a_rule_takes_back_is_no_change(bench):
    site = bench(STOCK.replace('>= 0)"', '>= 0)"\nreplicate = { v = "max" }').replace(" CHECK (v >= 0)", ""))
    site.feed(*orders(*[("set", "a", v) for v in (5, 3, 7)], ("delete", "a", 0)))
    assert site.rows(SEEN) == [("insert", "a", 5, None), ("update", "a", 7, 5), ("delete", "a", 7, 7)]


def test_windows_over_changes_survive_a_restart_and_their_log_is_pruned(bench):
    site = bench(
        STOCK
        + """
        [pipelines.moved]
        sql = "SELECT sum(v - _old_v) OVER (PARTITION BY stock.sku) AS moved FROM changes(stock)"
        keep = "1h"
        """
    )
    for n, v in enumerate([1, 4, 9]):
        site.feed(*orders(("set", "a", v), first=n))
        assert site.column("SELECT moved FROM moved")[-1] == (v - 1 or None)
        site.restart()
    site.wait(7_200)
    assert site.rows('SELECT * FROM "_seen moved stock"') == []
    site.restart()
    site.feed(*orders(("set", "a", 20), first=9))
    assert site.column("SELECT moved FROM moved") == [19]


def test_an_alarm_goes_by_the_latest_state_even_if_its_clock_is_behind(bench):
    site = bench(STOCK.replace('publish = "seen/{sku}"', 'alarm = { key = "sku", when = "v = 0" }'))
    empty, filled = orders(("set", "a", 0), ("set", "a", 5))
    site.feed(empty | {"ts": "2025-12-31T23:59:00Z"}, filled | {"ts": "2025-12-31T23:58:00Z"})
    assert site.column("SELECT cleared_at NOT NULL FROM alarms") == [1]


def test_nothing_is_left_once_no_pipeline_follows(bench):
    site = bench(STOCK + '[pipelines.total]\nsql = "SELECT min(v) AS v FROM stock"')
    site.feed(*orders(("set", "a", 1)))
    site.restart(
        STOCK.replace("SELECT _op, sku, v, _old_v FROM changes(stock)", "SELECT sku FROM apply JOIN stock USING (sku)")
    )
    assert site.rows("SELECT name FROM sqlite_schema WHERE name GLOB '_* *' AND type = 'table'") == []
    assert site.rows("SELECT name FROM temp.sqlite_schema") == []
    assert site.rows("SELECT key FROM _rollup_groups UNION SELECT key FROM _rollup_values") == []


TABLES = """
streams.s = { fields = { k = "text" }, replicate = true }
tables.a.columns = "k TEXT PRIMARY KEY, v INTEGER"
tables.b.columns = "k TEXT PRIMARY KEY REFERENCES a ON DELETE CASCADE"
tables.shared = { columns = "k TEXT PRIMARY KEY", replicate = true }
tables.sums = { columns = "k TEXT PRIMARY KEY, n INTEGER NOT NULL", replicate = { n = "counter" } }
"""
ADD = "UPDATE sums SET n = n + 1"


def pipelines(*each):
    entries = (f'sql = "{sql}"' + "".join(f', procedure = "{p}"' for p in rest) for sql, *rest in each)
    return TABLES + "\n".join(f"pipelines.p{n} = {{ {entry} }}" for n, entry in enumerate(entries))


@pytest.mark.parametrize(
    ("each", "complaint"),
    [
        ([("SELECT k FROM changes(a)", "UPDATE a SET v = 1")], "without end: `p0` follows `a`, `p0` writes `a`"),
        ([("SELECT k FROM changes(b)", "DELETE FROM a")], "`p0` writes `b`"),
        ([("SELECT count(*) AS n FROM a",), ("SELECT n FROM p0", "DELETE FROM a")], "`p1` follows `p0`, `p1` writes"),
        (
            [("SELECT k FROM changes(a)", "DELETE FROM shared"), ("SELECT k FROM changes(shared)", "DELETE FROM a")],
            "without end",
        ),
        ([("SELECT count(*) AS n FROM changes(p0)",)], "in a circle"),
        ([("SELECT k FROM changes(shared)", ADD)], "`shared` is replicated, so every gateway"),
        ([("SELECT k FROM changes(shared)", "DELETE FROM a"), ("SELECT k FROM changes(a)", ADD)], "add it again"),
        ([("SELECT k FROM s GROUP BY k",), ("SELECT count(*) AS n FROM p0", ADD)], "`p0` is replicated"),
        ([("SELECT k FROM s UNION ALL SELECT k FROM changes(a)",)], "in two pipelines"),
        ([("SELECT k FROM a",)], "Follow a table with changes"),
        ([("SELECT k FROM changes(s)",)], "only ever added"),
        ([("SELECT k FROM changes(sharde)",)], "Did you mean `shared`"),
        ([("SELECT k FROM changes(a, b)",)], "takes one name"),
        ([("SELECT k FROM changes()",)], "takes one name"),
        ([("SELECT v FROM s JOIN changes(a) USING (k)",)], "can only drive"),
        ([("SELECT _old_w FROM changes(a)",)], "Did you mean `_old_"),
    ],
)
def test_check_refuses(bench, each, complaint):
    with pytest.raises(ConfigError, match=complaint):
        bench(pipelines(*each))


def test_what_only_looks_like_a_circle_or_a_double_count_is_allowed(bench):
    site = bench(
        pipelines(
            ("SELECT k FROM changes(a)", f"INSERT INTO b VALUES (:k); {ADD}"),
            ("SELECT k, _op FROM changes(a) UNION ALL SELECT k, _op FROM changes(b)",),
            ("SELECT count(*) AS n FROM a",),
            ("SELECT k, (SELECT n FROM p2) AS n FROM s", "INSERT INTO a VALUES (:k, :n)"),
        )
    )
    site.feed({"k": "x"}, {"k": "y"})
    assert site.rows("SELECT * FROM a") == [("x", 0), ("y", 1)]
    assert site.column("SELECT k FROM p1") == ["x", "x", "y", "y"]
