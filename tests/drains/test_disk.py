"""The budget, pushing back, and the write-ahead log."""

import json
import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from gateway.config.drains import Disk
from gateway.store.database import WAL_SIZE_AT_REST
from gateway.store.space import MIB, Space
from tests.drains.commands import reload
from tests.mqtt import raw
from tests.mqtt.conftest import dial, join

__all__ = ["dial", "join"]

SITE = """
[streams.readings]
topic = "in"
fields = { n = "int", note = "text" }
[pipelines.watch]
sql = "SELECT n FROM readings"
alarm = { silent = "3s" }
"""


def space(live=0, spare=0, wal=16, free=10_000, **keys):
    return Space(Disk(**keys), live * MIB, spare * MIB, wal * MIB, free * MIB, 20_000 * MIB)


@pytest.mark.parametrize(
    ("sizes", "low", "full", "takes_undrained"),
    [
        (space(live=100), None, None, None),
        (space(live=9_000, free=3_000), "room for 1,976 MiB", None, None),
        (space(live=1, free=1_500), "room for 476 MiB", None, None),
        (space(live=1, free=1_000), "room for 0 MiB", "the disk is full", None),
        (space(live=100, spare=2_000, free=0), None, None, None),
        (space(live=800, budget="1000MiB"), "824 MiB of disk.budget", None, None),
        (space(live=968, budget="1000MiB"), "disk.budget", "disk.budget, 1,000 MiB, is full", None),
        (space(live=740, budget="1000MiB", when_full="drop_drained"), None, None, False),
        (space(live=968, budget="1000MiB", when_full="drop_drained"), "disk.budget", "is full", False),
        (space(live=930, budget="1000MiB", when_full="drop_oldest"), "disk.budget", None, True),
        (space(live=500, free=0, budget="1000MiB", when_full="drop_oldest"), "room", "the disk is full", None),
        (space(live=9, spare=500, wal=490, budget="1000MiB", when_full="drop_oldest"), None, "log is full", None),
        (space(wal=900), "log has grown", None, None),
        (space(wal=1_020), "log has grown", "log is full", None),
    ],
)
def test_what_follows_from_the_sizes(sizes, low, full, takes_undrained):
    for said, wanted in ((sizes.why_low(False), low), (sizes.why_full(False), full)):
        assert wanted in said if wanted else said is None
    assert (sizes.excess() and sizes.excess().takes_undrained) is takes_undrained


def test_without_room_publishers_wait_and_everyone_else_is_served(start, join):
    gateway = start(SITE)
    device, leaving, listener = join(gateway), join(gateway, keep_alive=1), join(gateway, to="alarms/_disk/full")
    device.publish("in", '{"n":1}')
    reload(gateway, f"disk.reserve = {2 * shutil.disk_usage(gateway.data_dir).total}\n{SITE}")
    assert json.loads(listener.message().payload)["severity"] == "critical"
    device.send(*(raw.publish(raw.V5, "in", f'{{"n":{n}}}', packet_id=n) for n in (2, 3)))
    leaving.send(raw.publish(raw.V5, "in", '{"n":99}'))
    code, answer = gateway.post("readings", [{"n": 98}, {"n": 97}])
    assert (code, "the disk is full" in answer["error"]) == (503, True)
    assert gateway.request("/healthz")[0] == 503 and "the disk is full" in gateway.cli("status").stderr
    assert join(gateway).subscribe("anything") == [1]
    assert leaving.expect(raw.DISCONNECT)
    time.sleep(2)  # past the alarm on silence
    status = gateway.status()
    assert (status["mqtt"]["held_back"], status["mqtt"]["publishes_turned_away"]) == (1, 1)
    assert (status["http"]["events_turned_away"], status["streams"]["readings"]["rows"]) == (2, 1)

    reload(gateway, SITE)
    assert [device.expect(raw.PUBACK).packet_id for _ in range(2)] == [2, 3]
    assert device.publish("in", '{"n":4}') == 0
    assert gateway.sql("SELECT n FROM readings ORDER BY _seq") == [(1,), (2,), (3,), (4,)]
    assert gateway.sql("SELECT * FROM alarms WHERE name = 'watch'") == []
    assert gateway.request("/healthz")[0] == 200


def test_a_reader_holds_a_transaction_through_10_000_commits(start, join):
    gateway = start('commit_interval = "0s"\n' + SITE)
    device = join(gateway)

    def wal_bytes():
        lines = gateway.request("/metrics")[1].decode().splitlines()
        return float(next(line for line in lines if line.startswith("gateway_wal_bytes")).split()[1])

    with closing(sqlite3.connect(f"file:{gateway.data_dir}/gateway.db?mode=ro", uri=True)) as reader:
        reader.execute("BEGIN").execute("SELECT * FROM readings").fetchall()
        for n in range(10_000):
            device.publish("in", f'{{"n":{n}}}')
        assert gateway.status()["commits"] >= 10_000 and wal_bytes() > WAL_SIZE_AT_REST

        reload(gateway, 'disk.wal_size = "64MiB"\n' + SITE)
        while (answer := gateway.post("readings", {"note": "x" * 900_000}))[0] == 200:
            assert wal_bytes() < 64 * MIB
        assert "a backup or another reader holds it" in answer[1]["error"]
        assert gateway.post("readings", {})[0] == 503
    assert gateway.post("readings", {})[0] == 200
    assert wal_bytes() <= WAL_SIZE_AT_REST
