"""What a client sends to the listener, in MQTT 3.1.1 and 5, and the properties that a broker forwards.

The first byte chooses a CONNECT to put in front of the rest, or none, and the limit on a packet's size.
"""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gateway.core.log import Message
from gateway.mqtt import protocol, replies
from gateway.mqtt.packets import V5, V311, Connect, Packet, Pubacks, Publish, Subscribe
from gateway.mqtt.protocol import LONGEST_ALIASED_TOPIC, TOPIC_ALIASES, ServerProtocol
from gateway.mqtt.responses import correlation_data, return_address
from gateway.mqtt.wire import FORWARDED, Property, Reader, encode_property, packet, varint
from gateway.topics import FilterTree, is_filter, is_topic, overlap
from hil.fuzz.inputs import pieces

_SIZE_LIMITS = (100_000, 200)
_MOST_MATCHED = 4


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(2) + data


def _block(version: int, properties: bytes = b"") -> bytes:
    return varint(len(properties)) + properties if version == V5 else b""


def _connect(version: int, flags: int = 2, properties: bytes = b"", rest: bytes = b"") -> bytes:
    head = _sized(b"MQTT") + bytes([version, flags, 0, 60])
    return packet(0x10, head + _block(version, properties) + _sized(b"pump") + rest)


_OPENINGS = (b"", _connect(V311), _connect(V5), _connect(V5))


def run(data: bytes) -> None:
    choice, rest = data[0] if data else 0, data[1:]
    stream, size_limit = _OPENINGS[choice & 3] + rest, _SIZE_LIMITS[choice >> 2 & 1]
    # The first reading meets each topic afresh, and the second takes the short cut for known ones.
    protocol._valid_topics.clear()
    packets, error = _read([stream], size_limit)
    assert _read(pieces(stream), size_limit) == (packets, error), "the cuts changed what was read"
    assert [type(each) is Connect for each in packets] == [at == 0 for at in range(len(packets))]

    messages = [each.message for each in packets if isinstance(each, Publish)]
    messages += [each.will for each in packets if isinstance(each, Connect) and each.will]
    for message in messages:
        _check_forwarding(message)
    filters = [name for each in packets if isinstance(each, Subscribe) for name, _ in each.filters]
    _check_matching(filters[:_MOST_MATCHED], [message.topic.decode() for message in messages[:_MOST_MATCHED]])

    if address := return_address(rest):
        assert _sized(address.topic) in rest
        assert correlation_data(Message(address.topic, b"", properties=address.properties)) in rest


def _read(chunks: Iterable[bytes], size_limit: int) -> tuple[list[Packet], tuple[int, str] | None]:
    reader = ServerProtocol(size_limit)
    packets: list[Packet] = []
    for chunk in chunks:
        had_failed, found = reader.error is not None, reader.receive(chunk)
        assert not (had_failed and found), "a packet came after a violation"
        assert len(reader._pending) < size_limit, "it holds more than one packet's worth"
        for each in found:
            packets += [Pubacks((one,)) for one in each.packet_ids] if isinstance(each, Pubacks) else [each]
    assert len(reader._aliases) <= TOPIC_ALIASES
    assert all(len(topic) <= LONGEST_ALIASED_TOPIC for topic in reader._aliases.values())
    assert not any(isinstance(each, Pubacks) and each.packet_ids == (0,) for each in packets), "a packet id is 0"
    return packets, (reader.error.reason, str(reader.error)) if reader.error else None


def _check_forwarding(message: Message) -> None:
    """Whatever is taken must reach a subscriber as a valid packet that says the same."""
    assert is_topic(message.topic.decode())
    for version, expected in ((V5, message), (V311, replace(message, properties=b"", expires=None))):
        packets, error = _read([_connect(version), replies.publish(version, message, 1, 0)], 2**28)
        assert (packets[1:], error) == ([Publish(expected, b"\0\1" if message.qos else b"")], None)
    properties, _ = Reader(_block(V5, message.properties)).properties(FORWARDED)
    address = return_address(message.properties)
    assert (address and address.topic.decode()) == properties.get(Property.RESPONSE_TOPIC)
    if address:
        response = Message(address.topic, b"", properties=address.properties)
        assert correlation_data(response) == properties.get(Property.CORRELATION_DATA, b"")


def _check_matching(filters: list[str], topics: list[str]) -> None:
    tree: FilterTree[str, None] = FilterTree()
    for topic_filter in filters:
        assert is_filter(topic_filter)
        tree.put(topic_filter, topic_filter, None)
    for topic in topics:
        matched = sorted(topic_filter for topic_filter, _ in tree.matches(topic))
        assert matched == sorted({each for each in filters if overlap(each, topic)})


_REQUEST = b"".join(
    [
        encode_property(Property.PAYLOAD_FORMAT, 1),
        encode_property(Property.MESSAGE_EXPIRY, 30),
        encode_property(Property.CONTENT_TYPE, "application/json"),
        encode_property(Property.RESPONSE_TOPIC, "answers/7"),
        encode_property(Property.CORRELATION_DATA, "42"),
        encode_property(Property.USER_PROPERTY, "unit") + _sized("°C".encode()),
    ]
)
_SESSION = b"".join(
    [
        encode_property(Property.SESSION_EXPIRY, 60),
        encode_property(Property.RECEIVE_MAXIMUM, 20),
        encode_property(Property.MAXIMUM_PACKET_SIZE, 1_000),
        encode_property(Property.TOPIC_ALIAS_MAXIMUM, 5),
        encode_property(Property.REQUEST_PROBLEM_INFORMATION, 1),
    ]
)


def _conversation(version: int) -> Iterator[bytes]:
    def publish(first: int, topic: bytes, properties: bytes = b"", payload: bytes = b"21.5") -> bytes:
        return packet(first, _sized(topic) + b"\0\7" * bool(first & 6) + _block(version, properties) + payload)

    filters = [b"plant/+/heat", b"#", b"$SYS/#", b"plant/1/#"]
    identifier, alias = encode_property(Property.SUBSCRIPTION_IDENTIFIER, 300), encode_property(Property.TOPIC_ALIAS, 1)
    subscribe = packet(0x82, b"\0\1" + _block(version, identifier) + b"".join(_sized(f) + b"\1" for f in filters))
    yield subscribe + publish(0x30, b"plant/1/heat") + publish(0x31, b"$SYS/load")
    yield publish(0x32, b"plant/1") * 2 + publish(0x3D, "é/ /".encode(), _REQUEST)
    yield publish(0x32, b"plant/2", alias, bytes(150)) + publish(0x34, b"" if version == V5 else b"plant/2", alias)
    yield b"".join(packet(first, b"\0\7") for first in (0x40, 0x40, 0x50, 0x62, 0x70))
    yield packet(0xA2, b"\0\2" + _block(version) + _sized(filters[0])) + packet(0xC0, b"")
    if version == V5:
        yield packet(0x50, b"\0\7\x80" + _block(V5, encode_property(Property.REASON_STRING, "full")))
    yield packet(0xE0, b"\4" + _block(V5, encode_property(Property.SESSION_EXPIRY, 5)) if version == V5 else b"")


def seeds() -> Iterator[bytes]:
    for choice, version in ((1, V311), (2, V5)):
        will = _block(version, _REQUEST + encode_property(Property.WILL_DELAY, 5)) + _sized(b"gone") + _sized(b"1")
        hello = _connect(version, 0xEC, _SESSION, will + _sized(b"user") + _sized(b"secret"))
        parts = list(_conversation(version))
        yield from (b"\0" + hello, b"\0" + hello + b"".join(parts), bytes([choice | 4]) + b"".join(parts))
        yield from (bytes([choice]) + part for part in parts)
    # Refusals that mutation seldom reaches by itself.
    for name in (Property.AUTHENTICATION_METHOD, Property.AUTHENTICATION_DATA):
        yield b"\0" + _connect(V5, properties=encode_property(name, "x"))
    alias = _block(V5, encode_property(Property.TOPIC_ALIAS, 1))
    yield b"\2" + packet(0x30, _sized(b"a" * (LONGEST_ALIASED_TOPIC + 1)) + alias)
    yield b"\0" + encode_property(Property.SUBSCRIPTION_IDENTIFIER, 300) + _REQUEST
