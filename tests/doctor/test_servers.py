"""Certificates, and servers as they are seen with the gateway stopped."""

import base64
import socket
from contextlib import ExitStack

from gateway.doctor import probe
from hil.mosquitto import Mosquitto
from hil.postgresql import PASSWORD, PostgresqlServer
from tests.certificates import make_certificates
from tests.doctor.support import (
    SECRET,
    STREAM,
    expect,
    findings_of,
    refusing,
    self_signed,
    serving,
    serving_context,
    shaking_hands,
    write_site,
)


def test_certificate_files(tmp_path):
    days = {"good": (-1, 31), "soon": (-1, 12.5), "old": (-9, -1), "early": (2, 99)}
    for name, span in days.items():
        self_signed(tmp_path, name, *span)
    (tmp_path / "both.pem").write_text((tmp_path / "good.pem").read_text() + (tmp_path / "old.pem").read_text())
    with refusing() as port:
        source = f'kind = "mqtt", url = "mqtts://127.0.0.1:{port}"'
        config = f"""
            mqtt.tls = {{ cert = "soon.pem", key = "soon.key", client_ca = "both.pem" }}
            http.tls = {{ cert = "good.pem", key = "good.key" }}
            sources.a = {{ {source}, ca = "old.pem", cert = "early.pem", key = "early.key" }}
            sources.b = {{ {source}, ca = "none.pem", cert = "good.pem", key = "old.key" }}
            sources.c = {{ {source}, ca = "gateway.toml", cert = "both.pem", key = "good.key" }}
        """
        found = findings_of(write_site(tmp_path, config))
    expect(found["certificate http.tls.cert"], "ok", "is valid until")
    expect(found["certificate mqtt.tls.cert"], "warning", "expires in 12 days", "Renew it, then restart")
    expect(found["certificate mqtt.tls.client_ca"], "warning", "CN=old in")
    expect(found["certificate sources.a.ca"], "problem", "expired on")
    expect(found["certificate sources.a.cert"], "problem", "is not valid until", "clock")
    expect(found["certificate sources.b.ca"], "problem", "No such file", "correct `sources.b.ca`")
    expect(found["certificate sources.b.cert"], "problem", "cannot be used", "A key must belong")
    expect(found["certificate sources.c.ca"], "problem", "cannot be used", "Use PEM")
    expect(found["certificate sources.c.cert"], "problem", "expired on")
    expect(found["source b"], "warning", "not tried", "`sources.b.ca`")


def test_ways_to_fail_are_told_apart(tmp_path, monkeypatch):
    def look_up(host, *arguments, real=socket.getaddrinfo, **options):
        if code := {"unknown.invalid": socket.EAI_NONAME, "silent.invalid": socket.EAI_AGAIN}.get(host):
            raise socket.gaierror(code, "")
        return real("127.0.0.1" if host == "other.invalid" else host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    self_signed(tmp_path, "soon", last_day=3.5)
    self_signed(tmp_path, "old", -9, -1)
    with ExitStack() as stack:
        closed, plain = stack.enter_context(refusing()), stack.enter_context(Mosquitto(tmp_path / "broker")).port
        soon, old = (stack.enter_context(serving(shaking_hands(serving_context(tmp_path, n)))) for n in ("soon", "old"))
        config = f"""
            sources.unknown = {{ kind = "mqtt", url = "mqtt://unknown.invalid" }}
            sources.silent = {{ kind = "http", url = "http://silent.invalid/{SECRET}?key={SECRET}" }}
            sources.refused = {{ kind = "modbus", url = "tcp://127.0.0.1:{closed}" }}
            sources.plain = {{ kind = "mqtt", url = "mqtts://127.0.0.1:{plain}", ca = "soon.pem" }}
            sources.stranger = {{ kind = "http", url = "https://127.0.0.1:{soon}", ca = "old.pem" }}
            sources.misnamed = {{ kind = "http", url = "https://other.invalid:{soon}", ca = "soon.pem" }}
            sources.expired = {{ kind = "http", url = "https://127.0.0.1:{old}", ca = "old.pem" }}
            drains.up = {{ from = "s", url = "https://127.0.0.1:{soon}/{SECRET}", ca = "soon.pem", token = "{SECRET}" }}
        """
        found = findings_of(write_site(tmp_path, config + STREAM))
    expect(found["source unknown"], "problem", "DNS does not know unknown.invalid", "`sources.unknown.url`")
    expect(found["source silent"], "problem", "DNS gives no answer", "resolv.conf")
    expect(found["source refused"], "problem", f"127.0.0.1:{closed} refuses the connection")
    expect(found["source plain"], "problem", "TLS with", "one that speaks TLS")
    expect(found["source stranger"], "problem", "signed certificate", "Set `sources.stranger.ca`")
    expect(found["source misnamed"], "problem", "mismatch", "use a name that")
    expect(found["source expired"], "problem", "certificate has expired", "clock")
    expect(found["drain up"], "ok", "accepts TLS connections")
    expect(found["certificate drains.up.url"], "warning", "the server's certificate expires in 3 days")


def test_a_server_that_gives_no_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "SECONDS", 0.3)
    # With its queue full, it ignores further connections.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        config = f'sources.far = {{ kind = "mqtt", url = "mqtt://127.0.0.1:{full.getsockname()[1]}" }}'
        found = findings_of(write_site(tmp_path, config))
    expect(found["source far"], "problem", "gives no answer within 0.3 s", "firewall")


def test_a_broker_that_wants_a_certificate(tmp_path, monkeypatch):
    make_certificates(tmp_path, clients=["box"])
    files = {"cafile": "ca.pem", "certfile": "server.pem", "keyfile": "server.key"}
    settings = "".join(f"{key} {tmp_path / name}\n" for key, name in files.items()) + "require_certificate true"
    with Mosquitto(tmp_path / "broker", settings) as broker:
        source = f'sources.a = {{ kind = "mqtt", url = "mqtts://127.0.0.1:{broker.port}", ca = "ca.pem"'
        found = findings_of(write_site(tmp_path, source + ', cert = "box.pem", key = "box.key" }'))
        expect(found["source a"], "ok", "accepts TLS connections; no login was tried")
        monkeypatch.setattr(probe, "_SECONDS_FOR_AN_ALERT", 30)
        found = findings_of(write_site(tmp_path, source + "}"))
        expect(found["source a"], "problem", "certificate required", "Set `sources.a.cert`")
        assert "New client connected" not in broker.log


def test_a_proxy_is_gone_through(tmp_path):
    self_signed(tmp_path, "far")
    asked = []

    def proxy(link):
        asked.append(request := link.recv(4096))
        if base64.b64encode(f"me:{SECRET}".encode()) not in request:
            return link.sendall(b"HTTP/1.1 407 Who\r\n\r\n")
        link.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        return shaking_hands(serving_context(tmp_path, "far"))(link)

    with serving(proxy) as port, refusing() as closed:
        drain = f'from = "s", url = "https://127.0.0.1:{closed}", ca = "far.pem"'
        config = f"""
            drains.good = {{ {drain}, proxy = "http://me:{SECRET}@127.0.0.1:{port}" }}
            drains.wrong = {{ {drain}, proxy = "http://you:{SECRET}@127.0.0.1:{port}" }}
            drains.down = {{ {drain}, proxy = "http://me:{SECRET}@127.0.0.1:{closed}" }}
        """
        found = findings_of(write_site(tmp_path, config + STREAM))
    expect(found["drain good"], "ok", "through the proxy")
    expect(found["drain wrong"], "problem", "HTTP 407", "login in `drains.wrong.proxy`")
    expect(found["drain down"], "problem", f"the proxy 127.0.0.1:{closed} refuses", "`drains.down.proxy`")
    assert {each.partition(b"\r")[0] for each in asked} == {f"CONNECT 127.0.0.1:{closed} HTTP/1.1".encode()}


def test_a_bucket_is_only_read(tmp_path):
    methods = []

    def s3(link):
        if request := link.recv(8192):
            methods.append(request.split()[0])
            body = f"<Error><Code>NoSuch{'Key' if b' /there/' in request else 'Bucket'}</Code></Error>"
            link.sendall(f"HTTP/1.1 404 No\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    with serving(s3) as port:
        keys = f'from = "s", endpoint = "http://127.0.0.1:{port}", access_key_id = "k", secret_access_key = "{SECRET}"'
        config = "".join(f'drains.{name} = {{ url = "s3://{name}/x", {keys} }}\n' for name in ("there", "absent"))
        found = findings_of(write_site(tmp_path, config + STREAM))
    expect(found["drain there"], "ok", "accepts the login")
    expect(found["drain absent"], "problem", "NoSuchBucket", "Create it")
    assert methods == [b"GET", b"GET"]


def test_postgresql_is_logged_in_to_and_left_alone(tmp_path):
    self_signed(tmp_path, "db", last_day=9.5)
    server = PostgresqlServer()
    cert, key = (server.add_file(name, (tmp_path / name).read_bytes()) for name in ("db.pem", "db.key"))
    server.settings = f"ssl = on\nssl_cert_file = '{cert}'\nssl_key_file = '{key}'\nlog_statement = all"
    with server:
        drain = f'from = "s", url = "postgresql://postgres@127.0.0.1:{server.port}'
        config = f"""
            drains.good = {{ {drain}/postgres", password = "{PASSWORD}", ca = "db.pem" }}
            drains.wrong = {{ {drain}/postgres", password = "{SECRET}" }}
            drains.absent = {{ {drain}/absent", password = "{PASSWORD}" }}
        """
        found = findings_of(write_site(tmp_path, config + STREAM))
        assert "statement:" not in server.log
    expect(found["drain good"], "ok", "accepts the login")
    expect(found["certificate drains.good.url"], "warning", "expires in 9 days")
    expect(found["drain wrong"], "problem", "password authentication failed", "login under [drains.wrong]")
    expect(found["drain absent"], "problem", 'database "absent" does not exist', "Create it")
