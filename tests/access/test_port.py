"""TLS, and the limits on connections."""

import http.client
import json
import ssl
from contextlib import ExitStack, closing, suppress

import pytest

from gateway.cli import client
from gateway.config.load import load_settings
from gateway.errors import GatewayError
from hil.harness import Gateway, wait_until
from tests.access.support import ask, owner, raw, until_closed
from tests.certificates import make_certificates
from tests.delivery.support import gateway_push
from tests.lifecycle.support import untried

# The certificate names no address of this machine.
SECURE = """
[http]
tls = { cert = "keys/elsewhere.pem", key = "keys/elsewhere.key" }
max_connections = 8
header_timeout = "1s"
[tables.t]
columns = "n INTEGER PRIMARY KEY"
"""


def issue(folder):
    make_certificates(folder / "keys", servers=["elsewhere"])


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    issue(folder := tmp_path_factory.mktemp("secure"))
    with Gateway(folder, SECURE) as gateway:
        yield gateway
        assert "Traceback" not in gateway.log, gateway.log


def connect(gateway):
    """As a client that trusts the authority, and knows the gateway by the name in its certificate."""
    connection = http.client.HTTPConnection("elsewhere", timeout=20)
    context = ssl.create_default_context(cafile=gateway.folder / "keys/ca.pem")
    connection.sock = context.wrap_socket(raw(gateway), server_hostname="elsewhere")
    connection.auto_open = False
    return closing(connection)


def counts(gateway, connection):
    return ask(gateway, "GET /v1/status", connection=connection).json["http"]


def test_commands_work_through_a_certificate_for_another_name(secure, tmp_path):
    assert json.loads(secure.cli("status", "--json").stdout)["http"]["url"] == f"https://127.0.0.1:{secure.http_port}"
    pushed = gateway_push(tmp_path, untried(b"x", 2).to_bytes(), "-c", secure.file)
    assert "there is no model `m`" in pushed.stdout
    with connect(secure) as connection:
        link = ask(secure, "POST /v1/session/links", connection=connection).json
        downgraded = ask(secure, "GET /healthz", headers={"Origin": "http://elsewhere"}, connection=connection)
    assert (link["url"].startswith("https://elsewhere/#signin="), downgraded.status) == (True, 403)
    assert b"HTTP" not in until_closed(raw(secure, b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"))


def test_a_reload_takes_up_a_renewed_certificate_and_the_old_pin_fails(secure, monkeypatch):
    settings = load_settings(secure.file)
    settings.http.port, old = secure.http_port, client.running_daemon(settings)
    (secure.folder / "keys/elsewhere.key").write_text("half written")
    with pytest.raises(GatewayError, match=r"http\.tls.*cannot be used"):
        client.operate(settings, "/v1/reload", {})
    issue(secure.folder)
    client.operate(settings, "/v1/reload", {})
    with connect(secure) as connection:
        assert counts(secure, connection)["connections"]
    assert next(client.call(settings, "/v1/session"))["name"] == "owner"
    monkeypatch.setattr(client, "find_daemon", lambda _: old)
    with pytest.raises(GatewayError, match="does not have the certificate"):
        next(client.call(settings, "/v1/session"))

    def unreadable(_):
        raise GatewayError("cannot read gateway.json")

    monkeypatch.setattr(client, "find_daemon", unreadable)
    monkeypatch.setenv("GATEWAY_TOKEN", owner(secure))
    assert next(client.call(settings, "/v1/session"))["name"] == "owner"


def test_silent_connections_give_way_and_time_out(secure):
    with connect(secure) as regular:
        before = counts(secure, regular)
        silent = [raw(secure) for _ in range(20)]
        with connect(secure) as newcomer, connect(secure) as dawdler:
            dawdler.sock.sendall(b"GET /healthz HTTP/1.1\r\nHo")
            assert counts(secure, newcomer)["connections"] <= 8
            assert {until_closed(each) for each in [*silent, dawdler.sock]} == {b""}
        after = counts(secure, regular)
    ways = [after[name] - before[name] for name in ("connections_turned_away", "connections_timed_out")]
    assert (sum(ways) >= 21, min(ways) > 0) == (True, True)


def test_subscribers_never_give_way(secure):
    with ExitStack() as stack:
        subscribers = []
        for _ in range(8):
            connection = stack.enter_context(connect(secure))
            connection.request("GET", "/v1/live/t", headers={"Authorization": f"Bearer {owner(secure)}"})
            subscribers.append(stack.enter_context(connection.getresponse()))
        assert {each.status for each in subscribers} == {200}
        with pytest.raises(OSError):
            connect(secure)
    wait_until(lambda: is_served(secure), "room")


def is_served(gateway):
    with suppress(OSError), connect(gateway) as connection:
        return counts(gateway, connection)


def test_check_reads_the_certificate_and_warns_of_plain_http(site):
    missing = site(SECURE).cli("check")
    assert (missing.returncode, "http.tls: cannot read" in missing.stderr) == (2, True)
    plain = site('http.host = "0.0.0.0"').cli("check")
    assert (plain.returncode, "without TLS" in plain.stderr) == (0, True)
