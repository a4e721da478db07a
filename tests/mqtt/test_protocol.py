"""The I/O-free side of a connection."""

import random

import pytest

from gateway.core.log import Message
from gateway.mqtt import replies
from gateway.mqtt.packets import (
    NEVER,
    Connect,
    Disconnect,
    Kind,
    Ping,
    Pubacks,
    Publish,
    Reason,
    Step,
    Subscribe,
    Subscription,
    Unsubscribe,
)
from gateway.mqtt.protocol import LARGEST_CONNECT, LONGEST_ALIASED_TOPIC, TOPIC_ALIASES, ServerProtocol
from tests.mqtt import raw
from tests.mqtt.raw import V5, V311, frame, sized

SIZE_LIMIT = 100_000


def exchanges(version):
    """Each packet that may follow CONNECT, and what it means."""
    yield raw.publish(version, "a/b", "x", qos=0), Publish(Message(b"a/b", b"x", 0))
    yield (
        raw.publish(version, "é/ /", "", 2, 65_535, True, True),
        Publish(Message("é/ /".encode(), b"", 2, True), b"\xff\xff"),
    )
    for size in (0, 119, 120, 121, 16_375, 16_376, 16_377):  # around where the length takes another byte
        yield raw.publish(version, "a/b", b"\x40" * size, 1, 258), Publish(Message(b"a/b", b"\x40" * size), b"\1\2")
    yield raw.ack(raw.PUBACK, 10), Pubacks((10,))
    for kind in (Kind.PUBREC, Kind.PUBREL, Kind.PUBCOMP):
        yield raw.ack(kind, 9), Step(kind, 9)
    yield raw.subscribe(version, ["a/+", "#"], 2), Subscribe(1, [("a/+", Subscription(2)), ("#", Subscription(2))])
    yield raw.unsubscribe(version, ["a/+", "b"]), Unsubscribe(1, ["a/+", "b"])
    yield raw.PING, Ping()
    if version == V5:
        yield raw.ack(raw.PUBACK, 3, 0x10), Pubacks((3,))
        yield raw.ack(raw.PUBREC, 3, 0x80), Step(Kind.PUBREC, 3, failed=True)
        yield (
            raw.subscribe(V5, ["a"], 0x2D, subscription_id=300),
            Subscribe(1, [("a", Subscription(1, True, True, 2, 300))]),
        )
        yield (
            raw.publish(V5, "a/b", "x", message_expiry=2, content_type="t", topic_alias=1, user_property=("k", "v")),
            Publish(Message(b"a/b", b"x", 1, False, b"\x03\0\1t\x26\0\1k\0\1v", 2_000_000), b"\0\1"),
        )


def feed(chunks):
    """The packets, with runs of PUBACKs taken apart, and the reason for any error."""
    protocol, packets = ServerProtocol(SIZE_LIMIT), []
    for chunk in chunks:
        for packet in protocol.receive(chunk):
            packets += [Pubacks((each,)) for each in packet.packet_ids] if type(packet) is Pubacks else [packet]
    return packets, protocol.error and protocol.error.reason


def bytewise(data):
    return [data[at : at + 1] for at in range(len(data))]


def chunked(data, rng):
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randrange(12)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def check_three_ways(before, data, meaning):
    already = feed([before])[0]
    assert feed([before, data]) == feed([before, *bytewise(data)]) == ([*already, meaning], None)
    assert feed([before + data + b"\xc0"]) == ([*already, meaning], None)
    assert feed([before, data[:-1]]) == (already, None)


def test_each_packet_whole_bytewise_and_with_trailing_bytes(version):
    for data, meaning in exchanges(version):
        check_three_ways(raw.connect(version), data, meaning)


@pytest.mark.parametrize(
    ("data", "meaning"),
    [
        (raw.connect(V311), Connect(V311, "", True, 0, 0)),
        (raw.connect(V311, "a", False, 60), Connect(V311, "a", False, 60, NEVER)),
        (raw.connect(V5, "", False, password=b"\xff"), Connect(V5, "", False, 0, 0, None, b"\xff")),
        (
            raw.connect(V311, "a", user="u", password="p", will=raw.will("w", "x", 2, True)),
            Connect(V311, "a", True, 0, 0, "u", b"p", Message(b"w", b"x", 2, True)),
        ),
        (
            raw.connect(
                V5,
                "a",
                will=raw.will("w", "x", will_delay=5),
                session_expiry=7,
                receive_maximum=2,
                maximum_packet_size=99,
            ),
            Connect(V5, "a", True, 0, 7, None, None, Message(b"w", b"x"), 5, 2, 99),
        ),
    ],
    ids=range(5),
)
def test_connect(data, meaning):
    check_three_ways(b"", data, meaning)


@pytest.mark.parametrize(
    ("version", "data", "meaning"),
    [
        (V311, frame(0xE0), Disconnect()),
        (V5, frame(0xE0), Disconnect()),
        (V5, frame(0xE0, b"\x04"), Disconnect(keeps_will=True)),
        (V5, raw.disconnect(V5, session_expiry=5), Disconnect(False, 5)),
    ],
)
def test_nothing_counts_after_disconnect(version, data, meaning):
    check_three_ways(raw.connect(version), data, meaning)
    packets, error = feed([raw.connect(version), data + raw.PING, b"\xff\xff"])
    assert (packets[1:], error) == ([meaning], None)


def connect_with(name="MQTT", level=V311, flags=2, rest=b"\0\0"):
    return frame(0x10, sized(name) + bytes([level, flags, 0, 0]) + rest)


BAD_BEGINNINGS = {
    "no CONNECT": (raw.PING, Reason.PROTOCOL_ERROR),
    "TLS": (b"\x16\x03\x01", Reason.PROTOCOL_ERROR),
    "another protocol": (connect_with(name="HTTP"), Reason.MALFORMED_PACKET),
    "3.1": (connect_with("MQIsdp", 3), Reason.UNSUPPORTED_PROTOCOL_VERSION),
    "6": (connect_with(level=6), Reason.UNSUPPORTED_PROTOCOL_VERSION),
    "reserved flag": (connect_with(flags=3), Reason.MALFORMED_PACKET),
    "will QoS without a will": (connect_with(flags=0x0A), Reason.MALFORMED_PACKET),
    "will at QoS 3": (raw.connect(V311, will=raw.will("a", qos=3)), Reason.MALFORMED_PACKET),
    "will to a wildcard": (raw.connect(V5, will=raw.will("a/#")), Reason.TOPIC_NAME_INVALID),
    "password alone": (raw.connect(V311, password="p"), Reason.MALFORMED_PACKET),
    "left-over bytes": (connect_with(rest=b"\0\0x"), Reason.MALFORMED_PACKET),
    "lasting and nameless": (raw.connect(V311, clean=False), Reason.CLIENT_IDENTIFIER_NOT_VALID),
    "receive maximum 0": (raw.connect(V5, receive_maximum=0), Reason.PROTOCOL_ERROR),
    "authentication method": (raw.connect(V5, authentication_method="x"), Reason.BAD_AUTHENTICATION_METHOD),
    "authentication data": (raw.connect(V5, authentication_data="x"), Reason.PROTOCOL_ERROR),
    "huge": (frame(0x10, bytes(LARGEST_CONNECT))[:4], Reason.PACKET_TOO_LARGE),
}
BAD_PACKETS = {
    "second CONNECT": (raw.connect(V5), Reason.PROTOCOL_ERROR),
    "a server's packet": (frame(0xD0), Reason.PROTOCOL_ERROR),
    "AUTH": (frame(0xF0), Reason.PROTOCOL_ERROR),
    "five length bytes": (b"\x30\x80\x80\x80\x80\x01", Reason.MALFORMED_PACKET),
    "too large, by its head alone": (frame(0x30, bytes(SIZE_LIMIT - 3))[:4], Reason.PACKET_TOO_LARGE),
    "QoS 3": (raw.publish(V5, "a/b", qos=3), Reason.MALFORMED_PACKET),
    "DUP at QoS 0": (raw.publish(V5, "a/b", qos=0, dup=True), Reason.MALFORMED_PACKET),
    "packet id 0": (raw.publish(V5, "a/b", packet_id=0), Reason.PROTOCOL_ERROR),
    "PUBACK of packet id 0": (raw.ack(raw.PUBACK, 0), Reason.PROTOCOL_ERROR),
    "no room for properties": (raw.publish(V311, "a/b"), Reason.MALFORMED_PACKET),
    "wildcard topic": (raw.publish(V5, "a/+"), Reason.TOPIC_NAME_INVALID),
    "empty topic": (raw.publish(V5, ""), Reason.TOPIC_NAME_INVALID),
    "control character": (raw.publish(V5, "a\n"), Reason.TOPIC_NAME_INVALID),
    "null character": (raw.publish(V5, "a\0"), Reason.MALFORMED_PACKET),
    "surrogate": (raw.publish(V5, b"\xed\xa0\x80"), Reason.MALFORMED_PACKET),
    "control in a user property": (raw.publish(V5, "a", user_property=("k", "\x01")), Reason.MALFORMED_PACKET),
    "control in a content type": (raw.publish(V5, "a", content_type="\x7f"), Reason.MALFORMED_PACKET),
    "property twice": (raw.publish(V5, "a", content_type=["a", "b"]), Reason.PROTOCOL_ERROR),
    "property out of place": (raw.publish(V5, "a", subscription_id=1), Reason.MALFORMED_PACKET),
    "wildcard response topic": (raw.publish(V5, "a", response_topic="#"), Reason.PROTOCOL_ERROR),
    "alias 0": (raw.publish(V5, "a", topic_alias=0), Reason.TOPIC_ALIAS_INVALID),
    "alias too high": (raw.publish(V5, "a", topic_alias=TOPIC_ALIASES + 1), Reason.TOPIC_ALIAS_INVALID),
    "alias never set": (raw.publish(V5, "", topic_alias=1), Reason.PROTOCOL_ERROR),
    "alias for a long topic": (
        raw.publish(V5, "a" * (LONGEST_ALIASED_TOPIC + 1), topic_alias=1),
        Reason.TOPIC_ALIAS_INVALID,
    ),
    "PUBREL's flags": (frame(0x60, b"\0\1"), Reason.MALFORMED_PACKET),
    "no filter": (raw.subscribe(V5, []), Reason.MALFORMED_PACKET),
    "no filter to take back": (raw.unsubscribe(V5, []), Reason.MALFORMED_PACKET),
    "bad filter": (raw.subscribe(V5, ["a/#/b"]), Reason.TOPIC_FILTER_INVALID),
    "reserved option": (raw.subscribe(V5, ["a"], 0x40), Reason.MALFORMED_PACKET),
    "subscription id 0": (raw.subscribe(V5, ["a"], subscription_id=0), Reason.PROTOCOL_ERROR),
    "PINGREQ with a body": (frame(0xC0, b"x"), Reason.MALFORMED_PACKET),
}


@pytest.mark.parametrize("case", BAD_BEGINNINGS)
def test_bad_beginning(case):
    data, reason = BAD_BEGINNINGS[case]
    assert feed([data]) == feed(bytewise(data)) == ([], reason)


@pytest.mark.parametrize("case", BAD_PACKETS)
def test_packets_before_a_violation_stand_and_none_after(case):
    bad, reason = BAD_PACKETS[case]
    good = raw.connect(V5) + raw.publish(V5, "a/b")
    assert feed([good + bad + raw.PING]) == feed(bytewise(good + bad + raw.PING)) == (feed([good])[0], reason)


def test_a_packet_of_exactly_the_limit_is_taken():
    data = raw.publish(V311, "a", bytes(SIZE_LIMIT - 9))
    packets, error = feed([raw.connect(V311) + data])
    assert (len(data), len(packets), error) == (SIZE_LIMIT, 2, None)


def conversation(version, rng):
    short = [exchange for exchange in exchanges(version) if len(exchange[0]) < 200]
    chosen = rng.choices(short, k=12)
    hello = raw.connect(version, "c", user="u", password="p", will=raw.will("w", will_delay=1), session_expiry=1)
    return hello + b"".join(data for data, _ in chosen), [meaning for _, meaning in chosen]


def test_any_chunking_gives_the_same_packets(version):
    rng = random.Random(version)
    for _ in range(300):
        data, meanings = conversation(version, rng)
        packets, error = feed(chunked(data, rng))
        assert (packets[1:], error) == (meanings, None)


def test_damaged_bytes_never_raise_and_fail_alike_in_any_chunking(version):
    rng, errors = random.Random(version), set()
    for _ in range(2_000):
        data = bytearray(conversation(version, rng)[0])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        whole = feed([bytes(data)])
        assert feed(chunked(bytes(data), rng)) == whole
        errors.add(whole[1])
    assert {None, Reason.MALFORMED_PACKET, Reason.PROTOCOL_ERROR, Reason.TOPIC_NAME_INVALID} <= errors


def test_publishes_written_together_equal_those_written_singly(version):
    messages = [Message(b"a/b", bytes(size)) for size in (0, 119, 120, 121, 20_000)]
    expected = [raw.publish(version, "a/b", each.payload, 1, n) for n, each in enumerate(messages, 254)]
    assert [replies.publish(version, each, n, 0) for n, each in enumerate(messages, 254)] == expected
    assert replies.plain_publishes(version, messages, 254) == b"".join(expected)
