import pytest

from tests.mesh.conftest import everywhere

CONFIG = """
[streams.readings]
replicate = true
fields = { site = "text", pump = "int", heat = "int" }

[pipelines.watch]
sql = "SELECT site, pump, heat FROM readings"
alarm = [{ name = "hot", key = ["site", "pump"], when = "heat > 90" }, { name = "quiet", key = "pump", silent = "60s" }]
publish = { topic = "stop/{pump}", on = "raise" }
"""
LOCAL = CONFIG.replace("replicate = true", "")
HOT = "SELECT key, cleared_at NOT NULL FROM alarms WHERE name = 'hot' ORDER BY 2"


def read(world, node, heat):
    node.decide("readings", site="s", pump=1, heat=heat)
    world.settle()


def told(node):
    return [(topic, body.get("state"), body.get("peer")) for topic, body in node.published]


def test_an_alarm_is_announced_at_every_gateway_but_acted_on_by_one(mesh):
    world, a, b = mesh(CONFIG)
    read(world, a, 95)
    assert told(a) == [('alarms/hot/["s",1]', "raised", None), ("stop/1", None, None)]
    assert told(b) == [('alarms/hot/["s",1]', "raised", "a")]
    b.db.execute("UPDATE alarms SET acknowledged_at = 5")
    b.step(tick=True)
    world.settle()
    assert told(a)[-1] == ('alarms/hot/["s",1]', "acknowledged", None)
    assert everywhere(world, "SELECT acknowledged_at FROM alarms") == [(5,)]
    assert (a.rows("SELECT _peer FROM alarms"), b.rows("SELECT _peer FROM alarms")) == ([(None,)], [("a",)])


def test_a_device_that_fails_over_takes_its_alarm_along(mesh):
    world, a, b = mesh(CONFIG)
    read(world, a, 95), read(world, b.restart(), 96)
    assert everywhere(world, HOT) == [('["s",1]', 0)]
    read(world, b, 20)
    assert everywhere(world, HOT) == [('["s",1]', 1)]
    read(world, a, 97)
    assert everywhere(world, HOT) == [('["s",1]', 0), ('["s",1]', 1)]


def test_on_a_local_stream_the_same_key_is_another_device(mesh):
    world, a, b = mesh(LOCAL)
    read(world, a, 95), read(world, b, 95), read(world, b, 20)
    assert everywhere(world, HOT) == [('["s",1]', 0), ('["s",1]', 1)]


def test_a_device_that_another_gateway_hears_is_not_silent(mesh):
    world, a, b = mesh(CONFIG)
    read(world, a, 20)
    for _ in range(3):
        world.run(40)
        read(world, b, 20)
    assert everywhere(world, "SELECT * FROM alarms") == []
    world.run(70)
    assert a.value("SELECT count(*) FROM alarms WHERE name = 'quiet' AND cleared_at IS NULL") > 0
    read(world, a, 20)
    assert everywhere(world, "SELECT * FROM alarms WHERE cleared_at IS NULL") == []


@pytest.mark.parametrize(("config", "is_cleared"), [(LOCAL, 1), (CONFIG, 0)])
def test_removing_a_gateway_clears_the_alarms_that_no_other_could(mesh, config, is_cleared):
    world, a, b, _ = mesh(config, 3)
    read(world, b, 95)
    world.remove(b, by=a)
    world.settle()
    assert everywhere(world, HOT) == [('["s",1]', is_cleared)]


def test_a_new_gateway_has_the_alarms_but_does_not_announce_them(mesh):
    world, a, _ = mesh(CONFIG)
    read(world, a, 95)
    c = world.invite(a).enter()
    a.step(tick=True)
    world.settle()
    assert (c.rows("SELECT name, _peer FROM alarms"), c.published) == ([("hot", "a")], [])
