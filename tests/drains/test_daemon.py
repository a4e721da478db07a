"""Drains in a running gateway."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from gateway.drains.pace import Pace
from hil.harness import wait_until
from tests.drains.commands import drain, flush, reload
from tests.drains.receiver import Receiver

SITE = """
[streams.readings]
topic = "in"
keep = "1h"
fields = { n = "int", note = "text" }
[pipelines.watch]
sql = "SELECT n FROM readings"
alarm = { when = "n < 0" }
"""


def post(gateway, numbers, **more):
    assert gateway.post("readings", [{"n": n} | more for n in numbers])[0] == 200


def status(gateway, name="up"):
    return gateway.status()["drains"][name]


def numbers(upstream):
    return [row["n"] for row in upstream.rows()]


def workers(gateway):
    tasks = Path(f"/proc/{gateway.process.pid}/task").glob("*/children")
    children = [int(pid) for task in tasks for pid in task.read_text().split()]
    return [pid for pid in children if b"query_process" not in Path(f"/proc/{pid}/cmdline").read_bytes()]


def open_alarms(gateway):
    return gateway.sql("SELECT name, key FROM alarms WHERE cleared_at IS NULL")


@pytest.mark.parametrize("upstream", ["mqtt", "postgresql"], indirect=True)
def test_readings_from_an_outage_arrive_in_order_after_a_kill(start, upstream):
    upstream.proxy.down()
    gateway = start(SITE + drain(upstream, alarm_after="0s"))
    post(gateway, range(50))
    wait_until(lambda: open_alarms(gateway) == [("_drain", "up")], "the alarm")
    wait_until(lambda: status(gateway)["from"]["readings"]["waiting"] == 50, "the count")
    (worker,) = workers(gateway)
    gateway.kill()
    wait_until(lambda: not Path(f"/proc/{worker}/fd/0").exists(), "the drain's process to end")
    gateway.start()
    upstream.proxy.up()
    flush(gateway)
    assert numbers(upstream) == list(range(50))
    wait_until(lambda: not open_alarms(gateway), "the alarm to clear")
    assert gateway.sql("SELECT count(*) FROM alarms") == [(1,)]
    assert upstream.secret not in gateway.log + json.dumps(gateway.status())


def test_a_clean_restart_and_a_reload_send_nothing_again(start, make_upstream):
    upstream = make_upstream("http")
    upstream.receiver.answer = lambda request: time.sleep(0.3) or 200
    gateway = start(SITE + drain(upstream))
    post(gateway, range(1_000))
    wait_until(lambda: any(each.rows for each in upstream.receiver.requests), "a parcel to be on its way")
    assert gateway.stop() == 0
    gateway.start()
    post(gateway, [1_000])
    wait_until(lambda: upstream.receiver.requests[-1].rows[-1]["n"] == 1_000, "the next")
    reload(gateway, SITE + drain(upstream, gateway="renamed"))
    post(gateway, [1_001])
    flush(gateway)
    assert numbers(upstream) == list(range(1_002))
    assert upstream.rows()[-1]["_gateway"] == "renamed" and len(workers(gateway)) == 1
    assert status(gateway)["from"]["readings"]["delivered"] == 1_002


def test_a_row_over_upstreams_limit_is_set_aside_and_can_be_retried(start, make_upstream):
    upstream = make_upstream("http")
    upstream.receiver.largest = 16_000
    gateway = start(SITE + drain(upstream))
    post(gateway, [1]), post(gateway, [2], note="x" * 100_000), post(gateway, [3])
    assert gateway.cli("drain", "flush").stdout == "flushed up\n"
    assert numbers(upstream) == [1, 3]
    (entry,) = map(json.loads, gateway.cli("drain", "set-aside", "up", "--json").stdout.splitlines())
    assert "413" in entry["reason"] and (entry["row"]["n"], len(entry["row"]["note"])) == (2, 100_000)
    wait_until(lambda: open_alarms(gateway) == [("_drain", "up")], "the alarm")
    assert "set aside: 1" in gateway.cli("drain", "list").stdout
    assert b'gateway_drain_set_aside_rows{drain="up",from="readings"} 1.0' in gateway.request("/metrics")[1]

    upstream.receiver.largest = None
    assert gateway.cli("drain", "retry", "up").stdout == "1 will be sent again\n"
    wait_until(lambda: not open_alarms(gateway), "the alarm to clear")
    assert upstream.rows()[-1] == entry["row"]
    counts = status(gateway)["from"]["readings"]
    assert (counts["delivered"], counts["set_aside"]) == (3, 0)

    post(gateway, [4], note="never"), post(gateway, [5]), flush(gateway)
    assert gateway.cli("drain", "discard", "up").stdout == "1 discarded\n"
    counts = status(gateway)["from"]["readings"]
    assert (counts["delivered"], counts["set_aside"], counts["dropped"]) == (4, 0, 1)
    wait_until(lambda: not open_alarms(gateway), "the alarm to clear")
    wrong = gateway.cli("drain", "discard", "upp")
    assert (wrong.returncode, "Did you mean `up`?" in wrong.stderr) == (2, True)


def test_alarms_go_before_a_backlog_and_retry_after_is_honoured(start, make_upstream):
    upstream, times = make_upstream("http"), []
    upstream.proxy.down()
    gateway = start(SITE + drain(upstream, ["readings", "alarms"], batch_size="10kB"))
    post(gateway, [*range(2_000), -1])
    wait_until(lambda: status(gateway)["problem"], "it to fail")
    upstream.proxy.up()
    flush(gateway)
    assert [each.path.split("?")[0] for each in upstream.receiver.taken if each.rows][:2] == [
        "/in/alarms",
        "/in/readings",
    ]

    def answer(request):
        times.append(time.monotonic())
        return (429, {"Retry-After": "1"}, b"") if len(times) == 1 else 200

    upstream.receiver.answer = answer
    post(gateway, [-2])
    wait_until(lambda: times, "the refusal")
    flush(gateway)
    assert times[1] - times[0] >= 1


def test_a_drain_that_hangs_or_dies_holds_up_nothing_else(start, make_upstream):
    stuck, sound = make_upstream("http"), make_upstream("http")
    stuck.proxy.swallow(seconds=None)
    gateway = start(SITE + drain(stuck, name="stuck") + drain(sound))
    post(gateway, range(10))
    wait_until(lambda: numbers(sound) == list(range(10)) and stuck.proxy.faults["swallowed"], "the sound one")
    late = gateway.cli("drain", "flush", "stuck", "--timeout", "0.1")
    assert (late.returncode, "`stuck` has not delivered everything yet" in late.stderr) == (1, True)
    for worker in workers(gateway):
        os.kill(worker, signal.SIGKILL)
    post(gateway, [10])
    flush(gateway)
    assert set(numbers(stuck)) == set(numbers(sound)) == set(range(11))
    assert "its process ended with status -9" in gateway.log


def test_a_secret_file_that_is_missing_stops_only_its_drain(site):
    with Receiver() as receiver:
        keys = f'from = "readings"\nurl = "http://127.0.0.1:{receiver.port}/"\ntoken_file = "secret"'
        gateway = site(f"{SITE}[drains.up]\n{keys}")
        assert "drains.up.token_file" in gateway.cli("check").stderr
        post(gateway.start(), [1])
        wait_until(lambda: "drains.up.token_file" in (status(gateway)["problem"] or ""), "the problem to show")
        (gateway.folder / "secret").write_text("s3cret\n")
        flush(gateway)
        assert receiver.taken[-1].headers["Authorization"] == "Bearer s3cret"


def test_a_table_loaded_while_the_gateway_is_stopped_is_drained(site, make_upstream):
    upstream = make_upstream("http")
    gateway = site('[tables.t]\ncolumns = "k INTEGER PRIMARY KEY"\n' + drain(upstream, ["t"]))
    (file := gateway.folder / "t.csv").write_text("k\n1\n2\n")
    assert gateway.cli("table", "load", "t", file).returncode == 0
    file.write_text("k\n2\n3\n")
    assert gateway.start().cli("table", "load", "t", file).returncode == 0
    flush(gateway)
    assert [(row["_op"], row["k"]) for row in upstream.rows("t")] == [("insert", 1), ("insert", 2), ("insert", 3)]


def test_nothing_undelivered_expires_when_the_clock_jumps(site, make_upstream, tmp_path):
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    (offset := tmp_path / "offset").write_text("+0")
    faked = {"FAKETIME_TIMESTAMP_FILE": str(offset), "FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    (upstream := make_upstream("http")).proxy.down()
    gateway = site(SITE.replace('"1h"', '"0s"') + drain(upstream), LD_PRELOAD=str(library), **faked).start()
    for n, hours in enumerate((0, 24, 23)):
        (tmp_path / "next").write_text(f"+{hours}h")
        (tmp_path / "next").replace(offset)
        post(gateway, [n])
    wait_until(lambda: not gateway.sql("SELECT * FROM watch"), "rows that no drain takes to expire")
    upstream.proxy.up()
    flush(gateway)
    assert numbers(upstream) == [0, 1, 2]
    wait_until(lambda: not gateway.sql("SELECT * FROM readings"), "the drained rows to expire")


def test_the_cap_holds_for_both_lanes_together_and_the_urgent_one_goes_first():
    clock = [0.0]
    pace = Pace(1_000, lambda: clock[0], lambda seconds: clock.__setitem__(0, clock[0] + seconds))
    pace.spend(False, 5_000), pace.spend(True, 500)
    assert clock == [0]
    pace.spend(True, 500)
    assert clock == [0.5]
    pace.spend(False, 1)
    assert (clock, pace.bytes_sent) == ([6], 6_001)
