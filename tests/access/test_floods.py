"""What the HTTP port holds for requests that are too large, unfinished or never read."""

import gzip
import json
from contextlib import ExitStack

import pytest

from hil.harness import Gateway, wait_until
from hil.hostile.clients import Door, push, read_to_end, request, response
from tests.mqtt.helpers import SITE, peak_mib

EVENTS, TOKEN, MIB = "/v1/streams/readings?topic=in/a", "secret", 2**20


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    site = f'[http]\ntoken = "{TOKEN}"\nheader_timeout = "1h"\n{SITE}'
    with Gateway(tmp_path_factory.mktemp("floods"), site) as gateway:
        yield gateway
    assert "Traceback" not in gateway.log


@pytest.fixture
def send(gateway):
    with ExitStack() as sockets:

        def send_one(data, **options):
            push(opened := sockets.enter_context(Door(gateway.http_port, None).open(**options)), data)
            return opened

        yield send_one


def count(gateway, name):
    return json.loads(gateway.request("/v1/status", token=TOKEN)[1])["http"][name]


def test_a_list_of_two_million_items_is_refused_without_being_built(gateway, send):
    before, counted = peak_mib(gateway), count(gateway, "bodies_too_large")
    assert response(send(request("POST", EVENTS, TOKEN, b"[%b0]" % (b"0," * 2_000_000))))[0] == 413
    assert (peak_mib(gateway) - before < 50, count(gateway, "bodies_too_large")) == (True, counted + 1)
    events = b'[{"n":1,"unread":[%b0]},null]' % (b"0," * 200_000)
    status, answer = response(send(request("POST", EVENTS, TOKEN, events)))
    assert (status, [list(each) for each in json.loads(answer)]) == (200, [["decisions"], ["error"]])


def test_headers_have_a_limit_together(gateway, send):
    def with_headers(number):
        return request("GET", "/healthz", None, **{f"H{n}": "a" * 4_000 for n in range(number)})

    opened = send(b"")
    for _ in range(3):
        push(opened, with_headers(7))
        assert response(opened)[0] == 200
    push(opened, with_headers(20)[:-2])
    assert (read_to_end(opened), count(gateway, "malformed_requests")) == (b"", 1)


def test_a_large_body_that_is_sent_ahead_is_not_taken_for_headers(send):
    def post(size, **headers):
        return request("POST", EVENTS, TOKEN, b'{"n":1}' + b" " * size, **headers)

    answers = read_to_end(send(post(20_000) + post(900_000, Connection="close")))
    assert answers.count(b"HTTP/1.1 200") == 2


def test_only_a_token_lets_many_requests_be_sent_ahead(send):
    def answers(token):
        last = request("GET", "/v1/session", token, Connection="close")
        return read_to_end(send(request("GET", "/v1/session", token) * 999 + last)).count(b"HTTP/1.1 ")

    assert answers(TOKEN) == 1_000
    assert answers(None) < 10


def test_a_compressed_body_counts_as_what_it_expands_to(send):
    def post(body, token):
        return send(request("POST", EVENTS, token, gzip.compress(body, 1), Content_Encoding="gzip"))

    assert response(post(b'{"n":1}' + b" " * 100_000, TOKEN))[0] == 200
    assert response(post(bytes(5 * MIB), TOKEN))[0] == 413
    answer = post(bytes(5 * MIB), "wrong").recv(4_096)
    assert answer.startswith(b"HTTP/1.1 401") and b"Connection: close" in answer


def test_unfinished_bodies_share_one_limit_and_give_it_back(gateway, send):
    holders = [send(request("POST", EVENTS, TOKEN, bytes(4 * MIB))[:-1]) for _ in range(12)]
    wait_until(lambda: count(gateway, "bodies_turned_away") >= 4)
    assert response(send(request("POST", EVENTS, TOKEN, b'{"n":1}')))[0] == 200
    for holder in holders:
        holder.close()
    wait_until(lambda: response(send(request("POST", EVENTS, TOKEN, b"[%b]" % (b" " * 3 * MIB))))[0] == 200)
