"""Seeded crashes, lost replies, restores and drops, around the real engine, lane and Parquet folder."""

import random
import sqlite3
from collections import Counter
from contextlib import closing, suppress

import pytest

from gateway.core.meta import write_meta
from gateway.core.shedding import Excess
from gateway.drains.destination import Outage
from gateway.drains.tally import Tally
from tests.drains.draining import Draining, lake

CONFIG = """
[streams.s]
time = "ts"
keep = "10s"
fields = { ts = "time", n = "int" }
[tables.t]
columns = "k INTEGER PRIMARY KEY, n INTEGER"
[pipelines.p]
sql = "SELECT n, count(*) OVER (ROWS 5 PRECEDING) AS c FROM s"
procedure = "INSERT INTO t VALUES (:n % 3, :n) ON CONFLICT DO UPDATE SET n = :n"
""" + lake(["s", "p", "t"], 'batch_size = 600\nwhere = { p = "n % 2 = 0" }')


class Crash(BaseException):
    pass


class World:
    def __init__(self, folder, seed):
        self.gateway, self.chance, self.sent = Draining(folder, CONFIG), random.Random(seed), 0
        self.backups = []

    def feed(self):
        numbers = range(self.sent, self.sent + self.chance.randint(1, 25))
        self.gateway.feed(*({"n": n, "ts": 1_767_225_600 + 86_400 * self.chance.randrange(3)} for n in numbers))
        self.sent = numbers.stop

    def send(self, meanwhile=lambda: None):
        """Any write upstream, and the storing of any progress, may be the last thing that happens."""
        shelf = self.gateway.lanes["lake"]._destination._shelf

        def mishap(*_):
            meanwhile()
            if (luck := self.chance.random()) < 0.08:
                raise Crash if luck < 0.03 else Outage("the link is cut")

        def put(name, content):
            mishap(), type(shelf).put(shelf, name, content), mishap()

        shelf.put, self.gateway.before_storing = put, mishap
        with suppress(Crash):
            self.gateway.send_round()
            del shelf.put
            return
        self.gateway.restart()

    def back_up(self):
        self.backups.append(sqlite3.connect(":memory:"))
        self.gateway.db.backup(self.backups[-1])

    def restore(self):
        self.chance.choice(self.backups).backup(self.gateway.db)
        write_meta(self.gateway.db, "restored", 1)
        self.gateway.restart()

    def drop(self):
        self.gateway.engine.excess = Excess(self.chance.random(), takes_undrained=True)
        self.gateway.feed()
        self.gateway.engine.excess = None

    def finish(self):
        self.gateway.before_storing = lambda _: None
        self.gateway.restart()
        self.gateway.drain()

    def close(self):
        for each in [*self.backups, self.gateway]:
            each.close()


@pytest.mark.parametrize("seed", range(12))
def test_no_row_is_doubled_and_none_that_the_disk_has_is_missing(tmp_path, seed):
    with closing(World(tmp_path, seed)) as world:
        gateway = world.gateway
        world.back_up()
        steps = [world.feed] * 3 + [world.send] * 5 + [world.back_up, world.restore, gateway.restart]
        for _ in range(60):
            world.chance.choice(steps)()
        world.finish()
        for source, kept in (("s", "1"), ("p", "n % 2 = 0")):
            upstream = Counter(n for (n,) in gateway.upstream(source, "n"))
            assert set(upstream.values()) == {1}
            assert set(gateway.column(f"SELECT n FROM {source} WHERE {kept}")) <= upstream.keys()
        changes = Counter(n for op, n in gateway.upstream("t", "_op", "n") if op not in ("snapshot", "reset"))
        assert set(changes.values()) == {1} and set(gateway.column("SELECT n FROM s")) <= changes.keys()
        for source in "spt":
            assert set(Counter(gateway.upstream(source, "_row_id")).values()) == {1}


@pytest.mark.parametrize("seed", range(12))
def test_every_row_is_delivered_or_counted_as_dropped(tmp_path, seed):
    with closing(World(tmp_path, seed)) as world:
        gateway = world.gateway
        steps = [world.feed] * 4 + [lambda: world.send(lambda: world.chance.random() < 0.1 and world.drop())] * 4
        for _ in range(60):
            world.chance.choice([*steps, world.drop, lambda: gateway.wait(20)])()
        waiting = {source: Tally(gateway.db).waiting(gateway.counts(source)) for source in "spt"}
        before = {source: gateway.counts(source).delivered for source in "spt"}
        world.finish()
        for source, offered in (("s", world.sent), ("p", (world.sent + 1) // 2), ("t", world.sent)):
            counts, upstream = gateway.counts(source), gateway.upstream(source, "n")
            assert len(set(upstream)) == len(upstream) == counts.delivered == offered - counts.dropped
            assert counts.delivered - before[source] == waiting[source]
        assert gateway.counts("s").dropped
