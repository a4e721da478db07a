"""The server's side of one MQTT 3.1.1 or 5 connection: bytes in, packets out. It does no I/O."""

import re
import struct
from typing import Any

from gateway.core.log import Message
from gateway.mqtt.packets import (
    NEVER,
    PACKET_IDS,
    V5,
    V311,
    Connect,
    Disconnect,
    Kind,
    Packet,
    Ping,
    ProtocolError,
    Pubacks,
    Publish,
    Reason,
    Step,
    Subscribe,
    Subscription,
    Unsubscribe,
)
from gateway.mqtt.wire import FORWARDED, Property, Reader, decode_text, malformed
from gateway.times import SECOND
from gateway.topics import is_filter, is_topic

TOPIC_ALIASES = 64
# An alias lets a few bytes on the wire stand for this many in memory.
LONGEST_ALIASED_TOPIC = 1_024
# Until a client has been let in, it can make us hold no more than this.
LARGEST_CONNECT = 64 * 1024
LONGEST_CLIENT_ID = 512
# A packet is read in one go, while all other clients wait.
MOST_FILTERS = 4_096

_PUBACK_RUN = re.compile(rb"(?>(?:\x40\x02(?!\0\0)..)+)", re.DOTALL)
_MESSAGE_PROPERTIES = {*FORWARDED, Property.MESSAGE_EXPIRY}
_CONNECT_PROPERTIES = {
    Property.SESSION_EXPIRY,
    Property.RECEIVE_MAXIMUM,
    Property.MAXIMUM_PACKET_SIZE,
    Property.TOPIC_ALIAS_MAXIMUM,
    Property.REQUEST_RESPONSE_INFORMATION,
    Property.REQUEST_PROBLEM_INFORMATION,
    Property.AUTHENTICATION_METHOD,
    Property.AUTHENTICATION_DATA,
}
_FIXED_FLAGS = {Kind.PUBREL: 2, Kind.SUBSCRIBE: 2, Kind.UNSUBSCRIBE: 2}
# First bytes of a PUBLISH at QoS 1 or 2.
_ACKNOWLEDGED = frozenset(0x30 | dup | qos << 1 | retain for dup in (0, 8) for qos in (1, 2) for retain in (0, 1))
_LONGEST_REMEMBERED_TOPIC = 256
_TOPICS_REMEMBERED = 20_000
_valid_topics: set[bytes] = set()


class ServerProtocol:
    """After a violation it gives no more packets, and `error` says why. The packets before it stand."""

    def __init__(self, max_packet_size: int, waits_for_login: bool = False) -> None:
        # While it is set, what follows CONNECT stays as bytes, which take far less memory than packets.
        self.waits_for_login = waits_for_login
        self.version = 0
        self.error: ProtocolError | None = None
        self._max_packet_size = max_packet_size
        self._size_limit = min(max_packet_size, LARGEST_CONNECT)
        self._pending = bytearray()
        self._needed = 0
        self._aliases: dict[int, bytes] = {}
        self._aliases_size = 0
        self.is_connected = self._is_over = False

    @property
    def size(self) -> int:
        """Of what it holds for the client."""
        return len(self._pending) + self._aliases_size

    def close(self) -> None:
        self._pending, self._aliases, self._aliases_size, self._is_over = bytearray(), {}, 0, True

    def receive(self, data: bytes) -> list[Packet]:
        packets: list[Packet] = []
        if self._is_over:
            return packets
        if self._pending:
            self._pending += data
            if len(self._pending) < self._needed:
                return packets
            data, self._pending = bytes(self._pending), bytearray()
        try:
            used = self._split(data, packets)
        except ProtocolError as error:
            self.error, self._is_over = error, True
        else:
            if used < len(data) and not self._is_over:
                self._pending += data[used:]
        return packets

    def _split(self, data: bytes, packets: list[Packet]) -> int:
        at, available, self._needed = 0, len(data), 0
        connected, extra = self.is_connected, self.version == V5
        while available - at >= 2:
            first, size, body = data[at], data[at + 1], at + 2
            if not connected and first != 0x10:
                detail = "TLS was spoken to a plain port" if first == 0x16 else "the first packet is not CONNECT"
                raise ProtocolError(Reason.PROTOCOL_ERROR, detail)
            if size > 127:
                if body < available and data[body] < 128:
                    size, body = size & 127 | data[body] << 7, body + 1
                elif length := _long_length(data, at + 1):
                    size, body = length
                else:
                    break
            end = body + size
            if end - at > self._size_limit:
                detail = f"a packet of {end - at:,} bytes is over the limit of {self._size_limit:,}"
                raise ProtocolError(Reason.PACKET_TOO_LARGE, detail)
            if end > available:
                self._needed = end - at
                break
            if first in _ACKNOWLEDGED and size > 4:
                # Nearly every packet: a topic seen before, and no properties.
                id_at = body + 2 + (data[body] << 8 | data[body + 1])
                topic, packet_id, payload_at = data[body + 2 : id_at], data[id_at : id_at + 2], id_at + 2 + extra
                if (
                    payload_at <= end
                    and topic in _valid_topics
                    and packet_id != b"\0\0"
                    and not (extra and data[id_at + 2])
                ):
                    message = Message(topic, data[payload_at:end], first >> 1 & 3, first & 1 == 1)
                    packets.append(Publish(message, packet_id))
                    at = end
                    continue
            if first == 0x40 and (run := _PUBACK_RUN.match(data, at)):
                packets.append(Pubacks(struct.unpack_from(f">{(run.end() - at) // 2}H", data, at)[1::2]))
                at = run.end()
                continue
            packets.append(self._read(first, Reader(data[body:end])))
            if self._is_over:
                break
            if self.waits_for_login:
                return end
            at, connected, extra = end, True, self.version == V5
        return at

    def _read(self, first: int, body: Reader) -> Packet:
        kind, flags = first >> 4, first & 15
        if kind == Kind.PUBLISH:
            return self._publish(flags, body)
        if kind in (0, 15, Kind.CONNACK, Kind.SUBACK, Kind.UNSUBACK, Kind.PINGRESP):
            raise ProtocolError(Reason.PROTOCOL_ERROR, f"a client does not send packets of type {kind} here")
        if flags != _FIXED_FLAGS.get(Kind(kind), 0):
            raise malformed(f"{Kind(kind).name} has wrong flags")
        result: Packet
        if kind == Kind.CONNECT:
            result = self._connect(body)
        elif kind == Kind.SUBSCRIBE:
            result = self._subscribe(body)
        elif kind == Kind.UNSUBSCRIBE:
            result = self._unsubscribe(body)
        elif kind == Kind.PINGREQ:
            result = Ping()
        elif kind == Kind.DISCONNECT:
            reason, properties = self._outcome(body, {Property.SESSION_EXPIRY, Property.REASON_STRING})
            result = Disconnect(reason != Reason.SUCCESS, properties.get(Property.SESSION_EXPIRY))
        else:
            packet_id, (reason, _) = body.packet_id(), self._outcome(body, {Property.REASON_STRING})
            result = Pubacks((packet_id,)) if kind == Kind.PUBACK else Step(Kind(kind), packet_id, reason >= 0x80)
        body.end()
        self._is_over = kind == Kind.DISCONNECT
        return result

    def _properties(self, body: Reader, allowed: set[Property]) -> tuple[dict[int, Any], bytes]:
        return body.properties(allowed) if self.version == V5 else ({}, b"")

    def _outcome(self, body: Reader, allowed: set[Property]) -> tuple[int, dict[int, Any]]:
        """The reason code and the properties, either of which MQTT 5 may leave off."""
        reason = body.integer(1) if self.version == V5 and body.has_more else 0
        return reason, self._properties(body, allowed)[0] if body.has_more else {}

    def _connect(self, body: Reader) -> Connect:
        if self.is_connected:
            raise ProtocolError(Reason.PROTOCOL_ERROR, "CONNECT was sent twice")
        name, version = body.binary(), body.integer(1)
        if name not in (b"MQTT", b"MQIsdp"):
            raise malformed("the protocol is not MQTT")
        self.version = V5 if version == V5 else V311
        if name != b"MQTT" or version not in (V311, V5):
            raise ProtocolError(Reason.UNSUPPORTED_PROTOCOL_VERSION, "only MQTT 3.1.1 and 5 are spoken")
        flags, keep_alive = body.integer(1), body.integer(2)
        has_user, has_password, has_will, clean = flags & 0x80, flags & 0x40, flags & 0x04, bool(flags & 0x02)
        lone_password = version == V311 and has_password and not has_user
        if flags & 1 or flags & 0x18 == 0x18 or (flags & 0x38 and not has_will) or lone_password:
            raise malformed("CONNECT's flags contradict each other")
        properties, _ = self._properties(body, _CONNECT_PROPERTIES)
        if Property.AUTHENTICATION_METHOD in properties:
            raise ProtocolError(Reason.BAD_AUTHENTICATION_METHOD, "extended authentication is not offered")
        if Property.AUTHENTICATION_DATA in properties:
            raise ProtocolError(Reason.PROTOCOL_ERROR, "authentication data came without a method")
        expiry = properties.get(Property.SESSION_EXPIRY, 0 if clean or version == V5 else NEVER)
        connect = Connect(version, body.text(), clean, keep_alive, expiry)
        connect.receive_maximum = properties.get(Property.RECEIVE_MAXIMUM, PACKET_IDS)
        connect.max_packet_size = properties.get(Property.MAXIMUM_PACKET_SIZE, NEVER)
        if has_will:
            properties, forwarded = self._properties(body, {*_MESSAGE_PROPERTIES, Property.WILL_DELAY})
            topic, payload = _checked_topic(body.binary()), body.binary()
            connect.will = _message(topic, payload, flags >> 3 & 3, bool(flags & 0x20), properties, forwarded)
            connect.will_delay = properties.get(Property.WILL_DELAY, 0)
        connect.username = body.text() if has_user else None
        connect.password = body.binary() if has_password else None
        if version == V311 and not connect.client_id and not clean:
            raise ProtocolError(Reason.CLIENT_IDENTIFIER_NOT_VALID, "a persistent session needs a client id")
        if len(connect.client_id.encode()) > LONGEST_CLIENT_ID:
            raise ProtocolError(Reason.CLIENT_IDENTIFIER_NOT_VALID, f"its client id is over {LONGEST_CLIENT_ID} bytes")
        body.end()
        self.is_connected, self._size_limit = True, self._max_packet_size
        return connect

    def _publish(self, flags: int, body: Reader) -> Publish:
        qos = flags >> 1 & 3
        if qos == 3 or (flags & 8 and not qos):
            raise malformed("PUBLISH has wrong flags")
        topic, packet_id = body.binary(), body.packet_id().to_bytes(2) if qos else b""
        properties, forwarded = self._properties(body, {*_MESSAGE_PROPERTIES, Property.TOPIC_ALIAS})
        if (alias := properties.get(Property.TOPIC_ALIAS)) is not None:
            if not 0 < alias <= TOPIC_ALIASES:
                raise ProtocolError(Reason.TOPIC_ALIAS_INVALID, f"topic aliases run from 1 to {TOPIC_ALIASES}")
            if len(topic) > LONGEST_ALIASED_TOPIC:
                detail = f"a topic of over {LONGEST_ALIASED_TOPIC:,} bytes cannot have an alias"
                raise ProtocolError(Reason.TOPIC_ALIAS_INVALID, detail)
            if not topic and alias not in self._aliases:
                raise ProtocolError(Reason.PROTOCOL_ERROR, f"topic alias {alias} was never set")
            if topic:
                self._aliases_size += len(topic) - len(self._aliases.get(alias, b""))
            topic = self._aliases[alias] = topic or self._aliases[alias]
        message = _message(_checked_topic(topic), body.rest(), qos, bool(flags & 1), properties, forwarded)
        return Publish(message, packet_id)

    def _subscribe(self, body: Reader) -> Subscribe:
        subscribe = Subscribe(body.packet_id(), [])
        properties, _ = self._properties(body, {Property.SUBSCRIPTION_IDENTIFIER})
        identifier = properties.get(Property.SUBSCRIPTION_IDENTIFIER, 0)
        while body.has_more or not subscribe.filters:
            topic_filter, options = _checked_filter(body.text()), body.integer(1)
            if options & 3 == 3 or options >> 4 > 2 or (self.version != V5 and options > 2):
                raise malformed("SUBSCRIBE has wrong options")
            subscription = Subscription(options & 3, bool(options & 4), bool(options & 8), options >> 4, identifier)
            subscribe.filters.append((topic_filter, subscription))
            _check_count(len(subscribe.filters))
        return subscribe

    def _unsubscribe(self, body: Reader) -> Unsubscribe:
        unsubscribe = Unsubscribe(body.packet_id(), [])
        self._properties(body, set())
        while body.has_more or not unsubscribe.filters:
            unsubscribe.filters.append(_checked_filter(body.text()))
            _check_count(len(unsubscribe.filters))
        return unsubscribe


def _long_length(data: bytes, at: int) -> tuple[int, int] | None:
    """A packet's remaining length and where its body starts, or None if the length is not all here yet."""
    raw = data[at : at + 4]
    width = next((n for n, byte in enumerate(raw, 1) if byte < 128), None)
    return None if width is None and len(raw) < 4 else (Reader(raw).varint(), at + (width or 4))


def _checked_topic(topic: bytes) -> bytes:
    if topic not in _valid_topics:
        if not is_topic(decode_text(topic)):
            raise ProtocolError(Reason.TOPIC_NAME_INVALID, f"{topic[:100]!r} is not a topic to publish to")
        if len(_valid_topics) >= _TOPICS_REMEMBERED:
            _valid_topics.clear()
        if len(topic) <= _LONGEST_REMEMBERED_TOPIC:
            _valid_topics.add(topic)
    return topic


def _checked_filter(topic_filter: str) -> str:
    if not is_filter(topic_filter):
        raise ProtocolError(Reason.TOPIC_FILTER_INVALID, f"{topic_filter[:100]!r} is not a topic filter")
    return topic_filter


def _check_count(filters: int) -> None:
    if filters > MOST_FILTERS:
        raise ProtocolError(Reason.PACKET_TOO_LARGE, f"a packet has over {MOST_FILTERS:,} filters")


def _message(
    topic: bytes, payload: bytes, qos: int, retain: bool, properties: dict[int, Any], forwarded: bytes
) -> Message:
    if Property.RESPONSE_TOPIC in properties and not is_topic(properties[Property.RESPONSE_TOPIC]):
        raise ProtocolError(Reason.PROTOCOL_ERROR, "the response topic is not a topic to publish to")
    expiry = properties.get(Property.MESSAGE_EXPIRY)
    return Message(topic, payload, qos, retain, forwarded, None if expiry is None else expiry * SECOND)
