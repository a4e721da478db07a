"""A copy made of a snapshot and changes equals the table, whatever happens to the client."""

import random
import threading
from contextlib import closing, suppress

import pytest

from tests.live.clients import Copy, Events, WebSocket
from tests.live.conftest import SITE, write

LATEST = "SELECT k, n FROM apply WHERE _seq IN (SELECT max(_seq) FROM apply GROUP BY k)"
# What is asked for, and the same in SQL.
VIEWS = {
    "table": ("t", {}, "SELECT k, n FROM t"),
    "key": ("t", {"key": 3}, "SELECT k, n FROM t WHERE k = 3"),
    "filter": ("t", {"where": "n % 3 = 0"}, "SELECT k, n FROM t WHERE n % 3 = 0"),
    "filtered key": ("t", {"key": 4, "where": "n % 2"}, "SELECT k, n FROM t WHERE k = 4 AND n % 2"),
    "slow": ("t", {"every": "100ms"}, "SELECT k, n FROM t"),
    "latest": ("apply", {}, LATEST),
    "latest filter": ("apply", {"where": "n % 3 = 0"}, f"{LATEST} AND n % 3 = 0"),
    "latest key": ("apply", {"key": 3}, f"{LATEST} AND k = 3"),
}


def keep_writing(gateway, chance, is_over):
    while not is_over.is_set():
        keys = chance.choice([6, 6, 60, 600])
        ops = chance.choices([None, "delete", "move", "many", "undo"], [12, 4, 2, 0.2, 2], k=chance.choice([1, 5, 200]))
        write(gateway, *((chance.randrange(keys), chance.randrange(keys), op, "x" * 300) for op in ops))


def connected(gateway, copies):
    client = WebSocket(gateway, buffer=4_096)
    for name, (source, wanted, _) in VIEWS.items():
        client.subscribe(source, name, copies[name], after=copies[name].cursor, **wanted)
    return client


@pytest.mark.parametrize(("seed", "live_keys"), [(1, 100_000), (3, 700), (4, 150)])
def test_copies_equal_the_table_after_random_writes_disconnects_and_slow_reads(start, seed, live_keys):
    gateway, chance, is_over = start(f"limits.live_keys = {live_keys}\n{SITE}"), random.Random(seed), threading.Event()
    copies, events = {name: Copy() for name in VIEWS}, Events(gateway, "t", where="n % 3 = 0")
    (writer := threading.Thread(target=keep_writing, args=(gateway, random.Random(seed), is_over))).start()
    try:
        for turn in range(25):
            with closing(connected(gateway, copies)) as client:
                for _ in range(chance.randrange(40)):
                    client.read()
                    is_over.wait(chance.choice([0] * 30 + [0.05]))
                    if turn == 12 and chance.random() < 0.1:
                        assert gateway.request("/v1/reload", {})[0] == 200
            for _ in range(chance.randrange(4)):
                events.read()
            events.close()
            events = Events(gateway, "t", events.copy, events.last_id, where="n % 3 = 0")
    finally:
        is_over.set()
        writer.join()
    # With too few `live_keys`, the latest rows are those of some keys only.
    checked = [name for name in VIEWS if live_keys >= 600 or "latest" not in name]
    tables = {name: sorted(gateway.sql(VIEWS[name][2])) for name in checked}
    with closing(connected(gateway, copies)) as client, closing(events):
        with suppress(TimeoutError):
            client.until(lambda: all(copies[name].values("k", "n") == tables[name] for name in checked))
            while True:
                client.read(0.2)
        assert {name: copies[name].values("k", "n") for name in checked} == tables
        events.until(lambda: events.copy.values("k", "n") == tables["filter"])
    assert tables["filter"] and (live_keys < 1_000 or copies["table"].count("snapshot") < 25)
