import asyncio
import errno
import json
import os
import signal

from gateway.access import audit
from gateway.access.audit import Entry, Trail, read_trail
from hil.harness import wait_until
from tests.access.support import ask, make_token, trail


def test_who_changed_what(plant):
    token = make_token(plant, "fitter", "operate")
    ask(plant, "POST /v1/streams/readings", {"pump": "p1", "n": 9}, token)
    ask(plant, "POST /v1/sql", {"sql": "SELECT 1"}, token)
    ask(plant, "POST /v1/alarms/high/ack", {"key": "p1"}, token)
    ask(plant, "POST /v1/streams/nothing/pause", token=token)
    ask(plant, "POST /v1/reload", token=token)
    ask(plant, "POST /v1/tables/notes?file=mine.csv", b"name,text\nhush,hush\n")
    ask(plant, "POST /v1/peers/join", {"invitation": "hush", "rows": "merge"})
    ask(plant, "POST /v1/peers/join?invitation=hush", {"invitaton": "hush"})
    entries = trail(plant, 7)[::-1]
    assert [tuple(map(entry.get, ("name", "role", "action", "target", "details", "outcome"))) for entry in entries] == [
        ("owner", "admin", "token create", "fitter", {"role": "operate"}, "done"),
        ("fitter", "operate", "alarms ack", "high", {"key": "p1"}, "done"),
        ("fitter", "operate", "stream pause", "nothing", {}, "failed"),
        ("fitter", "operate", "reload", None, {}, "refused"),
        ("owner", "admin", "table load", "notes", {"file": "mine.csv"}, "done"),
        ("owner", "admin", "peer join", None, {"rows": "merge"}, "failed"),
        ("owner", "admin", "peer join", None, {}, "failed"),
    ]
    assert ({entry["address"] for entry in entries}, "no stream" in entries[2]["error"]) == ({"127.0.0.1"}, True)
    assert [secret for secret in ("hush", token) if secret in json.dumps(entries)] == []
    assert ask(plant, "GET /v1/audit?limit=0").status == 400


def test_a_rules_change_says_what_it_became(plant):
    rule = {"pipeline": "doubled", "conditions": [{"column": "twice", "op": ">", "value": 999}]}
    assert ask(plant, "PUT /v1/rules/huge", rule).status == 200
    (entry,) = trail(plant, 1)
    assert (entry["action"], entry["target"], entry["details"]) == ("rule set", "huge", rule)


def test_a_signals_reload_is_recorded_and_text_cannot_steer_a_terminal(plant):
    ask(plant, "POST /v1/streams/%1b%5b2J%0a/pause")
    plant.process.send_signal(signal.SIGHUP)
    wait_until(lambda: trail(plant, 1)[0]["details"] == {"signal": "SIGHUP"}, "the reload")
    _, _, reloaded, paused = plant.cli("audit", "--limit", "2").stdout.splitlines()
    assert (reloaded.split()[4:7], "\\x1b[2J\\n" in paused) == (["reload", "-", "done"], True)


def test_a_trail_that_cannot_be_written_stops_no_change(plant):
    folder, aside = plant.data_dir / "access", plant.data_dir / "aside"
    folder.rename(aside)
    folder.touch()
    try:
        assert (ask(plant, "POST /v1/reload").status, plant.status()["http"]["audit_unwritten"]) == (200, 1)
    finally:
        plant.process.send_signal(signal.SIGSTOP)
        folder.unlink()
        aside.rename(folder)
        plant.process.send_signal(signal.SIGCONT)
    wait_until(lambda: read_trail(plant.data_dir, 1)[0].address, "the entry to be written")


def record(trail, count, action="change", is_change=True):
    async def each():
        for _ in range(count):
            await trail.record(Entry(action=action, error="x" * 900), is_change)

    asyncio.run(each())


def test_it_is_bounded_and_sign_ins_push_out_no_change(tmp_path):
    record(kept := Trail(tmp_path, 2**16), 50)
    changes = read_trail(tmp_path, 1_000)
    record(kept, 80, "sign in", is_change=False)
    entries = read_trail(tmp_path, 1_000)
    assert [entry.id for entry in changes] == list(range(50, 50 - len(changes), -1))
    assert (len(changes) >= 15, entries[0].id, entries[-len(changes) :]) == (True, 130, changes)
    assert sum(file.stat().st_size for file in (tmp_path / "access").iterdir()) <= 2**16


def test_a_torn_line_costs_only_itself(tmp_path):
    record(Trail(tmp_path, 2**20), 80)
    file = tmp_path / "access/changes.jsonl"
    file.write_bytes(file.read_bytes()[:-50] + bytes(20))
    record(Trail(tmp_path, 2**20), 1, "after")
    entries = read_trail(tmp_path, 1_000)
    assert (entries[0].action, [entry.id for entry in entries]) == ("after", list(range(80, 0, -1)))


def test_on_a_full_disk_entries_wait_in_bounded_memory(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    record(kept := Trail(tmp_path, 2**20), 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        patch.setattr(audit, "MOST_UNWRITTEN", 3)
        record(kept, 5)
        assert (kept.unwritten, kept.lost, [entry.id for entry in asyncio.run(kept.newest(9))]) == (3, 2, [4, 3, 2, 1])
    asyncio.run(kept.keep_up())
    assert (kept.unwritten, [entry.id for entry in read_trail(tmp_path, 9)]) == (0, [4, 3, 2, 1])
