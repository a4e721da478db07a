"""Every transaction fails at each of its writes in turn, before it is let through."""

import sqlite3

from gateway.mesh.members import remove_member
from tests.mesh.conftest import everywhere
from tests.mesh.test_streams import CONFIG, event
from tests.mesh.world import World

ALARMED = CONFIG.replace("[pipelines.chained]", 'alarm = { key = "card", when = "amount > 5" }\n[pipelines.chained]')


class Filling(sqlite3.Connection):
    writes_left = float("inf")

    def execute(self, sql, *parameters):
        self._count(sql)
        return super().execute(sql, *parameters)

    def executemany(self, sql, rows):
        self._count(sql)
        return super().executemany(sql, rows)

    def _count(self, sql):
        if sql.split()[0] in ("INSERT", "UPDATE", "DELETE", "COMMIT"):
            self.writes_left -= 1
            if self.writes_left < 0:
                error = sqlite3.OperationalError("database or disk is full")
                error.sqlite_errorcode = sqlite3.SQLITE_FULL
                raise error


def fill(node):
    db, step = sqlite3.connect(":memory:", isolation_level=None, factory=Filling), node.step
    node.db.backup(db)
    node.db = db

    def stubborn_step(**options):
        if node.replica.standing.is_frozen and not node.replica.offer:
            return step(**options)  # thawing waits for a transaction that follows no failure
        for db.writes_left in range(1_000):
            try:
                return step(**options)
            except sqlite3.OperationalError as error:
                assert error.sqlite_errorcode == sqlite3.SQLITE_FULL
                node.engine.roll_back()
                node.replica.upkeep._spread_at = 0  # a real retry comes late enough to spread shares again
            finally:
                db.writes_left = float("inf")
        raise AssertionError("the transaction never ends")

    node.step = stubborn_step
    node.start()


def site(size, config=ALARMED):
    world = World(config)
    nodes = world.site(size)
    for node in nodes:
        fill(node)
    world.settle()
    return world, *nodes


def pay(node, id, amount):
    return node.decide("payments", **event(id, amount))["pay"][0]


def test_borrowing_reversals_alarms_and_a_snapshot():
    world, a, b = site(2)
    pay(a, 1, -100)
    world.settle()
    assert pay(b, 2, 70)["ok"]
    world.settle()
    world.split(a)
    assert pay(a, 3, -4)["ok"] and pay(b, 3, -4)["ok"]
    world.heal()
    fill(world.invite(a).enter())
    a.step(tick=True)
    world.settle()
    assert world.nodes[2].replica.counts["snapshots"] == 1
    assert everywhere(world, "SELECT balance, uses FROM cards") == [(34, 3)]
    assert everywhere(world, "SELECT total FROM spent") == [(-34,)]
    assert everywhere(world, "SELECT count(*), count(cleared_at) FROM alarms") == [(1, 1)]
    assert sum(body.get("reason") == "reversed" for node in (a, b) for _, body in node.published) == 1
    assert pay(b, 4, 34)["velocity"] == 4


def test_an_heir_reverses_although_its_first_try_fails():
    world, a, b = site(2)
    world.split(a)
    pay(a, 1, -100)
    world.run(1)
    pay(b, 1, -100)
    for number, record in b.rows(f"SELECT number, record FROM _mesh_log WHERE origin = {b.replica.log.origin}"):
        a.replica.inbox.receive(b.replica.log.origin, number, record)
    a.step()
    assert a.value("SELECT balance FROM cards") == 200
    world.nodes.remove(b)
    remove_member(a.db, b.id)
    world.run(3)
    assert a.value("SELECT balance FROM cards") == 100
