import pytest

from gateway.files.tables import insert_missing
from tests.core.bench import Bench
from tests.mesh.conftest import do, everywhere, scripted
from tests.mesh.world import SECOND, World

TABLES = """
[tables.t]
columns = "k TEXT PRIMARY KEY, a INT, b INT, n INTEGER NOT NULL DEFAULT 0, high INT, low INT, twice INT AS (2 * n)"
replicate = { n = "counter", high = "max", low = "min" }
[tables.numbered]
columns = "id INTEGER PRIMARY KEY, k TEXT"
replicate = true
"""
CONFIG = scripted(
    TABLES,
    add="INSERT INTO t (k, n) VALUES (:k, :v) ON CONFLICT DO UPDATE SET n = n + :v",
    set_a="UPDATE t SET a = :v WHERE k = :k",
    set_b="UPDATE t SET b = :v WHERE k = :k",
    level="UPDATE t SET high = :v, low = :v WHERE k = :k",
    remove="DELETE FROM t WHERE k = :k",
    renew="DELETE FROM t WHERE k = :k; INSERT INTO t (k, high) VALUES (:k, :v)",
    swap="REPLACE INTO t (k, n) SELECT k, n + :v FROM t WHERE k = :k",
    rename="UPDATE t SET k = 'new ' || k WHERE k = :k",
    number="INSERT INTO numbered VALUES (:v, :k)",
    regret="UPDATE t SET n = n + 100; SELECT abort('no')",
)
CONFLICTS = "SELECT what, name, key, field, kept, lost, gateway FROM _conflicts"


@pytest.fixture
def apart(mesh):
    """Two gateways that have the row x, and are split."""
    world, a, b = mesh(CONFIG)
    do(a, "add", v=100)
    world.settle()
    world.split(a)
    return world, a, b


@pytest.mark.parametrize("stream", ["add", "swap"])
def test_counters_add_up(apart, stream):
    world, a, b = apart
    do(a, stream, v=5), do(b, stream, v=7)
    world.heal()
    assert everywhere(world, "SELECT n, twice FROM t") == [(112, 224)]


def test_a_key_inserted_on_both_sides_is_one_row(apart):
    world, a, b = apart
    do(a, "add", "y", 5), do(b, "add", "y", 7), do(b, "set_a", "y", 1)
    world.heal()
    assert everywhere(world, "SELECT n, a FROM t WHERE k = 'y'") == [(12, 1)]
    do(a, "remove", "y")
    world.settle()
    assert everywhere(world, "SELECT k FROM t") == [("x",)]


def test_the_last_writer_of_each_column_wins_and_the_loser_is_logged(apart):
    world, a, b = apart
    do(b, "set_a", v=1), do(b, "set_b", v=10)
    world.run(1)
    do(a, "set_a", v=2)
    world.heal()
    assert everywhere(world, "SELECT a, b FROM t") == [(2, 10)]
    assert everywhere(world, CONFLICTS) == [("overwritten", "t", '["x"]', "a", 2, 1, "b")]


@pytest.mark.parametrize("skew", [-1_767_225_000 * SECOND, 10**9 * SECOND])
def test_a_write_beats_one_that_it_saw_whatever_the_clocks(mesh, skew):
    world, a, b = mesh(CONFIG)
    b.skew = skew
    do(a, "add", v=1)
    for value, node in enumerate([a, b, a, b, a]):
        do(node, "set_a", v=value)
        world.settle()
        assert everywhere(world, "SELECT a FROM t") == [(value,)]
    assert everywhere(world, CONFLICTS) == []


def test_a_clock_far_ahead_is_not_adopted(mesh):
    world, a, b, c = mesh(CONFIG, 3)
    do(c, "add", v=1)
    world.settle()
    b.skew = 10**9 * SECOND
    world.split(c)
    do(b, "add", v=1)
    world.run(1)
    do(a, "set_a", v=1)
    world.run(1)
    do(c, "set_a", v=2)
    world.heal()
    assert everywhere(world, "SELECT a FROM t") == [(2,)]


def test_max_and_min_keep_the_extremes(apart):
    world, a, b = apart
    do(a, "level", v=9), do(a, "level", v=5), do(b, "level", v=2), do(b, "level", v=None)
    assert a.rows("SELECT high, low FROM t") == [(9, 5)]
    world.heal()
    assert everywhere(world, "SELECT high, low FROM t") == [(9, 2)]
    do(b, "renew", v=1)
    world.settle()
    assert everywhere(world, "SELECT high, low, n FROM t") == [(1, None, 0)]


def test_a_delete_wins_over_an_update_that_it_did_not_see_which_is_logged(apart):
    world, a, b = apart
    do(a, "remove"), do(b, "add", v=3)
    world.heal()
    assert everywhere(world, "SELECT * FROM t") == []
    assert a.rows(CONFLICTS) == [("deleted", "t", '["x"]', "n", None, 3, "b")]
    assert everywhere(world, "SELECT * FROM _mesh_rows WHERE name = 't'") == []


def test_a_delete_spares_an_insert_that_it_did_not_see(apart):
    world, a, b = apart
    do(a, "remove"), do(b, "remove"), do(b, "add", v=3)
    world.heal()
    assert everywhere(world, "SELECT n FROM t") == [(3,)]


def test_a_key_can_change(apart):
    world, a, _ = apart
    do(a, "rename")
    world.heal()
    assert everywhere(world, "SELECT k, n FROM t") == [("new x", 100)]


def test_a_refused_procedure_sends_nothing(apart):
    _, a, _ = apart
    written = a.replica.counts["records_written"]
    assert do(a, "regret") == "no"
    assert a.replica.counts["records_written"] == written


def test_a_gateway_alone_keeps_the_same_rules(tmp_path):
    bench = Bench(tmp_path, CONFIG)
    steps = [("add", 1), ("level", 9), ("level", 5), ("add", 2**60), ("number", None), ("number", 4)]
    bench.feed(*((stream, {"k": "x", "v": v}) for stream, v in steps))
    assert bench.rows("SELECT n, high, low FROM t") == [(1, 9, 5)]
    assert bench.column("SELECT reason FROM add_done") == [None, "`n` is out of range"]
    assert bench.column("SELECT reason FROM number_done") == [
        "`id` must be given: two gateways would make up the same one",
        None,
    ]


@pytest.mark.parametrize("first_try", ["commits", "fails", "is killed"])
def test_rows_loaded_between_batches_reach_the_peers(mesh, first_try):
    world, a, _ = mesh(CONFIG)
    insert_missing(a.db, "t", ["k", "n"], [(f"{n}'; --\0", n) for n in range(4_500)])
    a.restart() if first_try == "is killed" else a.step(fails=first_try == "fails", tick=True)
    a.step(tick=True)
    world.settle()
    assert len(everywhere(world, "SELECT k, n FROM t ORDER BY k")) == 4_500


def test_a_founder_and_a_joiner_may_both_bring_rows():
    world = World(CONFIG)
    a = world.found()
    a.db.execute("INSERT INTO t (k, n) VALUES ('x', 1), ('y', 2)")
    b = world.invite(a.enter(is_founder=True))
    b.db.execute("INSERT INTO t (k, n) VALUES ('x', 10)")
    b.enter()
    world.settle()
    assert everywhere(world, "SELECT k, n FROM t ORDER BY k") == [("x", 11), ("y", 2)]


def test_conflicts_are_bounded(mesh):
    world, a, b = mesh("limits.conflicts = 3\n" + CONFIG)
    do(a, "add", v=1)
    world.settle()
    world.split(a)
    for value in range(10):
        do(b, "set_a", v=value)
    world.run(1)
    do(a, "set_a", v=99)
    world.heal()
    assert a.rows("SELECT lost FROM _conflicts") == [(7,), (8,), (9,)]
    assert a.replica.counts["conflicts"] == 10
