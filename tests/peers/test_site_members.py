"""Entering a site and leaving it."""

import socket

import pytest

from gateway.config.peers import Peers
from gateway.errors import ConfigError
from gateway.peers.identity import checked_name, parse_address
from gateway.peers.server import find_server
from hil.harness import COMMAND, wait_until
from tests.operations.support import operate
from tests.peers.sites import (
    BANK,
    account,
    address,
    agree,
    at_once,
    balance,
    in_step,
    invite,
    load,
    pay,
    refusal,
    running_after,
    site_of,
    standing,
)


def dying_in(module, function):
    return running_after(f"import os, {module}\n{module}.{function} = lambda *_, **__: os._exit(9)")


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("10.0.0.2", ("10.0.0.2", 7422)),
        ("10.0.0.2:65535", ("10.0.0.2", 65535)),
        ("Till-2.Shop.lan:1", ("till-2.shop.lan", 1)),
        ("cafe", ("cafe", 7422)),
        ("FD00:0::2", ("fd00::2", 7422)),
        ("[fd00::2]", ("fd00::2", 7422)),
        ("[fd00::2]:80", ("fd00::2", 80)),
    ],
)
def test_addresses(text, parsed):
    assert parse_address(text) == parsed


@pytest.mark.parametrize(
    "text",
    [
        *["", ":7422", "till:", "till:0", "till:65536", "till:http", "till:1:2", "tls://till", "till 2", "till\n"],
        *["-till", "till.", "a..b", "tïll", 'a"b', "x" * 254, "x" * 64 + ".lan", "[till]", "[fd00::2", "fe80::1%eth0"],
        *["7422", "10.0.0", "10.0.0.256", "0.0.0.0", "::", "224.0.0.1", "255.255.255.255", "[::ffff:0.0.0.0]"],
    ],
)
def test_what_is_no_address(text):
    with pytest.raises(ConfigError, match="not an address"):
        parse_address(text)


def test_names():
    assert [checked_name(each) for each in ("7", "Till_2.north-a", "x" * 63)] == ["7", "Till_2.north-a", "x" * 63]
    for wrong in ("", "-a", ".a", "a b", "a/b", "a@b", "a\n", "ä", "x" * 64):
        with pytest.raises(ConfigError, match="cannot name"):
            checked_name(wrong)


def test_a_gateway_in_no_site_loads_no_replication(site):
    gateway = site(BANK)
    gateway.command = running_after("import atexit, sys\natexit.register(lambda: print(*sys.modules, file=sys.stderr))")
    assert load(gateway.start(), "c", 5)[0] == 200
    assert (pay(gateway, "c", 5), gateway.status()["peers"], gateway.stop()) == ("ok", None, 0)
    modules = set(gateway.log.split())
    assert "gateway.core.engine" in modules
    assert not modules & {"nats", "cryptography", "gateway.mesh.merger"}
    assert not (gateway.data_dir / "peers").exists()


def test_mistakes_are_refused_and_a_missing_server_or_a_taken_port_is_outlived(site, tmp_path):
    server = tmp_path / "server"
    a, b = at_once(site(BANK, GATEWAY_PEERS__SERVER=str(server)).start, site(BANK).start)
    assert "apt install nats-server" in refusal(a, "peers/create", name="a", address=address())
    assert "in no site" in refusal(a, "peers/remove", name="a")
    assert standing(a) is None
    server.symlink_to(find_server(Peers()))
    load(a, "c", 100)
    load(b, "own", 1)

    with socket.create_server(("127.0.0.1", 0)) as squatter:
        at = f"127.0.0.1:{squatter.getsockname()[1]}"
        operate(a, "peers/create", name="a", address=at)
        invitation = invite(a, "b")
        wait_until(lambda: "address already in use" in (standing(a)["problem"] or ""), "the complaint")
        server.rename(tmp_path / "away")
    wait_until(lambda: "was not found" in (standing(a)["problem"] or ""), "the complaint")
    assert "in a site already" in refusal(a, "peers/create", name="z", address=address())
    assert "has `b` at" in refusal(a, "peers/invite", name="b", address=address())
    assert "has `a` at" in refusal(a, "peers/invite", name="z", address=at)
    assert "Did you mean `b`" in refusal(a, "peers/remove", name="bb")
    assert "Run this on `b`" in refusal(a, "peers/join", invitation=invitation, rows="replace")
    assert "damaged" in refusal(b, "peers/join", invitation=invitation[:-40])
    assert "`accounts` has rows" in refusal(b, "peers/join", invitation=invitation)
    assert pay(a, "c", 10) == "ok"

    assert operate(b, "peers/join", invitation=invitation, rows="replace")["state"] == "joining"
    assert "joined with that invitation" in refusal(b, "peers/join", invitation=invitation, rows="replace")
    assert "yet to reach" in refusal(b, "peers/invite", name="z", address=address())
    assert b"yet to catch up" in load(b, "c", 100)[1]
    (tmp_path / "away").rename(server)
    in_step(a, b)
    assert b.sql("SELECT * FROM accounts") == [("c", 90)]
    assert standing(a)["problem"] is None


def test_a_start_finishes_a_create_or_a_join_that_a_crash_cut_short(site):
    """It may come before the database is entered, before that is noted, or before the rows are logged."""
    a, b, c = gateways = [site(BANK) for _ in range(3)]
    a.command = dying_in("gateway.peers.startup", "enter")
    b.command = dying_in("gateway.peers.startup", "write_identity")
    c.command = dying_in("gateway.daemon.service", "successor")
    at_once(*(each.start for each in gateways))

    def crash(gateway, path, **body):
        with pytest.raises(ConnectionError):
            gateway.request(path, body)
        assert gateway.process.wait() == 9
        gateway.command = COMMAND
        gateway.start()

    for each, amount in zip(gateways, (100, 20, 3), strict=True):
        load(each, "c", amount)
    crash(a, "/v1/peers/create", name="a", address=address())
    for_b, for_c = invite(a, "b"), invite(a, "c")
    at_once(
        lambda: crash(b, "/v1/peers/join", invitation=for_b, rows="merge"),
        lambda: crash(c, "/v1/peers/join", invitation=for_c, rows="merge"),
    )
    in_step(*gateways)
    assert [balance(each, "c") for each in gateways] == [123] * 3


def test_a_gateway_that_fails_half_way_into_a_site_stops_and_a_start_finishes_it(start):
    load(gateway := start(BANK), "c", 5)
    (obstacle := gateway.data_dir / "peers/key.pem").mkdir(parents=True)
    assert "cannot write to" in refusal(gateway, "peers/create", name="a", address=address())
    assert gateway.process.wait(30) == 1
    obstacle.rmdir()
    assert (standing(gateway.start())["state"], pay(gateway, "c", 5)) == ("active", "ok")


def test_leaving_rejoining_and_being_removed(tmp_path):
    with site_of(tmp_path, a=BANK, b=BANK) as (a, b):
        card, at = account([a, b], 100), standing(b)["address"]
        assert "`b` is running" in refusal(a, "peers/remove", name="b")
        assert pay(b, card, 10) == "ok"
        assert operate(b, "peers/remove", name="b")["state"] == "removed"
        b.kill()
        wait_until(lambda: pay(a, card, 90) == "ok", "a to inherit")
        assert (standing(a)["members"], pay(a, card, -50)) == ({}, "ok")

        assert (standing(b.start())["state"], pay(b, card, 1)) == ("removed", "no local share")
        assert "been removed" in refusal(b, "peers/invite", name="z", address=address())
        invitation = invite(a, "b", at)
        assert "--replace" in refusal(b, "peers/join", invitation=invitation, rows="merge")
        operate(b, "peers/join", invitation=invitation, rows="replace")
        in_step(a, b)
        assert pay(b, card, 30) == "ok"
        agree([a, b], card, 20)

        assert a.stop() == 0
        assert operate(b, "peers/remove", name="a")["members"] == {}
        wait_until(lambda: pay(b, card, 20) == "ok", "b to inherit")
