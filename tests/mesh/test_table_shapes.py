"""Whatever table and SQL `check` accepts, gateways end with the same rows, down to the types."""

import sqlite3

import pytest

from gateway.errors import ConfigError
from tests.mesh.conftest import do, everywhere, scripted
from tests.mesh.world import World, compiled


def table(columns, replicate="true", name="t"):
    return f"[tables.{name}]\ncolumns = '''{columns}\n'''\nreplicate = {replicate}"


def exactly(world, name="t"):
    first, *others = (sorted(map(repr, node.rows(f'SELECT * FROM "{name}"'))) for node in world.nodes)
    assert all(rows == first for rows in others), [first, *others]
    return first


SHAPES = {
    "odd keys": (
        "a ANY, b REAL, c BLOB, v ANY, PRIMARY KEY (c, a, b)",
        "INSERT INTO t VALUES (1.0, 1, x'', 1), (-0.0, -0.0, x'00', 2), (9e999, -9e999, x'ff', 3), ('1', 1e18, x'', 4)",
        "UPDATE t SET v = v + 1; UPDATE t SET a = 2.0 WHERE a = 1; DELETE FROM t WHERE b < 0",
    ),
    "the least key": (
        "k ANY PRIMARY KEY, v INT",
        "INSERT INTO t VALUES (-9223372036854775808.0, 1)",
        "UPDATE t SET v = 2",
        "DELETE FROM t",
    ),
    "equal values": (
        "k INT PRIMARY KEY, v ANY, r REAL, hi ANY",
        "INSERT INTO t VALUES (1, 1, 0.0, 1), (2, 0.0, 1, 1.0)",
        "UPDATE t SET v = iif(k = 1, 1.0, -0.0), r = -0.0, hi = iif(k = 1, 1.0, 1)",
    ),
    "odd names": (
        """"Ä k" TEXT PRIMARY KEY, "Öl" INT, "a""b" TEXT, "select" TEXT, HI INT, twice INT AS ("Öl" * 2)""",
        "INSERT INTO t VALUES ('k', 1, 'a' || char(0) || 'b', 'é', 5)",
        "UPDATE t SET Öl = 2, hi = 3",
    ),
    "conflict clauses": (
        "k INT PRIMARY KEY ON CONFLICT REPLACE, v INT NOT NULL ON CONFLICT IGNORE, hi INT",
        "INSERT INTO t VALUES (1, 1, 5), (2, 2, 5), (3, NULL, 5), (4, 4, 5)",
        "INSERT INTO t VALUES (1, 7, 1); UPDATE OR REPLACE t SET k = 4 WHERE k = 2; UPDATE OR IGNORE t SET k = 1",
    ),
    "only a key": ("a TIME, b BOOL, PRIMARY KEY (a, b)", "INSERT INTO t VALUES (1, 0), (2, 1)", "UPDATE t SET b = 1"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_step_gives_the_same_rows_everywhere(mesh, shape):
    columns, *steps = SHAPES[shape]
    rules = '{ hi = "max" }' if " hi " in columns.lower() else "true"
    world, *nodes = mesh(scripted(table(columns, rules), **{f"s{at}": sql for at, sql in enumerate(steps)}))
    seen = [[]]
    for at in range(len(steps)):
        assert do(nodes[at % 2], f"s{at}") is None
        world.settle()
        seen.append(exactly(world))
        assert seen[-1] != seen[-2]


def test_a_table_may_be_named_excluded(mesh):
    put = "INSERT OR REPLACE INTO excluded VALUES (:k, :v)"
    world, a, _ = mesh(scripted(table("k TEXT PRIMARY KEY, v INT", name="excluded"), put=put))
    for value in (1, 2):
        do(a, "put", v=value)
        world.settle()
    assert everywhere(world, "SELECT v FROM excluded") == [(2,)]


def test_a_table_cannot_be_named_as_a_trigger_names_a_row():
    with pytest.raises(ConfigError, match="Rename the table"):
        compiled(table("k TEXT PRIMARY KEY", name="old"))


def test_a_value_has_a_limit_and_a_record_that_is_too_large_gives_way_to_a_snapshot(mesh):
    put = "INSERT INTO t SELECT value, zeroblob(:v) FROM json_each(:k)"
    world, *nodes = mesh(scripted(table("k INT PRIMARY KEY, v BLOB"), put=put))
    assert "`v` has more than 4 MiB" in do(nodes[0], "put", "[1]", 4 * 2**20 + 1)
    for node in nodes:
        node.db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 100_000)
    world.split(nodes[0])
    assert do(nodes[0], "put", "[1, 2, 3]", 40_000) is None
    world.heal()
    assert everywhere(world, "SELECT sum(length(v)) FROM t") == [(120_000,)]
    assert nodes[0].replica.counts["records_dropped"] == nodes[1].replica.counts["snapshots"] == 1


TEXTS = {
    "put": "INSERT INTO t VALUES (:k, 'é', 1)",
    "broken": "UPDATE t SET v = json_extract(:k, '$')",
    "broken_key": "INSERT INTO t VALUES (:k || CAST(x'ff' AS TEXT), 'a', 1)",
    "broken_late": "INSERT INTO t VALUES (:k, 'a', 'a' || char(0) || CAST(x'ff' AS TEXT))",
}


def test_text_that_cannot_be_sent_is_refused(mesh):
    world, a, _ = mesh(scripted(table("k TEXT PRIMARY KEY, v TEXT, w ANY"), **TEXTS))
    assert do(a, "put") is None
    assert do(a, "broken", '"\\ud800"') == "`v` is not valid UTF-8"
    assert do(a, "broken_late", "y") == "`w` is not valid UTF-8"
    assert do(a, "put", "x\0y") is None
    a.decide("broken_key", k="z")
    world.settle()
    assert everywhere(world, "SELECT * FROM t ORDER BY k") == [("x", "é", 1), ("x\0y", "é", 1)]


@pytest.mark.parametrize("row", ["CAST(x'c0' AS TEXT), 'b'", "'a', CAST(x'80' AS TEXT)"])
def test_a_table_with_such_text_cannot_begin_to_replicate(row):
    columns = "k TEXT PRIMARY KEY, v TEXT"
    a, _ = World(table(columns, "false")).site(2)
    a.db.execute(f"INSERT INTO t VALUES ({row})")
    with pytest.raises(ConfigError, match="not valid UTF-8"):
        a.reload(table(columns))


TAKE_WHAT_IS_THERE = """
import sqlite3

def take(row, db):
    for change in ("a = a - 1, b = b - 80", "a = a - 10 * length(k) * length(k)", "a = a - 2, b = b - 3"):
        try:
            db.execute(f"UPDATE OR IGNORE t SET {change} RETURNING a")
        except sqlite3.IntegrityError:
            pass
"""


def test_python_that_catches_a_refusal_keeps_nothing_of_that_statement(mesh, tmp_path):
    (tmp_path / "rules.py").write_text(TAKE_WHAT_IS_THERE)
    columns, rules = "k TEXT PRIMARY KEY, a INTEGER NOT NULL, b INTEGER NOT NULL", '{ a = "escrow", b = "escrow" }'
    put = "INSERT INTO t VALUES ('x', 100, 100), ('xyz', 100, 100)"
    world, a, b = mesh(scripted(table(columns, rules), put=put, take=f"{tmp_path}/rules.py:take"))
    do(a, "put")
    world.settle()
    world.split(a)
    assert do(a, "take") is do(b, "take") is None
    world.heal()
    assert everywhere(world, "SELECT a, b FROM t") == [(96, 94), (96, 94)]


def growing(more="", rules='{ n = "counter" }', **procedures):
    return scripted(
        table(f"k TEXT PRIMARY KEY, name TEXT NOT NULL, n INTEGER NOT NULL{more}", rules),
        put="INSERT INTO t (k, name, n) VALUES (:k, 'first', 0)",
        count="UPDATE t SET n = n + 1",
        rename="UPDATE t SET name = 'second'",
        forget="DELETE FROM t",
        **procedures,
    )


def test_the_defaults_of_new_columns_are_the_same_everywhere_and_are_no_write(mesh):
    world, a, b = mesh(growing())
    do(a, "put")
    more = ", r INT DEFAULT (random()), at TEXT DEFAULT CURRENT_TIMESTAMP, s TEXT DEFAULT 0, w TEXT DEFAULT [word]"
    for node in (a, b):
        node.reload(growing(more + ", sum INT DEFAULT (1 + 2)", note="UPDATE t SET s = 'noted'"))
    world.settle()
    assert everywhere(world, "SELECT r, at, s, w, sum FROM t") == [(None, None, "0", "word", 3)]
    world.split(a)
    do(a, "note")
    world.run(1)
    do(b, "count")
    do(b, "put", "y")
    world.heal()
    assert len(exactly(world)) == 2
    assert everywhere(world, "SELECT s, r NOT NULL FROM t ORDER BY k") == [("noted", 0), ("0", 1)]


WITH_BALANCE = growing(
    ", balance INTEGER NOT NULL DEFAULT 0",
    '{ n = "counter", balance = "escrow" }',
    credit="UPDATE t SET balance = balance + :v",
)


@pytest.mark.parametrize("deleter_has_it", [True, False])
def test_a_row_that_is_older_than_its_balance_returns_whole(mesh, deleter_has_it):
    world, a, b = mesh(growing())
    do(a, "put")
    world.settle()
    for node in (a, b)[: 1 + deleter_has_it]:
        node.reload(WITH_BALANCE)
    world.split(a)
    do(a, "credit", v=5)
    do(b, "forget")
    world.heal()
    assert everywhere(world, "SELECT k, name FROM t") == [("x", "first")]
    assert a.value("SELECT balance FROM t") == 5


def test_a_gateway_cannot_delete_a_balance_that_it_has_not_declared(mesh):
    world, a, b = mesh(growing())
    do(a, "put")
    a.reload(WITH_BALANCE)
    do(a, "credit", v=5)
    do(a, "rename")
    world.settle()
    do(b, "forget")
    world.settle()
    assert everywhere(world, "SELECT k, name FROM t") == [("x", "second")]


def test_a_reversal_that_does_not_fit_waits_for_a_reload():
    def issuing(more, values):
        return f"""{table(f"k INT PRIMARY KEY{more}")}
        [streams.s]
        id = "k"
        replicate = true
        fields = {{ k = "int" }}
        [pipelines.p]
        sql = "SELECT k FROM s"
        procedure = "INSERT INTO t VALUES ({values})"
        """

    world = World(issuing("", ":k"))
    a, b = world.site(2)
    b.reload(issuing(", v INT NOT NULL", ":k, 7"))
    world.split(a)
    a.decide("s", k=1)
    world.run(1)
    b.decide("s", k=1)
    world.cuts.clear()
    world.run(3)
    assert "does not fit" in "".join(b.replica.inbox.paused.values())
    assert b.decide("s", k=2)["p"][0]["ok"]
    b.reload(issuing(", v INT NOT NULL DEFAULT 0", ":k, 7"))
    world.settle()
    assert b.rows("SELECT * FROM t ORDER BY k") == [(1, 0), (2, 7)]
