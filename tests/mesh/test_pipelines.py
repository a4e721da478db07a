"""Peers' events in every kind of pipeline."""

import pytest

from gateway.errors import ConfigError
from tests.mesh.conftest import everywhere
from tests.mesh.world import SECOND, World, compiled

STREAMS = """
[streams.s]
id = "id"
time = "ts"
replicate = true
fields = { id = "int", ts = "time", k = "text", x = "float", flag = "bool", wave = "floats" }

[streams.own]
time = "ts"
fields = { ts = "time", k = "text", x = "float" }

[tables.factors]
columns = "f INT"
"""
BOTH = "(SELECT ts, k, x FROM s UNION ALL SELECT ts, k, x FROM own)"
PIPELINES = f"""
[pipelines.mixed]
sql = "SELECT k, sum(x) OVER (PARTITION BY k) AS total FROM {BOTH}"
[pipelines.many]
sql = "SELECT k, f, sum(x * f) OVER (PARTITION BY k) AS total, wave FROM s, factors"
[pipelines.chained]
sql = "SELECT k, avg(total) OVER (PARTITION BY k ROWS 3 PRECEDING) AS mean FROM many"
[pipelines.current]
sql = "SELECT k, count(*) AS n FROM s GROUP BY k"
[pipelines.visits]
sql = "SELECT k, count(*) AS n FROM s GROUP BY k, session(ts, INTERVAL '5' SECOND)"
[pipelines.visits_so_far]
sql = "SELECT k, sum(n) OVER (PARTITION BY k) AS n FROM visits"
[pipelines.pairs]
sql = "SELECT k, x FROM s"
pattern = {{ key = "k", within = "1m", steps = [{{ when = "x = 1" }}, {{ when = "x = 2" }}] }}
[pipelines.looked_up]
sql = "SELECT own.k, count(*) OVER () AS place, s.id FROM own JOIN s ON s.k = own.k"
"""


def event(id, **more):
    ts = f"2026-01-01T00:{id // 4:02}:{id % 4:02}Z"
    return {"id": id, "ts": ts, "k": "ab"[id % 2], "x": id % 3, "flag": True, "wave": [1, 2.5]} | more


def test_a_restart_replays_peers_events_as_they_were_taken():
    def results(restarts):
        world = World(STREAMS + PIPELINES)
        nodes = world.site(2)
        for node in nodes:
            node.db.execute("INSERT INTO factors VALUES (1), (2)")
        for id in range(14):
            nodes[id % 3 % 2].decide("s", **event(id))
            nodes[id % 2].decide("own", **event(id))
            world.run(1)
            if restarts and id % 3 == 1:
                nodes[id % 2].restart()
                world.settle()
        assert everywhere(world, "SELECT k, n FROM current") == [("a", 7), ("b", 7)]
        assert everywhere(world, "SELECT * FROM rejects") == []
        pipelines = nodes[0].engine.site.pipelines.values()
        return [n.rows(f"SELECT {', '.join(p.columns)}, _time FROM {p.name}") for n in nodes for p in pipelines]

    assert all(expected := results(restarts=False))
    assert results(restarts=True) == expected


@pytest.mark.parametrize("x", [1, -0.0, 0.5, None])
def test_a_repeat_at_a_peer_is_known_whatever_its_fields(mesh, x):
    world, a, b = mesh(STREAMS + '[pipelines.p]\nsql = "SELECT id, flag FROM s"')
    first = a.decide("s", **event(1, x=x))
    world.settle()
    assert b.decide("s", **event(1, x=x)) == first


@pytest.mark.parametrize(("theirs", "value", "ours"), [("int", 5, "text"), ("text", "5", "int")])
def test_a_value_of_another_type_enters_windows_as_it_is_stored(theirs, value, ours):
    config = """[streams.s]
    id = "id"
    replicate = true
    fields = {{ id = "int", v = "{}" }}
    [pipelines.p]
    sql = "SELECT count(*) OVER (PARTITION BY v) AS n FROM s"
    """
    world = World(config.format(theirs))
    a, b = world.site(2)
    b.reload(config.format(ours))
    a.decide("s", id=1, v=value)
    world.settle()
    assert b.decide("s", id=2, v=value) == {"p": [{"n": 2}]}
    assert b.decide("s", id=1, v=value) == {"p": [{"n": 1}]}


@pytest.mark.parametrize(
    "pipeline",
    [
        f'''sql = "SELECT k, count(*) AS n FROM {BOTH} GROUP BY k, tumble(ts, INTERVAL '1' MINUTE)"''',
        f"""sql = "SELECT k, x FROM {BOTH}"
        pattern = {{ key = "k", within = "1m", steps = [{{ when = "x = 1" }}, {{ when = "x = 2" }}] }}""",
    ],
)
def test_a_peer_cannot_close_what_holds_local_events(pipeline):
    with pytest.raises(ConfigError, match="`own` is not"):
        compiled(f"{STREAMS}[pipelines.p]\n{pipeline}")


@pytest.mark.parametrize("keeps", ['keep = "0s"', 'remember = "0s"'])
def test_events_that_are_not_kept_still_reach_the_peers(mesh, keeps):
    config = STREAMS.replace("replicate = true", f"replicate = true\n{keeps}")
    world, a, _ = mesh(config + '[pipelines.current]\nsql = "SELECT k, count(*) AS n FROM s GROUP BY k"')
    a.submit([("s", event(2))])
    a.step(tick=True)
    world.settle()
    assert everywhere(world, "SELECT k, n FROM current") == [("a", 1)]


def test_messages_of_several_events_are_claimed_event_by_event(mesh):
    world, a, b = mesh("""
    [streams.s]
    id = "id"
    replicate = true
    explode = "items"
    fields = { id = "int" }
    [tables.t]
    columns = "k INT PRIMARY KEY, n INTEGER NOT NULL"
    replicate = { n = "counter" }
    [pipelines.p]
    sql = "SELECT id FROM s"
    procedure = "INSERT INTO t VALUES (1, :id) ON CONFLICT DO UPDATE SET n = n + :id"
    """)
    world.split(a)
    a.decide("s", items=[{"id": 1}, {"id": 10}, {"id": 10}])
    b.decide("s", items=[{"id": 100}, {"id": 10}, {"id": 1}])
    world.heal()
    assert everywhere(world, "SELECT n FROM t") == [(111,)]


def test_large_events_do_not_swell_a_snapshot_far_past_history_size(mesh):
    _, a, _ = mesh(STREAMS + '[peers]\nhistory_size = "40kB"')
    a.submit([("s", event(id, wave=[0] * 1_000)) for id in range(60)])
    a.step()
    assert 40_000 <= sum(map(len, a.replica.read_history(a.db))) < 46_000


def test_spans_are_pruned_but_never_before_their_events(mesh):
    world, a, _ = mesh('[streams.s]\nreplicate = true\nkeep = "2s"\nfields = { n = "int" }')
    a.submit([("s", {"n": n}) for n in range(2_500)])
    a.step(tick=True)
    world.age += 3 * SECOND
    a.step(tick=True)
    assert 0 < a.value("SELECT count(*) FROM s") < 2_500
    assert a.value("SELECT (SELECT max(_seq) FROM _mesh_spans) >= max(_seq) FROM s")
    world.run(4)
    assert everywhere(world, "SELECT 1 FROM s UNION SELECT 1 FROM _mesh_spans") == []
