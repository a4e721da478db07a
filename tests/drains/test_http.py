import base64
import json
import select
import socket
import ssl
import threading
import time
from email.message import Message

import pytest

from gateway.drains.destination import Outage
from gateway.drains.destinations import web
from gateway.errors import ConfigError
from tests.certificates import make_certificates
from tests.drains.parcels import T0, make_setup, notes, parcel, rows_of
from tests.drains.receiver import Receiver


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def tls_receiver(tmp_path):
    """It demands a client's certificate."""
    make_certificates(tmp_path, ["edge"])
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "ca.pem")
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    context.verify_mode = ssl.CERT_REQUIRED
    with Receiver(context) as server:
        files = {"ca": tmp_path / "ca.pem", "cert": tmp_path / "edge.pem", "key": tmp_path / "edge.key"}
        server.keys = {"url": f"https://127.0.0.1:{server.port}/", **files}
        yield server


@pytest.fixture
def raw_server():
    """Gives the port of a server that hands its first connection, and the head of the request, to a function."""
    threads = []

    def make(serve):
        listener = socket.create_server(("127.0.0.1", 0))
        listener.settimeout(10)

        def run():
            with listener, listener.accept()[0] as client:
                try:
                    serve(client, client.recv(2**16))
                except ConnectionError:
                    return

        threads.append(threading.Thread(target=run))
        threads[-1].start()
        return listener.getsockname()[1]

    yield make
    for thread in threads:
        thread.join()


def keys(receiver, path="/", **more):
    return {"url": f"http://127.0.0.1:{receiver.port}{path}", **more}


def taken(receiver):
    return [row["note"] for row in receiver.rows()]


def refusing(*texts):
    return lambda request: (400, {}, b"no\n  good") if any(row["note"] in texts for row in request.rows) else 200


@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize(
    ("shape", "kind", "requests"), [("array", "json", 1), ("lines", "x-ndjson", 1), ("object", "json", 3)]
)
def test_formats(receiver, courier, shape, kind, requests, compression):
    courier(keys(receiver, format=shape, compression=compression)).send(notes("a", "b", "c"))
    first = receiver.requests[0]
    assert (taken(receiver), len(receiver.requests)) == (["a", "b", "c"], requests)
    assert first.headers["Content-Type"] == f"application/{kind}"
    assert first.headers["Content-Encoding"] == (None if compression == "none" else "gzip")
    assert first.body[:1] == (b"\x1f" if compression == "gzip" else b"[" if shape == "array" else b"{")
    assert first.rows[0]["_time"] == "2026-01-01T00:00:00.000001Z"


def test_the_receiver_can_tell_the_sender_and_a_repeat(receiver, courier):
    for sent in (notes("a"), notes("a"), notes("a", after=1)):
        courier(keys(receiver, "/{gateway}/x?s={from}", headers={"X-Site": "7"}), gateway="hall/ü?\r\n").send(sent)
    first, again, other = (request.headers for request in receiver.requests)
    assert receiver.requests[0].path == "/hall%2F%C3%BC%3F%0D%0A/x?s=readings"
    assert (first["X-Gateway"], first["X-Gateway-From"], first["X-Site"]) == ("hall%2F%C3%BC%3F%0D%0A", "readings", "7")
    assert first["Idempotency-Key"] == again["Idempotency-Key"] != other["Idempotency-Key"]


def test_one_connection_serves_many_parcels(make_upstream, courier):
    upstream = make_upstream("http")
    sender = courier(upstream.keys())
    for after in range(3):
        sender.send(notes("a", after=after))
    assert (len(upstream.rows()), upstream.proxy.connections) == (3, 1)


@pytest.mark.parametrize("size", [100_000, 900_000])
def test_a_large_row_between_two_small_ones(receiver, courier, size):
    receiver.largest = 16_000
    (refusal,) = courier(keys(receiver)).send(notes("a", "x" * size, "b"))
    assert taken(receiver) == ["a", "b"] and len(refusal.row[-1]) == size and "413" in refusal.reason


def test_a_size_limit_is_learnt(receiver, courier):
    receiver.largest, sender, texts = 16_000, courier(keys(receiver)), [f"{n:0900}" for n in range(100)]
    assert sender.send(notes(*texts)) == []
    lessons = receiver.too_large
    assert sender.send(notes(*texts, after=100)) == []
    assert 0 < lessons == receiver.too_large <= 3 and taken(receiver) == texts * 2


def test_message_size_caps_the_body_as_it_is_sent(receiver, courier):
    sent = notes(*["a" * 500] * 20, "b" * 3_000)
    (refusal,) = courier(keys(receiver, message_size=2_000)).send(sent)
    assert "message_size" in refusal.reason and len(taken(receiver)) == 20
    assert courier(keys(receiver, message_size=2_000, compression="gzip")).send(sent) == []
    assert max(len(request.body) for request in receiver.requests) <= 2_000


@pytest.mark.parametrize("status", [301, 401, 403, 404, 405, 408, 409, 415, 429, 500, 503])
def test_other_statuses_are_outages(receiver, courier, status):
    receiver.answer = lambda request: (status, {"Retry-After": "7", "Location": "/other"}, b"")
    with pytest.raises(Outage, match=f"HTTP {status}") as raised:
        courier(keys(receiver)).send(notes("a", "b"))
    assert (raised.value.retry_after, len(receiver.requests)) == (7, 1)


@pytest.mark.parametrize(
    ("asked", "seconds"),
    [("Thu, 01 Jan 2015 00:02:00 GMT", 120), ("99999", 3_600), ("-1", None), ("nan", None), ("soon", None), ("", None)],
)
def test_retry_after(asked, seconds):
    headers = Message()
    headers["retry-after"], headers["date"] = asked, "Thu, 01 Jan 2015 00:00:00 GMT"
    assert web.retry_after(web.Reply(503, headers, b"")) == seconds


@pytest.mark.parametrize("has_worked", [False, True])
@pytest.mark.parametrize("shape", ["array", "lines", "object"])
def test_an_endpoint_that_refuses_everything_costs_no_row(receiver, courier, shape, has_worked):
    sender = courier(keys(receiver, format=shape))
    if has_worked:
        sender.send(notes("first"))
    receiver.answer = lambda request: 400
    with pytest.raises(Outage, match="HTTP 400"):
        sender.send(notes(*"abcdefghijklmnop", after=1))


def test_an_endpoint_that_takes_only_empty_lists_costs_ten_rows_at_most(receiver, courier):
    receiver.answer, sender = refusing("a"), courier(keys(receiver))
    for after in range(10):
        assert [each.reason for each in sender.send(notes("a", after=after))] == ["HTTP 400 Bad Request: no good"]
    with pytest.raises(Outage, match="every row"):
        sender.send(notes("a", after=10))


def test_a_long_run_of_bad_rows_does_not_block_an_endpoint_that_works(receiver, courier):
    receiver.answer, sender = refusing("bad"), courier(keys(receiver))
    assert len(sender.send(notes(*["bad"] * 15, "good"))) == 15
    assert len(sender.send(notes(*["bad"] * 15, after=16))) == 15
    assert set(taken(receiver)) == {"good"}


def test_a_passing_fit_of_refusals_costs_no_row(receiver, courier):
    receiver.answer = lambda request: 400 if len(receiver.requests) <= 4 else 200
    assert courier(keys(receiver)).send(notes(*"abcd")) == []
    assert sorted(taken(receiver)) == list("abcd")


def test_a_renewed_password_is_read_and_never_shown(receiver, courier, tmp_path):
    (file := tmp_path / "password").write_text("old\n")
    sender = courier(keys(receiver, "/hooks/l0ng-s3cret-path", username="edge", password_file=file))
    file.unlink()
    with pytest.raises(Outage, match="password_file: cannot read"):
        sender.send(notes("a"))
    file.write_text("r3newed\n")
    login = base64.b64encode(b"edge:r3newed")
    receiver.answer = lambda request: (
        (422, {}, b"r3newed %b %b" % (login, request.path.encode())) if request.rows else 200
    )
    (refusal,) = sender.send(notes("a"))
    assert receiver.requests[0].headers["Authorization"] == f"Basic {login.decode()}"
    assert refusal.reason.endswith(": … … /hooks/…")


def test_tls_with_a_client_certificate(tls_receiver, courier):
    tls_receiver.largest = 16_000
    assert len(courier(tls_receiver.keys).send(notes("a", "x" * 900_000, "b"))) == 1
    assert taken(tls_receiver) == ["a", "b"]
    with pytest.raises(Outage, match="not trusted"):
        courier({"url": tls_receiver.keys["url"]}).send(notes("c"))


def test_a_proxy_is_given_the_whole_address(receiver, courier):
    url = f"http://localhost:{receiver.port}/in"
    courier({"url": url, "proxy": f"http://me:p%40ss@127.0.0.1:{receiver.port}"}).send(notes("a"))
    (request,) = receiver.requests
    assert (request.path, request.headers["Proxy-Authorization"]) == (url, "Basic bWU6cEBzcw==")


def test_tls_is_tunnelled_through_a_proxy(tls_receiver, raw_server, courier):
    heads = []

    def tunnel(client, head):
        heads.append(head)
        with socket.create_connection(("127.0.0.1", tls_receiver.port)) as server:
            client.sendall(b"HTTP/1.0 200 Connection established\r\n\r\n")
            while data := (ready := select.select([client, server], [], [])[0][0]).recv(2**16):
                (server if ready is client else client).sendall(data)

    sender = courier(tls_receiver.keys | {"proxy": f"http://127.0.0.1:{raw_server(tunnel)}"})
    try:
        sender.send(notes("a"))
    finally:
        sender.close()
    assert heads[0].startswith(b"CONNECT 127.0.0.1:%d " % tls_receiver.port) and taken(tls_receiver) == ["a"]


def ask(tmp_path, port, body=b"", **more):
    url = f"http://127.0.0.1:{port}/"
    client = web.WebClient(make_setup(tmp_path, {"url": url, **more}), url)
    try:
        return client.request("POST", url, body)
    finally:
        client.close()


def test_an_early_answer_is_heard_though_the_server_closes(raw_server, tmp_path):
    port = raw_server(lambda client, _: client.sendall(b"HTTP/1.1 413 No\r\nContent-Length: 2\r\n\r\nno"))
    reply = ask(tmp_path, port, bytes(30_000_000))
    assert (reply.status, reply.body) == (413, b"no")


def test_a_slow_server_has_not_stalled(raw_server, tmp_path):
    def sip(client, data):
        while not data.endswith(b"!"):
            time.sleep(0.03)
            data = client.recv(2**16)
        client.sendall(b"HTTP/1.1 204 OK\r\n\r\n")

    assert ask(tmp_path, raw_server(sip), bytes(2_000_000) + b"!", timeout="500ms").status == 204


def test_interim_answers_and_chunks(raw_server, tmp_path):
    answer = b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 201 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n"
    reply = ask(tmp_path, raw_server(lambda client, _: client.sendall(answer)))
    assert (reply.status, reply.body) == (201, b"ok")


def test_an_endless_answer_is_cut_short(raw_server, tmp_path):
    def babble(client, _):
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        while True:
            client.sendall(bytes(2**16))

    assert len(ask(tmp_path, raw_server(babble)).body) == web.LARGEST_REPLY


@pytest.mark.parametrize("answer", [b"SSH-2.0\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nshort", b""])
def test_a_broken_answer_is_an_outage(raw_server, tmp_path, answer):
    with pytest.raises(Outage, match="answer"):
        ask(tmp_path, raw_server(lambda client, _: client.sendall(answer)))


def test_under_a_low_cap_pieces_are_small(receiver, courier):
    sender = courier(keys(receiver, bandwidth="1kB"))
    sender.send(notes("x" * 5_000))
    assert max(sender.spent) == 256 and taken(receiver) == ["x" * 5_000]


def test_another_gateway_takes_each_row_once(start, courier):
    hub = start("""
[streams.readings]
id = "row_id"
time = "at"
fields = { row_id = { type = "text", path = "_row_id" }, at = { type = "time", path = "_time" }, n = "int" }
""")
    url, sent = f"http://127.0.0.1:{hub.http_port}/v1/streams/{{from}}", parcel({"n": "int"}, [(1,), (2,)])
    for more in ({"compression": "gzip"}, {"format": "object"}):
        assert courier({"url": url, "token_file": hub.data_dir / "token", **more}).send(sent) == []
    expected = [(row["_row_id"], row["n"], 1) for row in rows_of(sent)]
    assert hub.sql(f"SELECT row_id, n, at = {T0} + n FROM readings ORDER BY _seq") == expected
    assert hub.sql("SELECT count(*) FROM rejects") == [(0,)]


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("url", {"url": "http://me:s3cret@localhost/"}),
        ("url", {"url": "http://localhost:s3cret/"}),
        ("url", {"url": "http://localhost/{s3cret}"}),
        ("url", {"url": "http://{from}.localhost/"}),
        ("proxy", {"proxy": "socks5://me:s3cret@localhost"}),
        ("compression", {"compression": "zstd"}),
        ("headers", {"headers": {"A": "s3cret\r\nB: c"}}),
        ("headers", {"headers": {"A: s3cret": "b"}}),
        ("headers", {"headers": {"Content-Length": "1"}}),
        ("username", {"password": "s3cret"}),
        ("username", {"username": "me", "token": "s3cret"}),
        ("token_file", {"token_file": "missing"}),
        ("ca", {"ca": "ca.pem"}),
        ("ca", {"url": "https://localhost/", "ca": "missing"}),
    ],
    ids=json.dumps,
)
def test_settings_that_cannot_work(courier, key, settings):
    with pytest.raises(ConfigError) as raised:
        courier({"url": "http://localhost/"} | settings)
    assert raised.value.key == f"drains.up.{key}" and "s3cret" not in str(raised.value)
