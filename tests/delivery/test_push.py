import json
import random
import socket
import subprocess

import pytest

from gateway.errors import ConfigError
from gateway.lifecycle.fetching.fleet import Access, read_targets
from hil.harness import free_port
from tests.delivery.support import gateway_push, push_command, unsigned
from tests.lifecycle.support import launched, state, untried


def test_to_the_sites_own_gateway(site, owner, tmp_path):
    gateway = launched(site(owner.site(top='[limits]\nmodel_size = "1MB"')))
    address = f"http://127.0.0.1:{gateway.http_port}"

    def push(content, *arguments):
        done = gateway_push(tmp_path, content, "-c", gateway.file, *arguments)
        return done.returncode, done.stdout.removeprefix(f"{address}: ").strip()

    trial = "m: version 1 is live; version 2 decides 25.0% of rows, as a canary"
    assert push(owner.bundle(2), "--canary", "0.25") == (0, f"accepted: {trial}")
    assert push(owner.bundle(2), "--canary", "0.25") == (0, f"unchanged: {trial}")
    assert push(unsigned(3)) == (1, "refused: it is not signed. Make it with --key.")
    # Far more than the sockets between them hold.
    large = untried(random.Random(1).randbytes(20_000_000), 3).to_bytes()
    assert push(large) == (1, "refused: it is over limits.model_size, 1,000,000 bytes")
    assert push(owner.bundle(3)[:-30])[1].startswith("refused: it is cut short")
    assert push(owner.bundle(3), "--stage", "live", "--canary", "0.1") == (2, "")
    assert state(gateway)["candidate"] == "2"


def test_to_a_fleet_with_dead_and_silent_gateways(site, owner, web, tmp_path, monkeypatch):
    one, two = (launched(site(owner.site(), GATEWAY_HTTP__TOKEN=token)) for token in ("hush-1", "hush-2"))
    (tmp_path / "one.token").write_text("hush-1\n")
    monkeypatch.setenv("SECOND", "hush-2")
    stranger = web()
    stranger.answer = lambda request: (request.rfile.read(len(owner.bundle(2))), request.reply(200, b"<html>"))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        (tmp_path / "fleet.toml").write_text(f"""
token_file = "one.token"
[gateways]
silent.url = "http://127.0.0.1:{silent.getsockname()[1]}"
dead.url = "http://127.0.0.1:{free_port()}"
stranger.url = "{stranger.url}"
one.url = "http://127.0.0.1:{one.http_port}/"
two = {{ url = "http://127.0.0.1:{two.http_port}", token_env = "SECOND" }}
locked.url = "http://127.0.0.1:{two.http_port}"
""")
        command = push_command(tmp_path, owner.bundle(2), "--to", tmp_path / "fleet.toml", "--json")
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as push:
            lines = [push.stdout.readline() for _ in range(5)]
            assert push.poll() is None
            silent.close()
            lines.append(push.stdout.readline())
            assert (push.wait(), push.stderr.read()) == (1, "error: 4 of 6 did not take it\n")
    told = {each["target"]: each for each in map(json.loads, lines)}
    assert [(told[name]["result"], told[name]["live"]) for name in ("one", "two")] == [("accepted", "2")] * 2
    assert {name: each["reason"] for name, each in told.items() if each["result"] == "failed"} == {
        "dead": "cannot connect: Connection refused",
        "stranger": "its answer, HTTP 200, is not a gateway's",
        "locked": "it does not accept the token",
        "silent": "it closed the connection without a whole answer",
    }
    assert "hush" not in "".join(lines)
    assert [
        json.loads(each.request("/v1/models", token=token)[1])[0]["live"]
        for each, token in ((one, "hush-1"), (two, "hush-2"))
    ] == ["2", "2"]


def test_through_https_to_a_proxy_that_limits_size_and_one_that_is_silent(owner, web, certificates, tmp_path):
    proxy = web(certificates)
    proxy.answer = lambda request: (request.reply(413, b"<html>"), request.rfile.read())
    arguments = ["--to", f"{proxy.url}/site-7", "--stage", "shadow", "--ca", certificates / "ca.pem"]
    done = gateway_push(tmp_path, owner.bundle(2), *arguments, GATEWAY_TOKEN="hush")
    assert "refused: it is too large for a proxy" in done.stdout
    ((path, headers),) = proxy.requests
    assert (path, headers["Authorization"]) == ("/site-7/v1/models/m?stage=shadow", "Bearer hush")
    proxy.answer = lambda request: request.rfile.read()
    done = gateway_push(tmp_path, owner.bundle(2), *arguments, "--timeout", "200ms", GATEWAY_TOKEN="hush")
    assert (done.returncode, "failed: no answer for 0.2 s" in done.stdout) == (1, True)


@pytest.mark.parametrize(
    ("fleet", "complaint"),
    [
        ("", "it names no gateway"),
        ("[gateways", "not valid TOML"),
        ('gateways.a = "http://127.0.0.1:1"', "gateways.a: it should be a table with `url`"),
        ('gateways.a.url = "http://127.0.0.1:1"', "gateways.a: there is no token for it\n  Set GATEWAY_TOKEN"),
        ('gateways.a = { url = "http://127.0.0.1:1", tokn = "hush" }', "Did you mean `token`?"),
        ('gateways.a = { url = "http://127.0.0.1:1", token_file = "gone" }', "gateways.a: cannot read"),
        ('gateways.a = { url = "http://u:hush@127.0.0.1:1", token = "t" }', "holds credentials"),
        ('gateways.a = { url = "http://127.0.0.1:1", token = ["hush"] }', "`token`"),
        ('gateways.a.url = "s3://bucket/key"', "not such an address"),
        ('gateways.a.url = "mqtt://127.0.0.1:1/a/#"', "one topic, without + or #"),
    ],
)
def test_a_slip_in_a_fleet_file_is_named(tmp_path, fleet, complaint):
    (tmp_path / "fleet.toml").write_text(fleet)
    with pytest.raises(ConfigError) as raised:
        read_targets([str(tmp_path / "fleet.toml")], Access())
    assert complaint in str(raised.value) and "hush" not in str(raised.value)
