"""What is sent, and what is not."""

import json
import os
import pty
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from hil.harness import Gateway, wait_until
from tests.live.clients import Events
from tests.live.conftest import SITE, write
from tests.mqtt.helpers import full_disk, peak_mib
from tests.peers.sites import BANK, account, pay, site_of

MORE = """
[tables.pairs]
columns = "name TEXT COLLATE NOCASE, at TIME, is_on BOOL, PRIMARY KEY (name, at)"
[tables.keyless]
columns = "n INTEGER"
[pipelines.totals]
sql = "SELECT op, count(*) AS events FROM writes GROUP BY op"
[pipelines.by_n]
sql = "SELECT n, count(*) AS keys FROM t GROUP BY n, note IS NULL"
[streams.renames]
fields = { name = "text" }
[pipelines.rename]
sql = "SELECT name FROM renames"
procedure = "UPDATE pairs SET name = :name; INSERT INTO keyless VALUES (length(:name))"
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("shared"), "limits.subscriptions = 20\n" + SITE + MORE) as gateway:
        yield gateway
    assert "Traceback" not in gateway.log, gateway.log


def test_after_the_snapshot_comes_only_what_changed_and_a_resumed_copy_gets_only_what_it_missed(start, dial):
    gateway = start(SITE)
    write(gateway, (1, 10), (2, 20), (3, 31))
    client = dial(gateway)
    copy = client.subscribe("t", where="n % 10 = 0", columns=["n"])
    client.until(lambda: copy.is_ready)
    assert copy.messages[0] == {"id": "t", "type": "snapshot", "key": ["k"], "columns": {"k": "int", "n": "int"}}
    assert copy.values("k", "n") == [(1, 10), (2, 20)]

    write(gateway, (1, 10), (2, 50, "undo"), (3, 32), (4, 40))
    assert (client.read()["rows"], copy.messages[-1]["deleted"]) == ([{"k": 4, "n": 40}], [])
    write(gateway, (2, 21))
    assert client.read()["deleted"] == [{"k": 2}]
    client.close()

    write(gateway, (5, 50), (5, 60), (4, None, "delete"))
    again, copy.messages = dial(gateway), []
    again.subscribe("t", copy=copy, where="n % 10 = 0", columns=["n"], after=copy.cursor)
    again.until(lambda: copy.count("ready"))
    assert [(each.get("rows"), each.get("deleted")) for each in copy.messages[:-1]] == [
        ([{"k": 5, "n": 60}], [{"k": 4}])
    ]

    gateway.stop(), gateway.start()
    (later := dial(gateway)).subscribe("t", copy=copy, after=copy.cursor)
    assert later.read()["type"] == "snapshot"


def test_keys_of_every_sort(shared, dial):
    client = dial(shared)
    pairs, keyless, totals = map(client.subscribe, ["pairs", "keyless", "totals"])
    with closing(Events(shared, "pairs", key=["Ab", "2026-01-01T01:00:00+01:00"])) as one:
        client.until(lambda: pairs.is_ready and keyless.is_ready and totals.is_ready)
        assert shared.request("/v1/tables/pairs", b"name,at,is_on\nAb,2026-01-01,yes\n")[0] == 200
        one.until(lambda: one.copy.rows)
        assert one.copy.values("name", "at", "is_on") == [("Ab", "2026-01-01T00:00:00Z", True)]
        shared.post("renames", {"name": "AB"}), write(shared, (1, 1, "x"), (2, 1, "x"))
        one.until(lambda: not one.copy.rows)
    client.until(lambda: pairs.values("name") == [("AB",)] and keyless.rows and totals.rows)
    assert (keyless.values("_rowid", "n"), totals.values("op", "events")) == ([(1, 2)], [("x", 2)])


def test_a_current_row_goes_by_its_group_or_by_its_key(shared, dial):
    write(shared, (70, 77), (71, 77), (72, 78, "y"))
    client = dial(shared)
    copies = [client.subscribe("by_n", f"s{n}", key=key) for n, key in enumerate([[77, True], ["77", 1], "[77,1]"])]
    word = client.subscribe("totals", key="y")
    client.until(lambda: all(copy.is_ready for copy in [*copies, word]))
    assert [copy.values("n", "keys") for copy in copies] == [[(77, 2)]] * 3
    assert word.values("op", "events") == [("y", 1)]


def test_a_subscription_that_a_mistake_was_to_replace_has_ended(shared, dial):
    client = dial(shared)
    copy = client.subscribe("t", key=80)
    client.until(lambda: copy.is_ready)
    client.subscribe("t", wher="1")
    assert client.receive()["type"] == "error"
    wait_until(lambda: shared.status()["live"]["subscriptions"] == 0, "it to end")


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ({"from": "pair"}, "Did you mean `pairs`?"),
        ({"from": "_meta"}, "there is no table"),
        ({"from": "t", "key": "x"}, "key: 'x' is no value of `k`"),
        ({"from": "t", "key": 2**63}, "is no value of `k`"),
        ({"from": "pairs", "key": "a"}, "the key of `pairs` is (name, at)"),
        ({"from": "by_n", "key": 1}, "the key of `by_n` is (n, an expression)"),
        ({"from": "t", "columns": ["nn"]}, "has no column `nn`"),
        ({"from": "t", "by": ["n"]}, "has a key of its own"),
        ({"from": "apply", "by": ["n`; DROP"]}, "to go by"),
        ({"from": "t", "every": "soon"}, "every"),
        ({"from": "t", "wher": "1"}, "unknown field `wher`"),
        ({"from": "t", "where": "n >"}, "where"),
        ({"from": "t", "where": "1) FROM _meta --"}, "where"),
        ({"from": "t", "where": "1) OR (SELECT 1 FROM _meta"}, "where"),
        ({"from": "t", "where": "n IN _meta"}, "where"),
        ({"from": "t", "where": "length(zeroblob(1e9))"}, "zeroblob() is not allowed"),
        ({"from": "t", "where": 'length("zeroblob"(1e9))'}, "zeroblob() is not allowed"),
        ({"from": "t", "where": "n+" * 498 + "n>1"}, "too many terms"),
        ({"from": "t", "where": "1 OR " * 300 + "1"}, "length <= 1000"),
        ({"from": "t", "where": "'{' ->> 'x' = k"}, "malformed JSON"),
    ],
)
def test_a_mistake_ends_only_its_subscription(shared, dial, wanted, said):
    write(shared, (1, 1))
    client = dial(shared)
    client.socket.send(json.dumps({"subscribe": "bad"} | wanted))
    while (message := client.receive())["type"] == "snapshot":
        pass
    assert (message["id"], message["type"]) == ("bad", "error") and said in message["error"]
    client.socket.send("[not json")
    assert client.receive()["type"] == "error"
    client.subscribe("_status")
    assert client.receive()["status"]["live"]["subscriptions"] >= 1


def test_subscriptions_are_limited_and_end_with_their_connection(shared, dial):
    def count():
        return shared.status()["live"]["subscriptions"]

    wait_until(lambda: count() == 0, "earlier ones to end")
    client = dial(shared)
    copies = [client.subscribe("t", f"s{n}", key=n) for n in range(19)]
    client.until(lambda: all(copy.is_ready for copy in copies))
    with closing(Events(shared, "t")):
        status, answer = shared.request("/v1/live/t")
        assert (status, b"limits.subscriptions" in answer) == (400, True)
    client.socket.send(json.dumps({"unsubscribe": "s0"}))
    wait_until(lambda: count() == 18, "two to end")
    assert shared.request("/v1/live/t", token="wrong")[0] == 401


def test_a_client_that_does_not_read_costs_little_and_gets_alarms_first_and_then_the_latest(start, dial):
    gateway = start(SITE)
    slow, quick = dial(gateway, buffer=4_096), dial(gateway)
    table, alarms, own = slow.subscribe("t"), slow.subscribe("alarms"), quick.subscribe("t", key=1)
    slow.until(lambda: table.is_ready and alarms.is_ready)
    peaks = []
    for turn in range(40):
        write(gateway, *((k, turn, None, "x" * 2_000) for k in range(1_000)))
        quick.until(lambda turn=turn: own.values("n") == [(turn,)])
        peaks.append(peak_mib(gateway))
    assert peaks[-1] - peaks[10] < 20
    write(gateway, (0, -1))
    slow.until(lambda: alarms.rows)
    assert len(table.rows) < 500
    slow.until(lambda: table.values("n") == [(-1,)] + [(39,)] * 999)
    assert sum(len(each.get("rows", ())) for each in table.messages) < 2_500
    assert gateway.stop() == 0


def test_latest_rows_reach_back_only_so_far_and_go_with_their_rows(start, dial):
    gateway = start("limits.live_rows = 50\n" + SITE)
    write(gateway, (1, 1), *[(2, n) for n in range(500)])
    client = dial(gateway)
    copy, whole = client.subscribe("writes"), client.subscribe("apply", by=[])
    client.until(lambda: copy.is_ready and whole.is_ready)
    assert (copy.values("k", "n"), whole.values("n"), copy.messages[-1]["complete"]) == ([(2, 499)], [(499,)], False)
    gateway.file.write_text(SITE.replace("[tables.t]", 'keep = "2s"\n[tables.t]'))
    assert gateway.request("/v1/reload", {})[0] == 200
    client.until(lambda: len(copy.rows) == 2)
    client.until(lambda: not copy.rows)
    assert copy.count("snapshot") == 2


def test_a_stalled_gateway_gives_a_snapshot_and_then_misses_nothing(start, dial):
    gateway = start(SITE)
    write(gateway, (1, 10))
    with ThreadPoolExecutor() as pool:
        with full_disk(gateway):
            writing = pool.submit(write, gateway, (2, 20))
            wait_until(lambda: gateway.status()["stalled"])
            client = dial(gateway)
            table, one = client.subscribe("t"), client.subscribe("t", "one", key=2)
            client.until(lambda: table.is_ready and one.is_ready)
            assert (table.values("k", "n"), one.rows) == ([(1, 10)], {})
        writing.result()
    client.until(lambda: table.values("k", "n") == [(1, 10), (2, 20)] and one.values("n") == [(20,)])


def test_a_peers_change_counts_like_any_other(tmp_path, dial):
    with site_of(tmp_path, a=BANK, b=BANK) as (a, b):
        card, client = account([a, b], 100), dial(b)
        balance, decisions = client.subscribe("accounts", key=card), client.subscribe("decide", by=["card"])
        client.until(lambda: balance.is_ready and decisions.is_ready)
        assert pay(a, card, 90) == "ok"
        client.until(lambda: balance.values("balance") == [(10,)] and decisions.values("amount") == [(90,)])


def test_watch_prints_changes_through_a_restart_and_draws_a_screen(start):
    gateway = start(SITE)
    write(gateway, (1, 10, None, "\x1b[2J"), (2, 20))
    assert gateway.cli("watch", "t", "1", "--once").stdout == "= k=1 n=10 note=\\x1b[2J\n"
    assert json.loads(gateway.cli("watch", "_status", "--once").stdout)["status"]["seq"] == 2
    assert gateway.cli("watch", "t", "--where", "m > 1").returncode == 2
    command, (screen, terminal) = [*gateway.command, "watch", "t", "--columns", "n", "-c", gateway.file], pty.openpty()
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as piped,
        subprocess.Popen(command, stdout=terminal, stderr=terminal) as drawn,
    ):
        try:
            assert [piped.stdout.readline() for _ in range(2)] == ["= k=1 n=10\n", "= k=2 n=20\n"]
            write(gateway, (1, None, "delete"))
            assert piped.stdout.readline() == "- k=1\n"
            shown = b""
            while b"t: 1 rows" not in shown or not shown.endswith(b"\x1b[?7h"):
                shown += os.read(screen, 4_096)
            assert shown.rpartition(b"Ctrl-C stops.")[2].split()[:6] == [b"k", b"n", b"-", b"--", b"2", b"20"]
            write(gateway, (3, 30))
            assert piped.stdout.readline() == "= k=3 n=30\n"
            piped.send_signal(signal.SIGSTOP)
            gateway.kill(), write(gateway.start(), (3, None, "delete"))
            piped.send_signal(signal.SIGCONT)
            assert [piped.stdout.readline() for _ in range(2)] == ["= k=2 n=20\n", "- k=3\n"]
        finally:
            for each in (piped, drawn):
                each.kill()
    os.close(screen), os.close(terminal)
