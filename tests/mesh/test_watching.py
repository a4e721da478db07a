"""Pipelines that follow replicated state."""

import random

import pytest

from gateway.core.engine import Engine
from gateway.core.log import Origin
from gateway.mesh.opening import enter
from tests.core.test_rollups import PLANT, SENSORS, random_reading
from tests.mesh.conftest import do, everywhere, scripted
from tests.mesh.world import compiled

FOLLOWERS = """
[tables.stock]
columns = "k TEXT PRIMARY KEY, n INTEGER NOT NULL"
replicate = { n = "counter" }

[pipelines.seen]
sql = "SELECT _op, k, n, _old_n, _from_peer FROM changes(stock)"
publish = { topic = "seen/{k}", when = "_from_peer" }

[pipelines.groups]
sql = "SELECT substr(k, 1, 1) AS letter, sum(n) AS n FROM stock GROUP BY letter"

[pipelines.everything]
sql = "SELECT sum(n) AS n, max(n) AS most FROM groups"
alarm = { when = "n > 100" }

[pipelines.totals_seen]
sql = "SELECT n, _from_peer FROM changes(everything) WHERE n IS NOT _old_n"
"""
ADD = "INSERT INTO stock VALUES (:k, :v) ON CONFLICT DO UPDATE SET n = n + :v"
CONFIG = scripted(
    FOLLOWERS,
    add=ADD,
    remove="DELETE FROM stock WHERE k = :k",
    shift="UPDATE stock SET n = n + iif(k = :k, :v, -:v)",
)


def assert_rolled_up(world):
    expected = everywhere(world, "SELECT substr(k, 1, 1), sum(n) FROM stock GROUP BY 1")
    assert everywhere(world, "SELECT letter, n FROM groups ORDER BY 1") == expected
    assert everywhere(world, "SELECT n FROM everything") == everywhere(world, "SELECT sum(n) FROM stock")


def test_a_peers_changes_count_as_ours_and_say_where_they_came_from(mesh):
    world, a, b = mesh(CONFIG)
    for stream, k, v in [("add", "x", 1), ("add", "y", 2), ("shift", "x", 1), ("remove", "x", 0)]:
        do(a, stream, k, v)
        world.settle()
    query = "SELECT _op, k, n, _old_n FROM seen"
    assert len(everywhere(world, query)) == 5
    assert (a.rows("SELECT DISTINCT _from_peer FROM seen"), a.published, len(b.published)) == ([(0,)], [], 5)
    assert b.rows("SELECT n, _from_peer FROM totals_seen") == [(1, 1), (3, 1), (1, 1)]


def test_an_alarm_on_replicated_state_is_one_alarm_that_any_gateway_clears(mesh):
    world, a, b = mesh(CONFIG)
    do(a, "add", "x", 200)
    world.settle()
    assert everywhere(world, "SELECT cleared_at FROM alarms") == [(None,)]
    do(b, "add", "x", -150)
    world.settle()
    assert everywhere(world, "SELECT cleared_at NOT NULL FROM alarms") == [(1,)]


def test_a_reader_that_fails_does_not_hold_up_a_peers_change(mesh):
    world, a, b = mesh(CONFIG)
    do(a, "add", "x/y", 1)
    do(a, "add", "z", 2)
    world.settle()
    assert (b.rows("SELECT stream FROM rejects"), b.rows("SELECT k FROM seen")) == ([("seen",)], [("z",)])
    assert_rolled_up(world)


def test_a_reversal_is_a_change(mesh):
    sales = f"""
    [streams.sales]
    id = "id"
    replicate = true
    fields = {{ id = "int", k = "text", v = "int" }}
    [pipelines.sold]
    sql = "SELECT k, v FROM sales"
    procedure = "{ADD}"
    """
    world, a, b = mesh(CONFIG + sales)
    do(a, "add", "x", 1)
    world.settle()
    world.split(a)
    for node in (a, b):
        node.decide("sales", id=1, k="x", v=10)
    world.heal()
    assert everywhere(world, "SELECT n FROM everything") == [(11,)]
    assert everywhere(world, "SELECT sum(n - coalesce(_old_n, 0)) FROM seen") == [(11,)]


def test_a_snapshot_and_rows_that_give_way_to_a_sites_are_changes(mesh):
    world, a = mesh("peers.log_size = 1\n" + CONFIG, size=1)
    for k in "xyz":
        do(a, "add", k, 2)
    b = world.invite(a)
    a.step(tick=True)
    alone = Engine(compiled(b.config), b.db, lambda: 0.0)
    alone.process([(Origin("add"), b'{"k": "own", "v": 5}')], b.now)
    enter(b.db, b.member, is_founder=False, emptied=["stock"])
    b.start()
    world.settle()
    assert b.replica.counts["snapshots"] == 1
    assert b.rows("SELECT _op, k FROM seen") == [("insert", "own"), ("delete", "own"), *(("insert", k) for k in "xyz")]
    assert_rolled_up(world)


@pytest.mark.parametrize("seed", range(3))
def test_roll_ups_are_right_after_splits_failed_commits_and_restarts(mesh, seed):
    rng = random.Random(seed)
    world, *nodes = mesh(CONFIG + "\n" + SENSORS.replace("fields", "replicate = true\nfields"), size=3)
    for _ in range(40):
        node = rng.choice(nodes)
        do(node, rng.choice(["add", "add", "remove", "shift"]), rng.choice(["ax", "ay", "bx", "c"]), rng.randrange(9))
        node.decide("readings", **random_reading(rng))
        world.step(failures=0.3)
        rng.choice([node.restart, world.cuts.clear, lambda node=node: world.cut(node), *[world.step] * 5])()
    world.heal()
    assert_rolled_up(world)
    machines = everywhere(world, "SELECT machine, sensors, hottest FROM machines ORDER BY 1")
    assert machines == everywhere(world, PLANT["machines"]) != []
    assert everywhere(world, "SELECT line, n, heat FROM lines ORDER BY 1") == everywhere(world, PLANT["lines"])
