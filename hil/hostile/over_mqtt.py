"""What is done to the MQTT port."""

import itertools
from collections import Counter

from hil.failure import require
from hil.hostile import clients
from hil.hostile.box import EVENT_SIZE, MQTT_CONNECTIONS, PACKET_SIZE, PASSWORD, SESSIONS
from hil.hostile.clients import Mqtt, connect, publish, push, subscribe
from hil.hostile.payloads import unreadable
from hil.hostile.scene import Scene

BAD_CLIENT_ID, BAD_PASSWORD, BUSY, BAD_TOPIC, TOO_LARGE, OVER_QUOTA = 0x85, 0x86, 0x89, 0x90, 0x95, 0x97
UNFINISHED = publish("large", bytes(PACKET_SIZE - 100))[:-1]


def oversized(scene: Scene) -> None:
    too_large = [
        b"\x32\xff\xff\xff\x7f",
        publish("in/a", bytes(PACKET_SIZE)),
        subscribe(["a"] * 250_000),
        publish("in/a", b"{}", properties=b"\x26\0\0\0\0" * 200_000),
    ]
    for data, expected in [*((each, TOO_LARGE) for each in too_large), (publish("/" * 60_000, b""), BAD_TOPIC)]:
        client = scene.rogue()
        with scene.refusal():
            push(client.socket, data)
            reason = client.read()
        require(reason == (0xE0, bytes([expected, 0])), f"{data[:8]!r}… got {str(reason)[:100]}")
    with scene.refusal():
        push(stranger := scene.open(scene.box.mqtt), b"\x10\xff\xff\xff\x7f")
        require(not clients.read_to_end(stranger), "a CONNECT of 256 MiB was answered")
    with scene.refusal():
        code = Mqtt(scene.open(scene.box.mqtt)).log_in(connect("rogue", PASSWORD, "x" * 60_000))
    require(code == BAD_CLIENT_ID, f"a long client id got {code:#x}")
    scene.counted(len(too_large) + 1, "mqtt.packets_too_large")
    scene.counted(2, "mqtt.protocol_errors")


def nested(scene: Scene) -> None:
    client, payloads = scene.rogue(), unreadable(EVENT_SIZE)

    def send() -> None:
        for payload in payloads:
            with scene.refusal():
                require(client.publish_all([publish("in/a", payload)]) == [0], "a reject was not acknowledged")

    with scene.repeating(send):
        scene.device_reconnects()
    sent, rejected = len(scene.times["refusal"]), scene.growth("streams.readings.rejects")
    require(sent == rejected, f"{sent} payloads were bad, and it counts {rejected}")


def endless_keys(scene: Scene) -> None:
    """Each is a new topic, id and key of a window."""
    client, numbers = scene.rogue(), itertools.count()

    def send() -> None:
        packets = [publish(f"in/{n:040}", b'{"n":%d}' % n) for n in itertools.islice(numbers, 20_000)]
        packets += [publish(f"in/{n:060000}", b'{"n":%d}' % n) for n in itertools.islice(numbers, 300)]
        require(not any(client.publish_all(packets)), "a new key was refused")

    with scene.repeating(send):
        scene.counted(10_000, "streams.readings.rows")
        scene.device_reconnects()
    held, sent = scene.box.status()["windows"]["keys"], next(numbers)
    require(held < 200, f"{held:,} of {sent:,} keys are in memory, though the newest are long")


def endless_retained(scene: Scene) -> None:
    """And then filters that each have to be tried on them all."""
    client = scene.rogue()
    reasons = Counter(client.publish_all([publish(f"kept/{n}", b"x", retain=True) for n in range(26_000)]))
    require(set(reasons) == {0, OVER_QUOTA}, f"retained messages got {reasons}")
    scene.counted(reasons[OVER_QUOTA], "mqtt.retained_refused")
    push(client.socket, subscribe(["+/none"] * 60))
    scene.device_reconnects()
    require(client.expect(clients.SUBACK)[3:] == b"\1" * 60, "a filter was refused")


def endless_sessions(scene: Scene) -> None:
    reasons: Counter[int] = Counter()
    for first in range(0, 2 * SESSIONS, 100):
        group = [Mqtt(scene.box.mqtt.open()) for _ in range(100)]
        with scene.refusal():
            for n, client in enumerate(group, first):
                push(client.socket, connect("rogue", PASSWORD, f"{n:0500}", is_persistent=True))
            reasons.update(client.expect(clients.CONNACK)[1] for client in group)
        for client in group:
            client.socket.close()
    require(reasons == {0: SESSIONS, OVER_QUOTA: SESSIONS}, f"persistent sessions got {reasons}")
    scene.counted(SESSIONS, "mqtt.connections_refused")


def endless_filters(scene: Scene) -> None:
    """And, once sessions hold all that they may, wills and exchanges at QoS 2 that are never finished."""
    codes = Counter(scene.rogue().subscribe([f"few/{n}" for n in range(1_100)]))
    require(codes == {1: 1_000, OVER_QUOTA: 100}, f"one client's filters got {codes}")
    for number in range(8):
        with scene.refusal():
            codes.update(scene.rogue().subscribe([f"{number}-{n}" + "/a" * 199 for n in range(250)]))
    require(codes[OVER_QUOTA] > 1_500, f"deep filters got {codes}")
    scene.counted(codes[OVER_QUOTA], "mqtt.subscriptions_refused")
    unreleased = [publish("a", b"", n, qos=2) for n in range(1, 2_000)]
    reasons = Counter(scene.rogue().publish_all(unreleased, clients.PUBREC))
    require(reasons[OVER_QUOTA], "no exchange at QoS 2 was refused")
    scene.counted(reasons[OVER_QUOTA], "mqtt.publishes_refused")
    with_will = connect("rogue", PASSWORD, will=bytes(60_000))
    require(OVER_QUOTA in [Mqtt(scene.open(scene.box.mqtt)).log_in(with_will) for _ in range(5)], "no will was refused")


def idle(scene: Scene) -> None:
    openings = [b"", b"\x10", connect("a", "b", will=bytes(60_000))[:-1]]
    for member in (crowd := scene.crowd(scene.box.mqtt, 3_000, openings)):
        clients.read_to_end(member)
    scene.counted(len(crowd), "mqtt.connections_refused")


def half_handshakes(scene: Scene) -> None:
    crowd = scene.crowd(scene.box.mqtt, 1_400, clients.handshake_openings())
    scene.counted(len(crowd) - MQTT_CONNECTIONS, "mqtt.connections_refused")


def unfinished(scene: Scene) -> None:
    for _ in range(550):
        push(scene.rogue().socket, UNFINISHED)
    scene.counted(500, "mqtt.packets_too_large")


def never_reading(scene: Scene) -> None:
    for _ in range(550):
        require(scene.rogue(is_deaf=True).subscribe(["loud"]) == [1], "a subscription was refused")
    require(not any(scene.rogue().publish_all([publish("loud", bytes(PACKET_SIZE - 100))] * 6)), "a publish failed")
    # A few fit within the limits.
    scene.counted(540, "mqtt.slow_subscribers")


def wrong_passwords(scene: Scene) -> None:
    """Each is followed by packets that are never to be read."""
    users, trailer = ["device", "latecomer", "nobody"], publish("a", b"", qos=0) * 10_000
    crowd = scene.crowd(scene.box.mqtt, 1_000, [connect(user, "wrong") + trailer for user in users])
    scene.device_reconnects("latecomer")
    reasons = Counter(Mqtt(member).expect(clients.CONNACK)[1] for member in crowd)
    require(set(reasons) == {BAD_PASSWORD, BUSY}, f"wrong passwords got {reasons}")
    scene.counted(len(crowd), "mqtt.connections_refused")
