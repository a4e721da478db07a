"""`gateway peer`, `status` and /metrics, on real gateways and NATS servers."""

import json
import stat
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from hil.harness import COMMAND, free_port, wait_until

CONFIG = """
[streams.sales]
fields = { item = "text" }

[tables.sold]
columns = "item TEXT PRIMARY KEY, n INTEGER NOT NULL"
replicate = { n = "counter" }

[pipelines.count]
sql = "SELECT item FROM sales"
procedure = "INSERT INTO sold VALUES (:item, 1) ON CONFLICT DO UPDATE SET n = n + 1"
"""


def address():
    return f"127.0.0.1:{free_port()}"


def said(result, status=0):
    assert result.returncode == status, result.stdout + result.stderr
    return result.stderr if status else result.stdout


def members(gateway):
    return gateway.status()["peers"]["members"]


def metrics(gateway):
    families = text_string_to_metric_families(gateway.request("/metrics")[1].decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_a_site_is_made_watched_and_taken_apart(start, tmp_path):
    north, south, invitation, at = start(CONFIG), start(CONFIG), tmp_path / "south.invitation", address()
    for gateway in (north, south):
        gateway.post("sales", {"item": "tea"})
    created = said(north.cli("peer", "create", "north", at))
    assert f"open TCP port {at.partition(':')[2]}" in created
    assert f"gateway peer invite NAME ADDRESS -c {north.file}" in created

    invite = [*COMMAND, "peer", "invite", "south", address(), "-c", north.file]
    invited = said(subprocess.run(invite, cwd=tmp_path, capture_output=True, text=True, check=False))
    assert invited.endswith("gateway peer join south.invitation\n")
    assert stat.S_IMODE(invitation.stat().st_mode) == 0o600
    assert members(north)["south"]["state"] == "invited"

    assert "--merge" in south.cli("peer", "join", invitation).stderr
    joined = json.loads(said(south.cli("peer", "join", invitation, "--merge", "--json")))
    assert (joined["name"], joined["state"] in ("frozen", "active")) == ("south", True)
    wait_until(lambda: north.sql("SELECT n FROM sold") == south.sql("SELECT n FROM sold") == [(2,)], "the merge")
    wait_until(lambda: members(north)["south"]["state"] == "connected", "the connection")

    north.post("sales", {"item": "tea"})
    assert said(north.cli("peer", "list")).splitlines()[-1].split()[:3:2] == ["south", "connected"]
    assert f"peer      south, {joined['address']}, connected" in said(north.cli("status"))
    measured = metrics(north)
    assert [measured["gateway_peer_state", "south", state] for state in ("connected", "unreachable")] == [1, 0]
    assert measured["gateway_site_written_records_total",] >= 1
    assert {("gateway_peer_lag_seconds", "south"), ("gateway_peer_unsent_records", "south")} <= measured.keys()

    assert "--force" in north.cli("peer", "remove", "south").stderr
    assert "south is removed" in said(north.cli("peer", "remove", "south", "--force"))
    assert members(north) == {}


def test_mistakes_change_nothing(start, tmp_path):
    gateway, file = start(CONFIG), tmp_path / "secret"
    assert "in no site" in said(gateway.cli("peer", "list"))
    assert gateway.request("/v1/peers") == (200, b"null")
    assert "gateway peer create" in gateway.cli("peer", "invite", "south", address(), "-o", file).stderr
    assert not file.exists()
    assert "cannot read" in said(gateway.cli("peer", "join", file), status=2)
    file.write_bytes(b"\xffmine")
    assert "invitation" in said(gateway.cli("peer", "join", file), status=2)
    assert "exclude each other" in said(gateway.cli("peer", "join", file, "--merge", "--replace"), status=2)
    for route, body in [("create", {"name": "north"}), ("join", {"invitation": "", "rows": "all"}), ("remove", b"[")]:
        assert gateway.request(f"/v1/peers/{route}", body)[0] == 400
    assert gateway.request("/v1/peers/invite", {"name": "south", "address": address()}, token="wrong")[0] == 401

    assert gateway.request("/v1/peers/create", {"name": "north", "address": address()})[0] == 200
    assert "left alone" in said(gateway.cli("peer", "invite", "south", address(), "-o", file), status=1)
    assert "cannot write" in said(gateway.cli("peer", "invite", "south", address(), "-o", file / "in"), status=1)
    assert (file.read_bytes(), members(gateway)) == (b"\xffmine", {})


def test_joining_a_site_that_is_down_says_so_and_goes_on_trying(start):
    north, south, at = start(CONFIG), start(CONFIG), address()
    assert north.request("/v1/peers/create", {"name": "north", "address": at})[0] == 200
    invitation = said(north.cli("peer", "invite", "south", address(), "-o", "-"))
    north.stop()
    join = [*COMMAND, "peer", "join", "-", "--wait", "1", "-c", south.file]
    failure = said(subprocess.run(join, input=invitation, capture_output=True, text=True, check=False), status=1)
    assert f"Check that it can reach {at}" in failure
    north.start()
    wait_until(lambda: south.status()["peers"]["state"] != "joining", "the site's data")
