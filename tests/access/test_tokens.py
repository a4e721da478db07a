import base64
import json

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from hil.harness import Gateway
from tests.access.support import ask, make_link, make_token, owner, raw, sign_in, trail, until_closed, works


def websocket(gateway, token, **options):
    offers = ["edge-gateway", "bearer." + base64.urlsafe_b64encode(token.encode()).decode().rstrip("=")]
    return connect(f"ws://127.0.0.1:{gateway.http_port}/v1/live", subprotocols=offers, proxy=None, **options)


def test_a_tokens_life_by_the_commands(plant):
    token = plant.cli("token", "create", "anna@plant", "--role", "read", "--expires", "90d").stdout.strip()
    assert ask(plant, "GET /v1/session", token=token).json == {"name": "anna@plant", "role": "read"}
    files = [file for file in plant.folder.rglob("*") if file.is_file()]
    assert [file for file in files if token.encode() in file.read_bytes()] == []
    assert {file.stat().st_mode & 0o077 for file in (plant.data_dir / "access").iterdir()} == {0}
    listed = plant.cli("token", "list").stdout
    assert ("anna@plant" in listed, token in listed) == (True, False)

    anna = Gateway(plant.folder, env={"GATEWAY_TOKEN": token})
    link = anna.cli("console").stdout.strip()
    assert link.startswith(f"http://127.0.0.1:{plant.http_port}/#signin=")
    assert sign_in(plant, link.partition("=")[2]).json["role"] == "read"
    refused = anna.cli("reload")
    assert (refused.returncode, "role admin" in refused.stderr, "GATEWAY_TOKEN" in refused.stderr) == (1, True, True)

    assert plant.cli("token", "revoke", "anna@plant").stdout == "anna@plant is revoked\n"
    assert not works(plant, token)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"name": "Owner"}, "own token"),
        ({"name": "a/b"}, "a token's name"),
        ({"name": "x" * 65}, "a token's name"),
        ({"role": "root"}, "role"),
        ({"expires": "soon"}, "not a duration"),
        ({"expires": "0"}, "over at once"),
    ],
)
def test_a_bad_token_is_not_made(plant, body, reason):
    answer = ask(plant, "POST /v1/tokens", {"name": "fine", "role": "read"} | body)
    assert (answer.status, reason in answer.json["error"]) == (400, True)


def test_names_are_unique_and_the_owners_token_stays(plant):
    make_token(plant, "twice", "read")
    assert ask(plant, "POST /v1/tokens", {"name": "Twice", "role": "admin"}).status == 422
    assert "Did you mean `twice`?" in ask(plant, "DELETE /v1/tokens/twise").json["error"]
    assert (ask(plant, "DELETE /v1/tokens/owner").status, works(plant, owner(plant))) == (400, True)


def test_a_link_works_once_and_gives_no_more_than_its_maker_has(plant):
    token = make_token(plant, "shift", "operate")
    assert ask(plant, "POST /v1/session/links", {"role": "admin"}, token).status == 403
    code = make_link(plant, token)
    assert (works(plant, code), sign_in(plant, token).status) == (False, 401)
    session = sign_in(plant, code).json
    assert (session["name"], session["role"], sign_in(plant, code).status) == ("shift", "operate", 401)
    passed_on = make_link(plant, session["token"], reusable=True)
    assert [sign_in(plant, passed_on).status for _ in range(2)] == [200, 200]
    assert ask(plant, "DELETE /v1/session", token=session["token"]).json == {"ended": True}
    assert (works(plant, session["token"]), sign_in(plant, passed_on).status) == (False, 401)
    assert (ask(plant, "DELETE /v1/session", token=token).json, works(plant, token)) == ({"ended": False}, True)
    assert sign_in(plant, "x" * 2_000).status == 413


def test_revoking_ends_sessions_links_subscriptions_and_uploads(plant):
    token = make_token(plant, "leaver", "admin")
    session, unused = sign_in(plant, make_link(plant, token)).json["token"], make_link(plant, token)
    head = f" HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {session}\r\n"
    upload = raw(plant, f"POST /v1/tables/notes{head}Content-Length: 99\r\n\r\nname,text\nhalf,way\n".encode())
    events = raw(plant, f"GET /v1/live/notes{head}\r\n".encode())
    assert b"200 OK" in events.recv(100)
    with websocket(plant, session) as live:
        live.send(json.dumps({"subscribe": "a", "from": "notes"}))
        assert (live.subprotocol, json.loads(live.recv(20))["type"]) == ("edge-gateway", "snapshot")
        assert ask(plant, "DELETE /v1/tokens/leaver", token=session).status == 200
        with pytest.raises(ConnectionClosed):
            while True:
                live.recv(20)
    until_closed(events)
    assert (until_closed(upload), plant.sql("SELECT * FROM notes WHERE name = 'half'")) == (b"", [])
    assert (works(plant, session), sign_in(plant, unused).status) == (False, 401)
    with pytest.raises(InvalidStatus, match="401"):
        websocket(plant, session)


def test_a_subscription_ends_when_its_token_expires(plant):
    token = make_token(plant, "brief", "read", expires="1s")
    events = raw(plant, f"GET /v1/live/notes HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n\r\n".encode())
    assert b"snapshot" in until_closed(events)
    (listed,) = [each for each in ask(plant, "GET /v1/tokens").json if each["name"] == "brief"]
    assert (works(plant, token), listed["expired"]) == (False, True)


def test_what_was_answered_survives_a_kill_and_strangers_flood_nothing(start):
    gateway = start()
    kept, revoked = make_token(gateway, "kept", "read"), make_token(gateway, "revoked", "read")
    session = sign_in(gateway, make_link(gateway, kept)).json["token"]
    assert {ask(gateway, "GET /v1/status", token=f"hush{n}").status for n in range(100)} == {401}
    assert (gateway.status()["http"]["wrong_tokens"], gateway.log.count("refused")) == (100, 10)
    ask(gateway, "DELETE /v1/tokens/revoked")
    gateway.kill()
    gateway.start()
    assert [works(gateway, each) for each in (kept, session, revoked)] == [True, True, False]
    entries = trail(gateway)[::-1]
    assert [entry["action"] for entry in entries] == [
        *("start", "token create", "token create", "link create", "sign in", *["GET /v1/status"] * 3),
        *("token revoke", "start", "GET /v1/session"),
    ]
    assert "hush" not in gateway.log + json.dumps(entries)

    for _ in range(9):
        works(gateway, revoked)
    assert gateway.stop() == 0
    stop, summary = map(json.loads, gateway.cli("audit", "--limit", "2", "--json").stdout.splitlines())
    assert (stop["action"], summary["action"], summary["details"]) == ("stop", "more refusals", {"count": 7})


@pytest.mark.parametrize(
    ("origin", "host", "is_ours"),
    [
        ("http://box:8080", "box:8080", True),
        ("https://Plant.example", "plant.example", True),
        ("https://plant.example", "plant.example:443", True),
        ("http://[::1]:8080", "[::1]:8080", True),
        ("http://box:8081", "box:8080", False),
        ("http://box", "box:8080", False),
        ("http://box:8080.other.example", "box:8080", False),
        ("ftp://box:8080", "box:8080", False),
        ("null", "box:8080", False),
        ("", "box:8080", False),
    ],
)
def test_only_our_own_pages_are_served(plant, origin, host, is_ours):
    headers = {"Origin": origin, "Host": host}
    answers = [ask(plant, line, headers=headers) for line in ("GET /healthz", "GET /v1/session", "OPTIONS /v1/sql")]
    assert [answer.status for answer in answers] == ([200, 200, 405] if is_ours else [403] * 3)
    assert not [name for answer in answers for name in answer.headers if name.startswith("Access-Control")]


def test_another_origins_websocket_is_refused(plant):
    with pytest.raises(InvalidStatus, match="403"):
        websocket(plant, owner(plant), origin="http://other.example")


@pytest.mark.parametrize(
    ("line", "token"), [("GET /healthz", ""), ("GET /v1/status", ""), ("GET /x%ff", None), ("POST /v1/sql", None)]
)
def test_every_answer_has_the_security_headers(plant, line, token):
    headers = ask(plant, line, {"sql": "SELECT 1"}, token).headers
    policy = headers["Content-Security-Policy"]
    assert ("frame-ancestors 'none'" in policy, "default-src 'none'" in policy, "unsafe" in policy) == (1, 1, 0)
    wanted = {"X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer", "Cache-Control": "no-store"}
    assert {name: headers[name] for name in wanted} == wanted


def test_a_malformed_header_is_neither_logged_nor_echoed(plant):
    answer = until_closed(raw(plant, b"GET /v1/status HTTP/1.1\r\nAuthorization : Bearer hush\r\n\r\n"))
    assert (b" 400 " in answer, b"nosniff" in answer, b"hush" in answer, "hush" in plant.log) == (1, 1, 0, 0)
