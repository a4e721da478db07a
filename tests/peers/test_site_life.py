"""What users and operators do on a site of two."""

import json
import stat

import pytest

from hil.harness import COMMAND, wait_until
from tests.mqtt.conftest import dial, join
from tests.operations.support import edit, operate, printed
from tests.peers.sites import (
    BANK,
    account,
    agree,
    balance,
    fresh,
    in_step,
    invite,
    load,
    pay,
    refusal,
    running_after,
    site_of,
    standing,
)
from tests.serial_lines.conftest import Plug
from tests.training.support import healthy

__all__ = ["dial", "join"]

CONFIG = f"""{BANK}
[streams.heat]
replicate = true
time = "ts"
fields = {{ ts = "time", machine = "text", a = "float", b = "float" }}

[pipelines.hot]
sql = "SELECT machine, a, b, count(*) OVER (PARTITION BY machine) AS n FROM heat"
alarm = {{ key = "machine", when = "b > 9" }}
"""
DEVICE = """
[sources.gate]
kind = "serial"
port = "../tty"
"""
TO_DEVICE = {
    '{ topic = "decided" }': '{ topic = "decided" }, { to = "gate", payload = "OPEN {id}", expires = "10m" }',
    '"b > 9" }': '"b > 9" }\npublish = { to = "gate", payload = "STOP {machine}", on = "raise", expires = "10m" }',
}
PRICES = """
[tables.{name}]
columns = "item TEXT PRIMARY KEY, stock INTEGER NOT NULL"
replicate = {{ stock = "counter" }}
load = "../{name}.csv"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("life")


@pytest.fixture(scope="module")
def device(folder):
    """At b."""
    yield (plug := Plug(folder / "tty"))
    plug.unplug()


@pytest.fixture(scope="module")
def two(folder, device):
    (folder / "first.csv").write_text("item,stock\ntea,5\n")
    config = with_device = CONFIG + PRICES.format(name="first")
    for old, new in TO_DEVICE.items():
        with_device = with_device.replace(old, new)
    with site_of(folder, a=config, b=with_device + DEVICE) as gateways:
        yield gateways


@pytest.fixture
def pair(two):
    in_step(*two)
    return two


def heat(gateway, machine, degrees):
    status, answer = gateway.post("heat", {"ts": 1_700_000_000, "machine": machine, "a": 0, "b": degrees})
    assert status == 200, answer
    return answer["hot"][0]


def alarms(gateway, name):
    return {each["key"]: each for each in json.loads(gateway.request("/v1/alarms")[1]) if each["name"] == name}


def commands(device, b):
    """All that b has sent to its device, up to now."""
    pay(b, "none", 0, id=(last := fresh()))
    return device.heard(f"OPEN {last}\r\n".encode()).decode().splitlines()


def test_an_alarm_is_listed_published_and_acknowledged_elsewhere_but_commands_no_device(pair, device, join):
    (a, b), machine = pair, fresh()
    listeners = [join(each, to=f"alarms/hot/{machine}") for each in pair]

    def told():
        return [(each["state"], each.get("peer")) for each in (json.loads(one.message().payload) for one in listeners)]

    heat(a, machine, 50)
    assert told() == [("raised", None), ("raised", "a")]
    assert [alarms(each, "hot")[machine]["peer"] for each in pair] == [None, "a"]
    assert heat(b, machine, 50)["n"] == 2
    assert operate(b, "alarms/hot/ack", key=machine) == {"acknowledged": 1}
    assert told() == [("acknowledged", None), ("acknowledged", "a")]
    heat(b, machine, 0)
    assert told() == [("cleared", None), ("cleared", "a")]
    assert [each.pending() for each in listeners] == [[], []]
    heat(b, own := fresh(), 50)
    assert [each for each in commands(device, b) if each.startswith("STOP")] == [f"STOP {own}"]


def test_restarts_in_a_split_freeze_nothing_and_an_event_decided_twice_is_reversed(pair, device, join):
    (a, b), card, twice, once = pair, account(pair, 100), fresh(), fresh()
    assert b.stop() == 0
    assert [pay(a, card, 10, twice), pay(a, card, 1, once)] == ["ok", "ok"]
    a.kill()
    listener = join(b.start(), to="decided")
    assert standing(b)["state"] == "active"
    assert [pay(b, card, 10, twice), pay(b, card, 60)] == ["ok", "no local share"]
    assert [json.loads(listener.message().payload)["reason"] for _ in range(2)] == [None, "no local share"]
    a.start()
    reversal = json.loads(listener.message().payload)
    assert (reversal["id"], reversal["ok"], reversal["reason"]) == (twice, False, "reversed")
    agree(pair, card, 89)
    assert [each for each in commands(device, b) if each.split()[1] in (twice, once)] == [f"OPEN {twice}"]
    assert standing(b)["reversals"] == 1
    assert "spends no escrow" not in a.log + b.log


def test_one_gateway_reloads_with_another_column_and_the_other_later(pair):
    (a, b), card = pair, account(pair, 100)
    change = 'CHECK (balance >= 0)"', "CHECK (balance >= 0), owner TEXT DEFAULT 'nobody'\""
    edit(a, *change)
    operate(a, "reload")
    assert a.request("/v1/tables/accounts", b"card,balance,owner\nowned,7,Ann\n")[0] == 200
    assert [pay(a, card, 70), pay(b, "none", 0)] == ["ok", "ok"]
    agree(pair, card, 30)
    assert [pay(b, card, 30), pay(b, "owned", 7)] == ["ok", "ok"]
    edit(b, *change)
    operate(b, "reload")
    agree(pair, "owned", 0)
    for each in pair:
        assert each.sql(f"SELECT owner FROM accounts WHERE card IN ('owned', '{card}') ORDER BY 1") == [
            ("Ann",),
            ("nobody",),
        ]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('replicate = { balance = "escrow" }', "", "the site replicates this table"),
        ('balance = "escrow"', 'balance = "lww"', "merges by escrow so far"),
        ("[peers]", '[peers]\nhost = "127.0.0.1"', "needs a restart"),
    ],
)
def test_after_a_refused_reload_replication_goes_on(pair, old, new, words):
    (a, b), card, before = pair, account(pair, 100), pair[0].file.read_text()
    edit(a, old, new)
    try:
        assert words in refusal(a, "reload")
    finally:
        a.file.write_text(before)
    assert pay(a, card, 70) == "ok"
    agree(pair, card, 30)
    assert pay(b, card, 30) == "ok"
    agree(pair, card, 0)


def test_a_load_file_is_read_once_a_site(pair, folder):
    (folder / "second.csv").write_text("item,stock\ntea,3\n")
    for each in reversed(pair):
        each.file.write_text(each.file.read_text() + PRICES.format(name="second"))
        operate(each, "reload")
    wait_until(lambda: pair[1].sql("SELECT * FROM second"), "the rows")
    in_step(*pair)
    assert [each.sql("SELECT first.stock, second.stock FROM first, second") for each in pair] == [[(5, 3)]] * 2


def test_a_clean_stop_hands_over_and_a_stopped_gateway_takes_a_load(pair, tmp_path):
    (a, b), known, new = pair, account(pair, 100), fresh()
    assert json.loads(load(b, known, 100)[1])["skipped"] == 1
    assert a.post("pay", [{"id": fresh(), "card": known, "amount": 1} for _ in range(40)])[0] == 200
    assert a.stop() == 0
    agree([b], known, 60)

    (file := tmp_path / "more.csv").write_text(f"card,balance\n{known},100\n{new},50\n")
    edit(a, "balance INTEGER NOT NULL", "tier INTEGER, balance INTEGER NOT NULL")
    assert printed(a.cli("table", "load", "accounts", file, "--json"))[0]["inserted"] == 1
    query = f"SELECT count(*) AS n FROM decide WHERE card = '{known}' AND _peer IS NULL"
    assert printed(a.cli("sql", query, "--json")) == [{"n": 40}]
    edit(a, "tier INTEGER", "tier INTEGER, shop TEXT")
    assert standing(a.start())["state"] == "active"
    agree(pair, new, 50)
    assert balance(b, known) == 60


def test_commands_that_read_files_work_beside_a_member(pair, tmp_path):
    (a, b), before = pair, pair[1].file.read_text()
    assert "replicated by card (balance: escrow" in b.cli("check").stdout
    (file := tmp_path / "heat.jsonl").write_text("".join(json.dumps(row) + "\n" for row in healthy(2)))
    assert [row["n"] for row in printed(b.cli("batch", "-i", f"heat={file}", "-o", "hot"))] == [1, 1, 2, 2]

    a.post("heat", healthy(100))
    in_step(a, b)
    model = '[models.m]\npath = "m.bundle"\ninputs = ["a", "b"]\ntrain = { task = "anomaly", key = "machine" }\n'
    scored = '[pipelines.scored]\nsql = "SELECT machine, a, b FROM heat WHERE a != 0"\nmodel = "m"\n'
    b.file.write_text(before + model + scored)
    try:
        assert printed(b.cli("model", "train", "scored", "--json"))[0]["rows"] == 200
    finally:
        b.file.write_text(before)


def test_secrets_are_private_files_and_are_shown_nowhere(pair):
    a = pair[0]
    invitation = invite(a, "c")
    operate(a, "peers/remove", name="c")
    for each in pair:
        folder = each.data_dir / "peers"
        key = (folder / "key.pem").read_text().splitlines()[2]
        holders = [file for file in each.folder.rglob("*") if file.is_file() and key.encode() in _content(file)]
        assert {file.name: stat.S_IMODE(file.stat().st_mode) for file in holders} == {
            "key.pem": 0o600,
            "identity.json": 0o600,
        }
        shown = each.log + "".join(each.request(path)[1].decode() for path in ("/v1/status", "/metrics"))
        assert not any(secret in shown for secret in (key, "PRIVATE KEY", invitation[40:80]))
    in_step(*pair)
    wait_until(lambda: (a.data_dir / "peers/nats").exists())
    assert stat.S_IMODE((a.data_dir / "peers/nats").stat().st_mode) == 0o700


def _content(file):
    try:
        return file.read_bytes()
    except FileNotFoundError:  # the server is being restarted
        return b""


def test_an_idle_site_leaves_the_disk_alone(pair):
    def has_rested():
        before, heard = [each.status()["commits"] for each in pair], [standing(each)["bytes_received"] for each in pair]
        wait_until(lambda: standing(pair[0])["members"]["b"]["heard_seconds_ago"] > 0.8, "the time between notes")
        wait_until(lambda: all(standing(each)["bytes_received"] > was for each, was in zip(pair, heard, strict=True)))
        return [each.status()["commits"] for each in pair] == before

    wait_until(has_rested, "a time with notes but no commit")


def test_the_alarm_for_an_absent_peer_outlives_a_restart_and_clears_on_its_return(pair, join):
    a, b = pair
    for each in pair:
        each.kill()
    a.command = running_after("from gateway.peers import report\nreport._GRACE = 0")
    a.start()
    wait_until(lambda: alarms(a, "_peer"), "the alarm")
    assert standing(a)["members"]["b"]["state"] == "unreachable"
    a.stop()
    a.command = COMMAND
    listener = join(a.start(), to="alarms/_peer/#")
    assert list(alarms(a, "_peer")) == ["b"]
    b.start()
    assert json.loads(listener.message().payload)["state"] == "cleared"
    cleared = "SELECT 1 FROM alarms WHERE (name, key, _peer) = ('_peer', 'b', 'a') AND cleared_at NOT NULL"
    wait_until(lambda: b.sql(cleared), "b to learn of it")
