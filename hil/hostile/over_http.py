"""What is done to the HTTP port."""

import gzip
import itertools
import json
from collections import Counter
from contextlib import suppress

from hil.failure import require
from hil.hostile import clients
from hil.hostile.box import BODY_SIZE, EVENT_SIZE, HTTP_CONNECTIONS, LIVE_SUBSCRIPTIONS, MIB, TOKEN
from hil.hostile.clients import frame, push, request, response
from hil.hostile.payloads import unreadable
from hil.hostile.scene import Scene

_EVENTS = "/v1/streams/readings"


def _refused(scene: Scene, data: bytes, expected: int) -> None:
    with scene.box.http.open() as opened, scene.refusal():
        push(opened, data)
        status, body = response(opened)
    require(status == expected and "error" in json.loads(body), f"{data[:150]!r}… got {status}, {body[:200]!r}")


def oversized(scene: Scene) -> None:
    chunks = b"%x\r\n%b\r\n" % (MIB, bytes(MIB)) * 5
    too_large = [
        request("POST", _EVENTS, TOKEN, Content_Length=2**40),
        request("POST", _EVENTS, TOKEN, bytes(BODY_SIZE + 1)),
        request("POST", _EVENTS, TOKEN, chunks, Content_Length=None, Transfer_Encoding="chunked"),
        request("POST", _EVENTS, TOKEN, b"[%b0]" % (b"0," * (BODY_SIZE // 2 - 2))),
        request("POST", _EVENTS, TOKEN, b"[%b0]" % (b"NaN," * (BODY_SIZE // 4 - 1))),
        request("POST", "/v1/session", None, bytes(MIB)),
    ]
    for data in too_large:
        _refused(scene, data, 413)
    _refused(scene, request("GET", "/" + "a" * 100_000, None), 400)
    _refused(scene, request("GET", "/healthz", None, Long="a" * 100_000), 400)
    scene.counted(len(too_large), "http.bodies_too_large")
    scene.counted(2, "http.malformed_requests")


def nested(scene: Scene) -> None:
    payloads = unreadable(EVENT_SIZE)
    for payload in payloads:
        _refused(scene, request("POST", _EVENTS, TOKEN, payload), 422)
    scene.counted(len(payloads), "streams.readings.rejects")
    for path, key in (("/v1/sql", "parameters"), ("/v1/rejects/retry", "seqs")):
        _refused(scene, request("POST", path, TOKEN, b'{"%b":%b' % (key.encode(), b"[" * 100_000)), 400)


def expanding(scene: Scene) -> None:
    """Each body is a thousandth of what it holds."""
    body = gzip.compress(bytes(32 * MIB))
    for path, token, expected in ((_EVENTS, TOKEN, {413, 503}), ("/v1/session", None, {413}), (_EVENTS, None, {401})):
        data = request("POST", path, token, body, Content_Encoding="gzip")
        crowd = [scene.open(scene.box.http) for _ in range(100)]
        with scene.refusal():
            for member in crowd:
                push(member, data)
            statuses = {response(member)[0] for member in crowd}
        require(statuses <= expected, f"{path} answered {statuses}")
        scene.device_reconnects()
    scene.counted(200, "http.bodies_too_large", "http.bodies_turned_away")


def endless_keys(scene: Scene) -> None:
    """While subscribers that never read follow them all."""
    statuses: Counter[bytes] = Counter()
    for _ in range(LIVE_SUBSCRIPTIONS // 2):
        clients.open_websocket(opened := scene.open(scene.box.http, is_deaf=True), TOKEN)
        push(opened, frame(b'{"subscribe":"all","from":"decisions"}'))
    scene.counted(LIVE_SUBSCRIPTIONS // 2, "live.subscriptions")
    for _ in range(LIVE_SUBSCRIPTIONS):
        push(opened := scene.open(scene.box.http, is_deaf=True), request("GET", "/v1/live/decisions", TOKEN))
        statuses[opened.recv(12)[-3:]] += 1
    require(statuses == dict.fromkeys((b"200", b"400"), LIVE_SUBSCRIPTIONS // 2), f"subscribers got {statuses}")
    numbers, sender = itertools.count(), scene.open(scene.box.http)

    def send() -> None:
        events = [{"device": f"http-{n}", "n": n} for n in itertools.islice(numbers, 5_000)]
        push(sender, request("POST", _EVENTS, TOKEN, json.dumps(events).encode()))
        require(response(sender)[0] == 200, "new keys were refused")

    with scene.repeating(send):
        scene.counted(15_000, "streams.readings.rows")
        scene.device_reconnects()


def bad_frames(scene: Scene) -> None:
    clients.open_websocket(opened := scene.open(scene.box.http), TOKEN)
    with scene.refusal():
        push(opened, frame(b'{"unread":' + b"[" * 16_000))
        require(b'"error"' in clients.receive(opened), "deep JSON in a frame got no error")
    with scene.refusal():
        push(opened, frame(b"", length=2**40))
        require(clients.receive(opened)[2:4] == (1009).to_bytes(2), "a frame of 1 TiB was not refused as too big")


def idle(scene: Scene) -> None:
    for member in (crowd := scene.crowd(scene.box.http, 2_000, [b"", b"GE", request("GET", "/", None)[:-10]])):
        clients.read_to_end(member)
    scene.counted(len(crowd), "http.connections_turned_away", "http.connections_timed_out")


def half_handshakes(scene: Scene) -> None:
    crowd = scene.crowd(scene.box.http, 1_000, clients.handshake_openings())
    scene.counted(len(crowd) - HTTP_CONNECTIONS, "http.connections_turned_away", "http.connections_timed_out")


def unfinished(scene: Scene) -> None:
    """Headers from strangers, and bodies from a token's holder."""
    headers = request("GET", "/healthz", None, b"", **{f"{n:04000}": "a" * 4_000 for n in range(120)})[:-2]
    scene.crowd(scene.box.http, 400, [headers])
    scene.counted(400, "http.malformed_requests")
    for _ in range(150):
        push(scene.open(scene.box.http), request("POST", _EVENTS, TOKEN, bytes(BODY_SIZE))[:-1])
    scene.counted(130, "http.bodies_turned_away")


def never_reading(scene: Scene) -> None:
    """Strangers ask for the console's files again and again."""
    for _ in range(100):
        (opened := scene.open(scene.box.http, is_deaf=True)).setblocking(False)
        with suppress(BlockingIOError):
            opened.send(request("GET", "/", None) * 1_000)
    scene.counted(100, "http.connections_turned_away")


def wrong_tokens(scene: Scene) -> None:
    def guess() -> None:
        _refused(scene, request("POST", _EVENTS, scene.draw.randbytes(16).hex(), b"{}"), 401)

    with scene.repeating(guess, threads=8):
        scene.counted(1_000, "http.wrong_tokens")
        scene.device_reconnects()
    sent, counted = len(scene.times["refusal"]), scene.growth("http.wrong_tokens")
    require(sent == counted, f"{sent:,} tokens were wrong, and it counts {counted:,}")
